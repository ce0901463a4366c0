"""Writes a task's columns into their blocks of the slot. What fits no block is sent loose."""

from collections.abc import Collection
from typing import Any

import numpy as np

from dataserver.engine.worker.messages import RowSpecs, TaskRequest, indices
from dataserver.ops.base import RowBatch, images_of, scratch, sizes_of, whole_pixels
from dataserver.ops.geometry import Geometry, render
from dataserver_client.common.schema import Array, Bytes, Column, Columns
from dataserver_client.errors import UsageError
from dataserver_client.protocol.serialization import pack

_PLAIN_KINDS = "biufcSUMm"


class SlotWriter:
    """Lasts for one task."""

    def __init__(
        self, work: TaskRequest, slot: Bytes | None, count: int, channels_first: bool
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
        """The slot itself where it can be, so that the last transform writes straight into it."""
        _, height, width, channels = shape
        row_shape = (channels, height, width) if self._channels_first else shape[1:]
        block = self._block(name, dtype, row_shape)
        if block is None or name in self._lent or not isinstance(self._rows, slice):
            return scratch(name, shape, dtype)
        block = block[self._rows]
        self._lent[name] = block.transpose(0, 2, 3, 1) if self._channels_first else block
        return self._lent[name]

    def write(
        self, rows: RowBatch, ragged: Collection[str]
    ) -> tuple[RowSpecs, list[tuple[int, bytes]]]:
        forms: RowSpecs = {}
        loose: Columns = {}
        for name, column in rows.columns.items():
            if rows.kinds.get(name) in ("image", "mask"):
                if column is not self._lent.get(name):
                    column = self._pixels(name, column, rows)
                if column is self._lent.get(name):
                    forms[name] = self._work.blocks[name][:2]
                    continue
                column = self._laid_out(column)
            form = None if name in ragged else _form(column)
            if form is not None:
                forms[name] = (form[0].str, form[1])
            block = None if form is None else self._block(name, *form)
            if block is None:
                loose[name] = column
            elif isinstance(column, np.ndarray):
                block[self._rows] = column
            else:
                for row, value in zip(self._numbers(), column, strict=True):
                    block[row] = value
        if self._slot is None:
            return forms, []
        for name in self._work.blocks.keys() - rows.columns.keys():
            loose[name] = [None] * len(self._numbers())
        return forms, self._packed(loose) if loose else []

    def _block(self, name: str, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> Array | None:
        form = self._work.blocks.get(name)
        if form is None or form[:2] != (dtype.str, row_shape):
            return None
        return np.ndarray((self._work.slot_rows, *row_shape), dtype, self._slot, form[2])

    def _pixels(self, name: str, column: Column, rows: RowBatch) -> Column:
        """Copy them with the extension, which changes the layout far faster than NumPy."""
        stages = Geometry(sizes_of(column)).stages
        column = render(column, stages, lambda *form: self.room(name, *form), rows.clock)
        if isinstance(column, np.ndarray):
            return column
        return [whole_pixels(image, rows.clock) for image in images_of(column)]

    def _laid_out(self, column: Column) -> Column:
        if not self._channels_first:
            return column
        if isinstance(column, np.ndarray):
            return column.transpose(0, 3, 1, 2)
        return [image.transpose(2, 0, 1) for image in column]

    def _numbers(self) -> Any:
        rows = self._rows
        return range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()

    def _packed(self, loose: Columns) -> list[tuple[int, bytes]]:
        try:
            if isinstance(self._rows, slice):
                return [(self._rows.start, pack(loose))]
            return [
                (row, pack({name: column[n : n + 1] for name, column in loose.items()}))
                for n, row in enumerate(self._numbers())
            ]
        except (TypeError, OverflowError) as error:
            raise UsageError(f"one of the fields {list(loose)} cannot be sent: {error}") from None


def _form(column: Column) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    """The dtype and shape of every row, if they are all alike."""
    if isinstance(column, np.ndarray):
        form = column.dtype, column.shape[1:]
    elif column and all(isinstance(value, np.ndarray) for value in column):
        form = column[0].dtype, column[0].shape
        if any((value.dtype, value.shape) != form for value in column):
            return None
    else:
        return None
    return form if form[0].kind in _PLAIN_KINDS else None
