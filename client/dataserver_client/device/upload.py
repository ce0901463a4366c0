"""Lays out a batch's arrays in a device buffer and plans their results, without any GPU call."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common import normalize
from dataserver_client.common.schema import Array, Bytes, Columns, Field
from dataserver_client.device.finishing import DeviceFinishing, ImageKernel
from dataserver_client.device.transfer import address_of, lies_within, movable
from dataserver_client.errors import ProtocolError, UsageError
from dataserver_client.output import as_block
from dataserver_client.protocol.messages import Opened
from dataserver_client.protocol.mixes import MIXES
from dataserver_client.transforms import Normalize, from_dict
from dataserver_client.usercode.nesting import BFLOAT16, MARKED, PLAIN, SCALAR, place_of

_ALIGNMENT = 16
_GAP_BYTES = 4096  # Arrays that lie this close in pinned memory cross the bus as one copy.


@dataclass
class Segment:
    """One host array's place in the device buffer."""

    size: int
    offset: int = 0


class DeviceLookup(NamedTuple):
    table: Segment
    shape: tuple[int, int, int]  # The channel axis is in the middle.
    itemsize: int


@dataclass(frozen=True)
class PendingArray:
    """A placeholder for a device array that is yet to be made."""

    shape: tuple[int, ...]
    dtype: str
    source: Segment
    lookup: DeviceLookup | None = None
    then: tuple[ImageKernel, ...] = ()  # These run on the array once it is made.


@dataclass(frozen=True)
class PendingRows:
    """A placeholder for a ragged column, whose rows become views of one flat device array."""

    flat: PendingArray
    rows: list[tuple[int, tuple[int, ...]]]  # Each has its first item's number, and its shape.
    list_type: type[list[Any]]


@dataclass
class Upload:
    """What must be copied to the device. The staged arrays come first, and go as one copy."""

    pinned: Bytes | None
    staged: list[tuple[Segment, Array]] = field(default_factory=list)
    direct: list[tuple[Segment, Array]] = field(default_factory=list)
    # Only the batch's own views hold its slot's lease, so they must outlive the copies.
    columns: Columns = field(default_factory=dict)

    reserved: int = 0  # The buffer begins with this much room for kernels to write to.
    spare: int = 0  # A later batch may well be larger by this much.

    def reserve(self, size: int) -> Segment:
        segment = Segment(size, self.reserved)
        self.reserved = _aligned(self.reserved + size)
        return segment

    def add(self, array: Array) -> Segment:
        segment = Segment(array.nbytes)
        (self.direct if lies_within(array, self.pinned) else self.staged).append((segment, array))
        return segment

    def flatten(self, rows: list[Array]) -> tuple[Array, list[int]]:
        """Return one array that holds all the rows, and the item at which each begins."""
        dtype, pinned = rows[0].dtype, self.pinned
        if pinned is not None and all(lies_within(row, pinned) for row in rows):
            addresses = np.array([address_of(row) for row in rows])
            first = int(addresses.min())
            starts, misaligned = np.divmod(addresses - first, dtype.itemsize)
            sizes = np.array([row.size for row in rows])
            length = int((starts + sizes).max())
            # Other columns' rows may lie in between, and would take up device memory.
            if not misaligned.any() and length <= 2 * sizes.sum() + _ALIGNMENT * len(rows):
                return np.ndarray(
                    length, dtype, pinned, first - address_of(pinned)
                ), starts.tolist()
        flat = np.concatenate([row.reshape(-1) for row in rows])
        return flat, [0, *itertools.accumulate(row.size for row in rows[:-1])]

    def place(self) -> tuple[int, int, list[tuple[int, Bytes]]]:
        """Give each array its offset.

        Return the size of the staged arrays, the size of all, and each copy from pinned memory.
        """
        end = self.reserved
        for segment, _ in self.staged:
            segment.offset = end
            end = _aligned(end + segment.size)
        if self.pinned is None:
            return end - self.reserved, end, []
        staged_size, base = end - self.reserved, address_of(self.pinned)
        runs: list[list[int]] = []  # Each has its offset on the device, and its range on the host.
        placed = [(address_of(array) - base, segment) for segment, array in self.direct]
        for start, segment in sorted(placed, key=lambda pair: pair[0]):
            if not runs or start > runs[-1][2] + _GAP_BYTES or (start - runs[-1][1]) % _ALIGNMENT:
                runs.append([_aligned(end), start, start])
            run = runs[-1]
            run[2] = max(run[2], start + segment.size)
            segment.offset, end = run[0] + start - run[1], run[0] + run[2] - run[1]
        return staged_size, end, [(offset, self.pinned[a:b]) for offset, a, b in runs]

    def stage(self, staging: Bytes) -> None:
        for segment, array in self.staged:
            native = array.dtype.newbyteorder("=")
            np.ndarray(array.shape, native, staging, segment.offset - self.reserved)[...] = array


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def fulfilled(column: Any, make: Callable[[PendingArray], Any]) -> Any:
    """Return the column with each pending array made, however deep it lies in lists."""
    if isinstance(column, list):
        return type(column)(fulfilled(item, make) for item in column)
    if isinstance(column, PendingRows):
        flat = make(column.flat)
        views = (flat[at : at + math.prod(shape)].reshape(shape) for at, shape in column.rows)
        return column.list_type(views)
    return make(column) if isinstance(column, PendingArray) else column


