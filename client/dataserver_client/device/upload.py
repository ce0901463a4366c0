"""Decides where a batch's arrays lie in a device buffer, and what each becomes. Calls no device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common import normalize
from dataserver_client.common.schema import Array, Bytes, Columns, Field
from dataserver_client.device.transfer import lies_within, movable
from dataserver_client.errors import ProtocolError, UsageError
from dataserver_client.output import as_block
from dataserver_client.protocol.messages import Opened
from dataserver_client.transforms import Normalize, from_dict
from dataserver_client.usercode.nesting import BFLOAT16, MARKED, PLAIN, SCALAR, place_of

_ALIGNMENT = 16


@dataclass
class Segment:
    """One host array's place in the buffer."""

    size: int
    offset: int = 0


class DeviceLookup(NamedTuple):
    table: Segment
    shape: tuple[int, int, int]  # before the channel axis, that axis, and after it
    itemsize: int


@dataclass(frozen=True)
class PendingArray:
    """Stands in a column for a device array that is yet to be made."""

    shape: tuple[int, ...]
    dtype: str
    source: Segment
    lookup: DeviceLookup | None = None


@dataclass
class Upload:
    """What must cross the bus. The staged pieces come first, so they travel as one copy."""

    pinned: Bytes | None
    staged: list[tuple[Segment, Array]] = field(default_factory=list)
    direct: list[tuple[Segment, Array]] = field(default_factory=list)

    def add(self, array: Array) -> Segment:
        piece = Segment(array.nbytes)
        (self.direct if lies_within(array, self.pinned) else self.staged).append((piece, array))
        return piece

    def place(self) -> tuple[int, int]:
        """Give each piece its offset. Returns the size of the staged pieces, and of all."""
        end, ends = 0, []
        for group in (self.staged, self.direct):
            for piece, _ in group:
                piece.offset = end
                end += piece.size + -piece.size % _ALIGNMENT
            ends.append(end)
        return ends[0], ends[1]

    def stage(self, staging: Bytes) -> None:
        for piece, array in self.staged:
            native = array.dtype.newbyteorder("=")
            np.ndarray(array.shape, native, staging, piece.offset)[...] = array


def fulfilled(column: Any, make: Callable[[PendingArray], Any]) -> Any:
    """The column with each Result made, however deep in lists."""
    if isinstance(column, list):
        return [fulfilled(item, make) for item in column]
    return make(column) if isinstance(column, PendingArray) else column


class UploadPlanner:
    """Lists the batches of one loader."""

    def __init__(self, opened: Opened, layout: str, output: str) -> None:
        self._fields = {field.name: field for field in opened.schema}
        self._channel_axis = -3 if layout == "NCHW" else -1
        self._tables: dict[int, Array] = {}
        closing = None if opened.closing is None else from_dict(opened.closing)
        if closing is not None and not isinstance(closing, Normalize):
            raise ProtocolError(f"the daemon left {closing} to the device, which cannot run it")
        self._closing = closing
        self._output = output
        self._collated = opened.collated
        if closing and closing.dtype == BFLOAT16:
            self._allow_bfloat16()

    def draw_up(self, columns: Columns, pinned: Bytes | None) -> tuple[Columns, Upload]:
        """The columns with a Result for each array that moves, and what to send for them."""
        cargo = Upload(pinned)
        return {name: self._column(name, column, cargo) for name, column in columns.items()}, cargo

    def _column(self, name: str, column: Any, cargo: Upload) -> Any:
        if not self._collated:
            column = as_block(column)  # or the Shaper would make it later, on the host
        owner = name
        while owner and owner not in self._fields:
            owner = owner.rpartition("/")[0]
        field = self._fields.get(owner)
        mark = place_of(name).mark or (field.dtype if field else "")
        return self._cell(column, mark, field, cargo)

    def _cell(self, cell: Any, mark: str, field: Field | None, cargo: Upload) -> Any:
        match cell:
            case np.ndarray():
                return self._result(cell, mark, field, cargo)
            case [int(tag), np.ndarray() as array, str(own)] if tag == MARKED:
                return [tag, self._result(array, own or mark, field, cargo), own]
            case list([int(tag), _]) if tag in (PLAIN, SCALAR):  # these stand for host objects
                return cell
            case list():
                return [self._cell(item, mark, field, cargo) for item in cell]
        return cell

    def _result(
        self, array: Array, mark: str, field: Field | None, cargo: Upload
    ) -> PendingArray | Array:
        if not movable(array):
            return array
        if self._closing and field and field.kind == "image":
            return self._normalized(array, field, self._closing, cargo)
        if mark != BFLOAT16 or array.dtype != np.uint16:
            return PendingArray(array.shape, array.dtype.name, cargo.add(array))
        self._allow_bfloat16()
        return PendingArray(array.shape, BFLOAT16, cargo.add(array))

    def _allow_bfloat16(self) -> None:
        if self._output != "torch":
            raise UsageError('CuPy has no bfloat16. Use output="torch", or float16')

    def _normalized(
        self, array: Array, field: Field, closing: Normalize, cargo: Upload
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
        lookup = DeviceLookup(cargo.add(table), shape, table.itemsize)
        return PendingArray(array.shape, closing.dtype, cargo.add(array), lookup)
