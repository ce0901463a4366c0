"""Runs a task's steps so that a device does the work on its images.

The steps run as usual, but an image column only records them as instructions. A file that the
kernels cannot decode is decoded here and sent as pixels. A row that the kernels cannot transform
is made entirely here.
"""

import dataclasses
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver import native
from dataserver.codecs.base import Box, Image, StoredJpeg, stored_jpeg
from dataserver.ops.base import Draws, Step, run_steps
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.ops.packets import (
    DeviceProgram,
    FinishedPacket,
    PackedJpeg,
    PacketColumn,
    finished_packet,
)
from dataserver.ops.rows import RowBatch, images_of, sizes_of, whole_pixels
from dataserver_client.common.schema import SPATIAL_KINDS, Array, Column, Indices
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.protocol.packets import DTYPES, FORM, FORMS, PACKETS, CpuReason
from dataserver_client.usercode.nesting import place_of

_REFUSALS = {-1: CpuReason.PROGRESSIVE, -2: CpuReason.UNUSUAL, -3: CpuReason.LARGE}
_MOST_CHANNELS = 4
_LARGEST_WORKSPACE = 1 << 30  # Its offsets are 32 bits wide.


class PacketLimits(NamedTuple):
    """These limits decide whether the host or the device makes a row. They change no byte."""

    workspace_bytes: int  # for one row
    batch_bytes: int  # for all of a batch's packets
    file_bytes: int  # One thread block decodes each file, so a huge file would delay the rest.


class GpuRoute:
    """Replaces the named image columns of a task with packets, and each image's shape and dtype."""

    def __init__(
        self,
        names: Sequence[str],
        steps: Sequence[Step],
        limits: PacketLimits,
        channels_first: bool,
    ) -> None:
        self._names, self._steps = names, steps
        self._limits, self._channels_first = limits, channels_first

    def run(
        self, rows: RowBatch, draws: Draws, batch_rows: int, on_host: Collection[int] = ()
    ) -> None:
        """`on_host` are the rows whose files the worker must decode."""
        before = _copy(rows, slice(None))
        room = self._limits.batch_bytes * len(rows.records) // (batch_rows * len(self._names))
        files = [_Files(rows.columns[name], on_host, self._limits) for name in self._names]
        outputs: list[dict[str, DeviceImages]] = []
        try:
            for name, own in zip(self._names, files, strict=True):
                rows.columns[name] = own.column()
            run_steps(self._steps, rows, draws)
            for own in files:
                outputs.append(_descendants(rows, own.images))
                own.plan(outputs[-1], self._channels_first, room, rows)
        except (NeedsHost, BadRecordError, UsageError):
            # Run the steps on the host. A real error then comes again, with the CPU route's
            # message.
            vars(rows).update(vars(_copy(before, slice(None))))
            run_steps(self._steps, rows, draws)
            for number, (name, own) in enumerate(zip(self._names, files, strict=True)):
                own.give_up()
                names = sorted(x for x in rows.named("image") if _comes_from(x, name))
                self._replace(rows, number, own, dict.fromkeys(names), rows)
            return
        finished = sorted({row for own in files for row in own.unfit})
        if finished:
            # A step that drops boxes needs them, even to make the images again.
            before = _copy(before, np.array(finished), spatial_only=not before.roles)
            run_steps(self._steps, before, draws._replace(positions=draws.positions[finished]))
        for number, own in enumerate(files):
            self._replace(rows, number, own, outputs[number], before, finished)

    def _replace(
        self,
        rows: RowBatch,
        number: int,
        files: "_Files",
        outputs: dict[str, Any],
        made: RowBatch,
        made_rows: list[int] | None = None,
    ) -> None:
        """`made` holds the finished images of `made_rows`, or else of all rows."""
        forms = np.zeros((len(outputs), len(rows.records), len(FORM)), np.int32)
        for output, images in enumerate(outputs.values()):
            forms[output, :, :2] = number, output
            if images is not None:
                forms[output, :, 2:4] = DTYPES.index(images.dtype), images.channels
                forms[output, :, 4:] = images.sizes[:, ::-1]
        columns = [images_of(made.columns[name]) for name in outputs] if files.unfit else []
        for row in files.unfit:
            at = row if made_rows is None else made_rows.index(row)
            pixels = [whole_pixels(column[at], rows.clock) for column in columns]
            forms[:, row, 2:] = [(_dtype_number(x), x.shape[2], *x.shape[:2]) for x in pixels]
            packet = finished_packet(pixels, self._channels_first, files.reasons[row])
            files.sources[row] = FinishedPacket(packet)
        renamed = {name: (FORMS + name, form) for name, form in zip(outputs, forms, strict=True)}
        rows.columns = dict(renamed.get(name, (name, x)) for name, x in rows.columns.items())
        packets: Any = PacketColumn(files.program, files.sources, files.reasons)
        rows.columns[f"{PACKETS}{number}"] = packets