def _is_ragged(column: Any) -> bool:
    if not isinstance(column, list) or len(column) < 2:
        return False
    return all(movable(row) and row.dtype == column[0].dtype for row in column)


class UploadPlanner:
    """Plans the upload of each of one loader's batches."""

    def __init__(self, opened: Opened, layout: str, output: str) -> None:
        self._fields = {field.name: field for field in opened.schema}
        self._channel_axis = -3 if layout == "NCHW" else -1
        self._tables: dict[int, Array] = {}
        closing = None if opened.closing is None else from_dict(opened.closing)
        if closing is not None and not isinstance(closing, Normalize):
            raise ProtocolError(f"the daemon left {closing} to the device, which cannot run it")
        self._closing = closing
        self._output = output
        self._padding = opened.padding
        self._collated = opened.collated
        if closing and closing.dtype == BFLOAT16:
            self._allow_bfloat16()

    def plan(self, columns: Columns, pinned: Bytes | None) -> tuple[Columns, Upload]:
        """Return the columns with a stand-in for each array that moves, and what to send."""
        upload = Upload(pinned, columns=columns)
        if not self._closing or not (self._padding or MIXES in columns):
            kept = (name for name in columns if name != MIXES)
            return {name: self._column(name, columns[name], upload) for name in kept}, upload
        finishing = DeviceFinishing(columns, self._padding, self._channel_axis == -3, upload.add)
        return {
            name: self._finished(name, column, upload, finishing)
            for name, column in columns.items()
            if name != MIXES
        }, upload

    def _finished(self, name: str, column: Any, upload: Upload, finishing: DeviceFinishing) -> Any:
        """Images are padded and mixed after the closing Normalize, as they are on the host."""
        is_image = name in self._fields and self._fields[name].kind == "image"
        if not is_image or not len(column) or not (finishing.mixes or finishing.pads(name)):
            return self._column(name, column, upload)
        block = self._column(name, np.asarray(column), upload)
        block = replace(block, then=finishing.kernels(name, block.shape, block.dtype))
        if not isinstance(column, list):
            return block
        shape, items = block.shape[1:], math.prod(block.shape[1:])
        rows = [(row * items, shape) for row in range(len(column))]
        return PendingRows(replace(block, shape=(len(rows) * items,)), rows, type(column))

    def _column(self, name: str, column: Any, upload: Upload) -> Any:
        if not self._collated:
            column = as_block(column)  # Otherwise it would be made later, on the host.
        owner = name
        while owner and owner not in self._fields:
            owner = owner.rpartition("/")[0]
        field = self._fields.get(owner)
        mark = place_of(name).mark or (field.dtype if field else "")
        if _is_ragged(column) and not (self._closing and field and field.kind == "image"):
            flat, starts = upload.flatten(column)
            pending = self._pending(flat, mark, field, upload)
            assert isinstance(pending, PendingArray)
            rows = [(start, row.shape) for start, row in zip(starts, column, strict=True)]
            return PendingRows(pending, rows, type(column))
        return self._cell(column, mark, field, upload)

    def _cell(self, cell: Any, mark: str, field: Field | None, upload: Upload) -> Any:
        match cell:
            case np.ndarray():
                return self._pending(cell, mark, field, upload)
            case [int(tag), np.ndarray() as array, str(own)] if tag == MARKED:
                return [tag, self._pending(array, own or mark, field, upload), own]
            case list([int(tag), _]) if tag in (PLAIN, SCALAR):  # These stand for host objects.
                return cell
            case list():
                return type(cell)(self._cell(item, mark, field, upload) for item in cell)
        return cell

    def _pending(
        self, array: Array, mark: str, field: Field | None, upload: Upload
    ) -> PendingArray | Array:
        if not movable(array):
            return array
        if self._closing and field and field.kind == "image":
            return self._normalized(array, field, self._closing, upload)
        if mark != BFLOAT16 or array.dtype != np.uint16:
            return PendingArray(array.shape, array.dtype.name, upload.add(array))
        self._allow_bfloat16()
        return PendingArray(array.shape, BFLOAT16, upload.add(array))

    def _allow_bfloat16(self) -> None:
        if self._output != "torch":
            raise UsageError('NumPy and CuPy have no bfloat16. Use output="torch", or float16')

    def _normalized(
        self, array: Array, field: Field, closing: Normalize, upload: Upload
    ) -> PendingArray:
        if not array.size:
            return PendingArray(array.shape, closing.dtype, Segment(0))
        if array.dtype != np.uint8 or array.ndim < 3:
            raise ProtocolError(
                f"the daemon left Normalize to the device, but {field.name!r} is {array.dtype} "
                f"of shape {array.shape}, not uint8 images"
            )
        axis = array.ndim + self._channel_axis
        channels = array.shape[axis]
        if channels not in self._tables:
            self._tables[channels] = normalize.table(closing, channels)
        # A table is a few kilobytes. Sent with each batch, it needs no life cycle of its own.
        table = self._tables[channels]
        shape = (math.prod(array.shape[:axis]), channels, math.prod(array.shape[axis + 1 :]))
        lookup = DeviceLookup(upload.add(table), shape, table.itemsize)
        return PendingArray(array.shape, closing.dtype, upload.add(array), lookup)
