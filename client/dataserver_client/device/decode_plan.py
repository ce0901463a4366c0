"""Lays out a batch's packets, workspaces and images in device memory, without any GPU call."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.padding import RowPadding
from dataserver_client.common.schema import Array, Columns, Indices
from dataserver_client.device.finishing import DeviceFinishing, ImageKernel
from dataserver_client.device.upload import PendingArray, PendingRows, Segment, Upload
from dataserver_client.errors import ProtocolError
from dataserver_client.prefetch.assembly import PacketRows
from dataserver_client.protocol.mixes import MIXES
from dataserver_client.protocol.packets import (
    ALIGNMENT,
    DTYPES,
    FORM,
    FORMS,
    HEADER,
    ITEM_BYTES,
    PACKETS,
)
from dataserver_client.ragged import RowList

_REASON, _WORKSPACE = (HEADER.fields[x][1] // 4 for x in ("reason", "workspace_bytes"))  # type: ignore[index]
_ROW_WORDS, _OUTPUT_WORDS = 2, 3  # in the kernels' Row and Output
_ITEM_BYTES = np.array(ITEM_BYTES)
_LONGEST_SIDE = 1 << 24


class RowLaunch(NamedTuple):
    """Some rows of one column of packets, whose workspaces fit the device together."""

    rows: int
    packets: Segment
    table: Segment
    first_row: int
    line_bytes: int
    first_status: int


class DeviceOutput:
    """One image column. The kernels write its rows one after another."""

    def __init__(self, forms: Array, upload: Upload, channels_first: bool, pads: bool) -> None:
        if pads:  # Each row then has the padded height and width.
            forms = forms.copy()
            forms[:, 4:] = forms[:, 4:].max(axis=0)
        self.forms, self.pads = forms, pads
        self.kernels: tuple[ImageKernel, ...] = ()  # These run once all its rows are written.
        self._channels_first = channels_first
        self.is_alike = forms.tobytes() == forms[0].tobytes() * len(forms)
        checked = forms[:1] if self.is_alike else forms
        if checked.min() < 0 or checked.max() > _LONGEST_SIDE or checked[:, 2].max() >= len(DTYPES):
            raise ProtocolError("an image's shape or dtype is out of range")
        sizes = checked[:, 3:].prod(axis=1, dtype=np.int64) * _ITEM_BYTES[checked[:, 2]]
        if self.is_alike:
            self.starts, total = np.arange(len(forms)) * sizes[0], len(forms) * int(sizes[0])
        else:
            sizes += -sizes % ALIGNMENT
            ends = sizes.cumsum()
            self.starts, total = ends - sizes, int(ends[-1])
            upload.spare += total // 2
        upload.spare += total // 2 * pads
        self.segment = upload.reserve(total)

    def form(self, row: int) -> tuple[tuple[int, ...], str]:
        dtype, channels, height, width = self.forms[row, 2:].tolist()
        shape = (channels, height, width) if self._channels_first else (height, width, channels)
        return shape, DTYPES[dtype]

    def block(self) -> PendingArray:
        shape, dtype = self.form(0)
        return PendingArray((len(self.forms), *shape), dtype, self.segment)

    def listed(self) -> PendingRows | RowList:
        forms = [self.form(row) for row in range(len(self.forms))]
        dtype, starts = forms[0][1], self.starts.tolist()
        if any(other != dtype for _, other in forms):
            sizes = [math.prod(shape) * ITEM_BYTES[DTYPES.index(own)] for shape, own in forms]
            return RowList(
                PendingArray(*form, Segment(size, self.segment.offset + start))
                for form, size, start in zip(forms, sizes, starts, strict=True)
            )
        item = ITEM_BYTES[DTYPES.index(dtype)]
        flat = PendingArray((self.segment.size // item,), dtype, self.segment)
        rows = [(start // item, form[0]) for start, form in zip(starts, forms, strict=True)]
        return PendingRows(flat, rows, RowList)


class _PacketSource(NamedTuple):
    packets: Segment
    table: Indices  # It is sent with the batch, and may be written until then.
    table_segment: Segment
    workspaces: Indices  # how many bytes each row needs


class DecodePlan:
    """Adds a batch's packets to an upload, and reserves room there for the images that they make.

    It does no work for each row in Python, since the trainer's process pays for it.
    """

    def __init__(
        self,
        columns: Columns,
        rows: int,
        upload: Upload,
        channels_first: bool,
        padding: RowPadding | None = None,
    ) -> None:
        finishing = DeviceFinishing(columns, padding, channels_first, upload.add)
        self.outputs: dict[str, DeviceOutput] = {}
        self._sources: list[_PacketSource] = []
        reasons = []
        for name, forms in columns.items():
            if name.startswith(FORMS):
                if getattr(forms, "shape", None) != (rows, len(FORM)):
                    raise ProtocolError("a column of image shapes is malformed")
                own = name.removeprefix(FORMS)
                self.outputs[name] = made = DeviceOutput(
                    np.asarray(forms, np.int32), upload, channels_first, finishing.pads(own)
                )
                if made.is_alike:
                    shape, dtype = made.form(0)
                    made.kernels = finishing.kernels(own, (rows, *shape), dtype)
        places = {tuple(x.forms[0, :2].tolist()): x for x in self.outputs.values()}
        while (number := len(self._sources), 0) in places:
            packets: Any = columns.get(f"{PACKETS}{number}")
            if not isinstance(packets, PacketRows):
                raise ProtocolError("an image's packets are missing")
            count = sum(place[0] == number for place in places)
            table = np.empty((rows, _ROW_WORDS + count * _OUTPUT_WORDS), np.int64)
            table[:, 0] = packets.starts
            for n, line in enumerate(table[:, _ROW_WORDS:].reshape(rows, count, -1).swapaxes(0, 1)):
                if (output := places.pop((number, n), None)) is None:
                    raise ProtocolError("a packet's images are not numbered in order")
                line[:, 0], line[:, 1:] = (
                    output.segment.offset + output.starts,
                    output.forms[:, :3:-1],
                )
            words, headers = packets.content.view(np.int32), packets.starts // 4
            workspaces = words[headers + _WORKSPACE].astype(np.int64)
            reasons.append(words[headers + _REASON])
            segment, workspaces = upload.add(packets.content), workspaces + -workspaces % ALIGNMENT
            self._sources.append(_PacketSource(segment, table, upload.add(table), workspaces))
            upload.spare += segment.size // 2
        if places or not reasons:
            raise ProtocolError("an image belongs to no packets")
        self.reasons = np.concatenate(reasons)  # in the order of the statuses
        self.statuses = upload.reserve(4 * len(self.reasons))

    def workspace_bytes(self) -> tuple[int, int]:
        """Return the bytes that the largest row needs, and that the largest column needs."""
        needs = [source.workspaces for source in self._sources]
        return max(int(x.max()) for x in needs), max(int(x.sum()) for x in needs)

    def launches(self, room: int) -> Iterator[RowLaunch]:
        """Divide a workspace of `room` bytes between launches. Exhaust this before staging."""
        for number, (packets, table, segment, workspaces) in enumerate(self._sources):
            ends, first = workspaces.cumsum(), 0
            starts = ends - workspaces
            while first < len(table):
                stop = int(ends.searchsorted(starts[first] + room, "right"))
                if stop <= first:
                    raise ProtocolError("a packet needs more workspace than decode_memory allows")
                table[first:stop, 1] = starts[first:stop] - starts[first]
                status = number * len(table) + first
                yield RowLaunch(stop - first, packets, segment, first, table.strides[0], status)
                first = stop

    def finished(self, columns: Columns, column_of: Callable[[str, DeviceOutput], Any]) -> Columns:
        """Return the columns, with each column of forms replaced by its pending images."""
        return {
            name.removeprefix(FORMS): column_of(name.removeprefix(FORMS), self.outputs[name])
            if name in self.outputs
            else column
            for name, column in columns.items()
            if not name.startswith((PACKETS, MIXES))
        }
