"""Writes a task's columns into its batch's slot."""

import os
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from dataserver.engine.worker.cache_view import MappedBuffer
from dataserver.engine.worker.messages import (
    RowSpec,
    RowSpecs,
    TaskRequest,
    as_ragged,
    indices,
    is_ragged,
)
from dataserver.ops.geometry import Geometry
from dataserver.ops.packets import PacketColumn
from dataserver.ops.render import render
from dataserver.ops.rows import (
    RowBatch,
    from_planar,
    images_of,
    planar_shape,
    scratch,
    sizes_of,
    to_planar,
    whole_pixels,
)
from dataserver_client.common.schema import SPATIAL_KINDS, Array, Column, Columns
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import BYTES, RAGGED
from dataserver_client.protocol.serialization import pack

_PLAIN_KINDS = "biufcSUMm"
_ALIGNMENT = 16


class Written(NamedTuple):
    """The last fields of a TaskResult."""

    specs: RowSpecs | None
    loose: list[tuple[int, bytes, int, int]]
    heap_bytes: int
    heap_end: int


class SlotWriter:
    """Writes each column of one task to its block, or else to the heap.

    Rows that do not fit in the heap are sent in the task's result.
    """

    def __init__(
        self, work: TaskRequest, slot: MappedBuffer | None, count: int, channels_first: bool
    ) -> None:
        self._work = work
        self._slot = slot
        self._channels_first = channels_first
        self._rows = (
            slice(work.rows, work.rows + count)
            if isinstance(work.rows, int)
            else indices(work.rows)
        )
        self._lent: dict[str, Array] = {}

    def room(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Return an output array, in the slot if possible, so that the last op needs no copy."""
        row_shape = planar_shape(shape[1:]) if self._channels_first else shape[1:]
        block = self._block(name, (dtype.str, row_shape))
        if block is None or name in self._lent or not isinstance(self._rows, slice):
            return scratch(name, shape, dtype)
        block = block[self._rows]
        self._lent[name] = from_planar(block) if self._channels_first else block
        return self._lent[name]

    def write(
        self, rows: RowBatch, always_ragged: Collection[str], clips: Collection[str] = ()
    ) -> Written:
        blocks = self._work.blocks
        specs: RowSpecs = {}
        ragged: Columns = {}
        loose: Columns = {}
        for name, column in rows.columns.items():
            if rows.kinds.get(name) in SPATIAL_KINDS:
                if column is not self._lent.get(name) and name not in clips:
                    column = self._pixels(name, column, rows)
                if column is self._lent.get(name):
                    specs[name] = blocks[name][:2]
                    continue
                column = self._laid_out(column)
            spec = _spec_of(column, name in always_ragged)
            if spec is None:
                loose[name] = column
                continue
            specs[name] = spec
            if spec[1] and name in blocks and blocks[name][:2] == as_ragged(spec):
                ragged[name] = column
            elif (block := self._block(name, spec)) is None:
                loose[name] = column
            elif isinstance(column, np.ndarray):
                block[self._rows] = column
            else:
                for row, value in zip(self._numbers(), column, strict=True):
                    block[row] = value
        if self._slot is None:
            unfixed = [
                x for name, x in loose.items() if name not in specs or is_ragged(specs[name])
            ]
            return Written(specs, [], sum(map(_size_of, unfixed)), 0)
        for name in blocks.keys() - rows.columns.keys():
            loose[name] = [None] * len(self._numbers())
        odd = None if specs == {name: block[:2] for name, block in blocks.items()} else specs
        return self._write_rest(odd, ragged, loose) if ragged or loose else Written(odd, [], 0, 0)

    def _write_rest(self, specs: RowSpecs | None, ragged: Columns, loose: Columns) -> Written:
        assert self._slot is not None
        content, descriptor = self._slot
        parts = self._packed(loose)
        size = sum(map(_size_of, ragged.values())) + sum(_aligned(len(x)) for _, x in parts)
        # All workers share the file's offset, and the system moves it atomically.
        end = os.lseek(descriptor, size, os.SEEK_CUR) if self._work.heap_limit else 0
        if not 0 < end <= self._work.heap_limit or end < size:
            parts = self._packed(ragged | loose) if ragged else parts
            return Written(specs, [(row, part, 0, 0) for row, part in parts], size or 1, 0)
        place, memory = end - size, content.data
        for name, column in ragged.items():
            dtype, axes, offset = self._work.blocks[name]
            table = np.ndarray((self._work.slot_rows, 1 + len(axes)), "<i8", content, offset)
            if isinstance(column, PacketColumn):
                ends = place + np.cumsum(column.sizes)
                column.write(content[place : ends[-1]])
                table[self._rows, 0], table[self._rows, 1] = ends - column.sizes, column.sizes
                place = int(ends[-1])
                continue
            entries: list[tuple[int, ...]] = []
            for value in column:
                if dtype == BYTES:
                    memory[place : place + len(value)] = value
                    entries.append((place, len(value)))
                    place += _aligned(len(value))
                else:
                    np.ndarray(value.shape, dtype, content, place)[...] = value
                    entries.append((place, *value.shape))
                    place += _aligned(value.nbytes)
            table[self._rows] = entries
        placed = []
        for row, part in parts:
            memory[place : place + len(part)] = part
            placed.append((row, b"", place, len(part)))
            place += _aligned(len(part))
        return Written(specs, placed, size or 1, end)

    def _block(self, name: str, spec: RowSpec) -> Array | None:
        block = self._work.blocks.get(name)
        if block is None or block[:2] != spec or self._slot is None or is_ragged(spec):
            return None
        return np.ndarray((self._work.slot_rows, *spec[1]), spec[0], self._slot.content, block[2])

    def _pixels(self, name: str, column: Column, rows: RowBatch) -> Column:
        """Copy the pixels with the C extension, which changes the layout far faster than NumPy."""
        stages = Geometry(sizes_of(column)).stages
        column = render(column, stages, lambda *form: self.room(name, *form), rows.clock)
        if isinstance(column, np.ndarray):
            return column
        return [whole_pixels(image, rows.clock) for image in images_of(column)]

    def _laid_out(self, column: Column) -> Column:
        if not self._channels_first:
            return column
        if isinstance(column, np.ndarray):
            return to_planar(column)
        return list(map(to_planar, column))

    def _numbers(self) -> Any:
        rows = self._rows
        return range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()

    def _packed(self, loose: Columns) -> list[tuple[int, bytes]]:
        loose = {
            name: x.arrays() if isinstance(x, PacketColumn) else x for name, x in loose.items()
        }
        try:
            if isinstance(self._rows, slice) or not loose:
                return [(self._numbers()[0], pack(loose))] if loose else []
            return [
                (row, pack({name: column[n : n + 1] for name, column in loose.items()}))
                for n, row in enumerate(self._numbers())
            ]
        except (TypeError, OverflowError) as error:
            raise UsageError(f"one of the fields {list(loose)} cannot be sent: {error}") from None


def _spec_of(column: Column, always_ragged: bool) -> RowSpec | None:
    """Return None for a column that no block can hold."""
    if isinstance(column, PacketColumn):
        return "|u1", (RAGGED,)
    if isinstance(column, np.ndarray):
        dtype, shape = column.dtype, column.shape[1:]
    elif column and all(isinstance(value, np.ndarray) for value in column):
        dtype, shape = column[0].dtype, column[0].shape
        if any(value.dtype != dtype or value.ndim != len(shape) for value in column):
            return None
        always_ragged = always_ragged or any(value.shape != shape for value in column)
    else:
        return (BYTES, (RAGGED,)) if column and all(type(x) is bytes for x in column) else None
    if dtype.kind not in _PLAIN_KINDS or (always_ragged and not shape):
        return None
    return as_ragged((dtype.str, shape)) if always_ragged else (dtype.str, shape)


def _size_of(column: Column) -> int:
    """Return the bytes that the rows take in the heap. Other values count as a small guess."""
    if isinstance(column, PacketColumn):
        return sum(column.sizes)
    return sum(
        _aligned(len(x) if isinstance(x, bytes | str) else getattr(x, "nbytes", 64)) for x in column
    )


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