class _Files:
    """One column's images as the dataset gave them, and how each will reach the device."""

    def __init__(self, column: Column, on_host: Collection[int], limits: PacketLimits) -> None:
        self._images: Sequence[Image] = images_of(column)
        self._limits = limits
        self.program: DeviceProgram | None = None
        self.unfit: list[int] = []  # the rows that the worker has to finish
        self.sources: list[Any] = [None] * len(column)
        self.reasons = [CpuReason.NONE] * len(column)
        files = list(map(stored_jpeg, self._images))
        channels = _channels(self._images[0], files)
        self.images = DeviceImages(sizes_of(column), channels)
        for row, file in enumerate(files):
            if file is None or channels != (1 if file.order == "gray" else 3):
                self.reasons[row] = CpuReason.NOT_JPEG
            elif row in on_host:
                self.reasons[row] = CpuReason.ASKED
            elif (size := native.jpeg_packed_size(file.data, *file.size)) is None:
                self.reasons[row] = CpuReason.NO_EXTENSION
            elif not 0 < size <= limits.file_bytes:
                self.reasons[row] = _REFUSALS.get(size, CpuReason.LARGE)
            else:
                self.sources[row] = PackedJpeg(file, size)

    def column(self) -> Any:
        if self.images.channels > _MOST_CHANNELS:
            raise NeedsHost
        return self.images

    def plan(
        self, outputs: dict[str, DeviceImages], channels_first: bool, room: int, rows: RowBatch
    ) -> None:
        """Decode the files that travel as pixels, and find the rows that do not fit the device."""
        self.program = program = DeviceProgram(self.images, [*outputs.values()], channels_first)
        sizes = program.boxes[:, 2] * program.boxes[:, 3] * program.channels
        sizes = np.array(
            [x.size if x else n for x, n in zip(self.sources, sizes.tolist(), strict=True)]
        )
        unfit = program.most_workspace_bytes() > min(
            self._limits.workspace_bytes, _LARGEST_WORKSPACE
        )
        if sizes.sum() > room:
            order = sizes.argsort()
            unfit[order[sizes[order].cumsum() > room]] = True
        for row in np.flatnonzero(unfit).tolist():
            self.unfit.append(row)
            self.reasons[row] = self.reasons[row] or CpuReason.MEMORY
        began = time.perf_counter()
        for row in (row for row, x in enumerate(self.sources) if x is None and not unfit[row]):
            pixels = self.sources[row] = self._images[row].pixels(Box(*program.boxes[row].tolist()))
            if pixels.dtype != np.uint8 or pixels.shape[2] != program.channels or not pixels.size:
                self.unfit.append(row)
        rows.clock.decode_s += time.perf_counter() - began

    def give_up(self) -> None:
        self.program, self.unfit = None, list(range(len(self.sources)))
        self.reasons = [reason or CpuReason.STEP for reason in self.reasons]


def _channels(first: Any, files: Sequence[StoredJpeg | None]) -> int:
    """Guess the channels without decoding. Rows that have others are made on the host."""
    if hasattr(first, "array"):
        return int(first.array.shape[2])
    known = next((1 if file.order == "gray" else 3 for file in files if file), 3)
    return getattr(first, "channels", known)


def _descendants(rows: RowBatch, source: DeviceImages) -> dict[str, DeviceImages]:
    found = {}
    for name in sorted(rows.columns):
        images: Any = rows.columns[name]
        root = images
        while isinstance(root, DeviceImages) and root.parent is not None:
            root = root.parent
        if root is source:
            found[name] = images
    return found


def _comes_from(column: str, source: str) -> bool:
    """Whether a column was made from `source`. Views only appends to a column's path."""
    keys = place_of(source).keys
    return place_of(column).keys[: len(keys)] == keys


def _dtype_number(pixels: Array) -> int:
    return DTYPES.index("bfloat16" if pixels.dtype == np.uint16 else pixels.dtype.name)


def _copy(rows: RowBatch, chosen: slice | Indices, spatial_only: bool = False) -> RowBatch:
    def part(column: Any) -> Any:
        if isinstance(chosen, slice):
            return column
        return column[chosen] if isinstance(column, np.ndarray) else [column[n] for n in chosen]

    names = rows.named(*SPATIAL_KINDS) if spatial_only else list(rows.columns)
    return dataclasses.replace(
        rows,
        columns={name: part(x) for name, x in rows.columns.items() if name in names},
        kinds=dict(rows.kinds),
        records=rows.records[chosen],
        traits={name: part(traits) for name, traits in rows.traits.items()},
    )
