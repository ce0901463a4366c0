"""The work that needs a whole batch: padding and mixing. It follows the batch's other tasks."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver.engine.worker.messages import FinishRequest, FinishResult, ToFinish
from dataserver.ops.base import RowBatch, title_of
from dataserver.ops.mixing import BatchMixing, blend_rows, mix_images
from dataserver.ops.row_padding import BatchPadding, as_arrays, pad_row, sizes_of_rows
from dataserver_client.common.padding import SIZES
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import RAGGED, Block, Loose
from dataserver_client.protocol.serialization import pack, unpack
from dataserver_client.usercode.nesting import BFLOAT16, disagreement, place_of

_ALIGNMENT = 256
_MIXED_IMAGE, _MIXED_LABEL = "mixed image", "mixed label"  # The others are kinds to pad.


class _SlotRows:
    """A batch as its tasks have left it, in which columns can be given new blocks."""

    def __init__(self, work: FinishRequest, memory: Bytes) -> None:
        self.blocks = {block.name: block for block in work.blocks}
        self.kept = [row for row in range(work.rows) if row not in work.bad]
        self.end = work.size
        self._rows, self._memory = work.rows, memory
        self._loose = [(part, unpack(self._content(part))) for part in work.loose]
        self._moved: set[str] = set()

    def _content(self, part: Loose) -> Any:
        return (
            self._memory.data[part.offset : part.offset + part.size] if part.size else part.columns
        )

    def view(self, name: str) -> Array:
        block = self.blocks[name]
        return np.ndarray((self._rows, *block.row_shape), block.dtype, self._memory, block.offset)

    def is_one_block(self, name: str) -> bool:
        is_fixed = name in self.blocks and RAGGED not in self.blocks[name].row_shape
        return is_fixed and not any(name in columns for _, columns in self._loose)

    def cells(self, name: str) -> list[Any]:
        """The value of each row that is not bad."""
        cells: dict[int, Any] = {}
        for part, columns in self._loose:
            cells.update(enumerate(columns.get(name, ()), part.start))
        block, rest = self.blocks.get(name), [row for row in self.kept if row not in cells]
        if block and RAGGED in block.row_shape:
            shape = self._rows, 1 + len(block.row_shape)
            table = np.ndarray(shape, "<i8", self._memory, block.offset)[rest].tolist()
            found = (np.ndarray(x[1:], block.dtype, self._memory, x[0]) for x in table)
            cells.update(zip(rest, found, strict=True))
        elif block:
            whole = self.view(name)
            cells.update((row, whole[row, ...]) for row in rest)
        if any(cells.get(row) is None for row in self.kept):
            raise disagreement(place_of(name).links)
        return [cells[row] for row in self.kept]

    def move(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        """Give the column a new block, which may lie beyond the slot's end."""
        self.end += -self.end % _ALIGNMENT
        self.blocks[name] = Block(name, dtype.str, shape, self.end)
        self.end += self._rows * math.prod(shape) * dtype.itemsize
        self._moved.add(name)

    def loose(self) -> list[Loose]:
        """The loose rows of the columns that have not moved."""
        parts = []
        for part, columns in self._loose:
            left = {name: x for name, x in columns.items() if name not in self._moved}
            if left:
                parts.append(part if len(left) == len(columns) else Loose(part.start, pack(left)))
        return parts


@dataclass(frozen=True)
class Finisher:
    """The part of a Program that works on whole batches."""

    padding: BatchPadding | None
    mixing: BatchMixing | None
    seed: int
    channels_first: bool
    bfloat16: frozenset[str]  # the fields of that dtype

    def prepare(self, rows: RowBatch) -> ToFinish:
        """Run after a task's transforms. Returns what is left to do to each column."""
        images, labels = self.mixing.prepare(rows) if self.mixing else ([], [])
        padded = self.padding.prepare(rows) if self.padding else {}
        for name in padded.keys() & images:
            raise UsageError(
                f"{title_of(name)} cannot be both padded and mixed. Resize or crop it to one size, "
                'and name only other fields in `ragged`, as in {"tokens": "pad"}'
            )
        mixed = dict.fromkeys(images, _MIXED_IMAGE) | dict.fromkeys(labels, _MIXED_LABEL)
        return tuple({**padded, **mixed}.items())

    def ragged(self, to_finish: ToFinish) -> Collection[str]:
        """These go to the heap even if a task's rows are alike, since the batch's will not be."""
        fixed = self.padding.fixed if self.padding else ()
        mixed = _MIXED_IMAGE, _MIXED_LABEL
        return [name for name, kind in to_finish if kind not in mixed and name not in fixed]

    def run(self, work: FinishRequest, memory: Bytes) -> FinishResult:
        """If the result ends beyond `memory`, nothing has been written."""
        began, slot = time.perf_counter(), _SlotRows(work, memory)
        moving: dict[str, tuple[list[Array], Any]] = {}
        sizes: dict[str, Array] = {}
        for name, kind in sorted(work.columns):
            is_mixed, is_placed = kind in (_MIXED_IMAGE, _MIXED_LABEL), slot.is_one_block(name)
            if is_mixed and not is_placed:
                rows = _alike(slot.cells(name), name)
                slot.move(name, rows[0].dtype, rows[0].shape)
                moving[name] = rows, None
            elif not is_mixed and (arrays := as_arrays(slot.cells(name), name, kind)):
                shapes = np.array([row.shape for row in arrays], np.int64)
                sizes[SIZES + name] = found = sizes_of_rows(shapes, name, kind, self.channels_first)
                slot.move(SIZES + name, found.dtype, found.shape[1:])
                fill = self._fill(name, kind, arrays[0])
                if not is_placed:
                    slot.move(name, arrays[0].dtype, tuple(shapes.max(axis=0).tolist()))
                    moving[name] = arrays, fill
        if slot.end <= len(memory):
            for name, found in sizes.items():
                slot.view(name)[slot.kept] = found
            for name, (rows, padding) in moving.items():
                block = slot.view(name)
                for number, row in zip(slot.kept, rows, strict=True):
                    pad_row(block[number], row, padding)
            if self.mixing:
                self._mix(self.mixing, work, slot)
        return FinishResult(
            tuple(slot.blocks.values()), slot.loose(), slot.end, time.perf_counter() - began
        )

    def _dtype_name(self, name: str, dtype: np.dtype[Any]) -> str:
        is_marked = place_of(name).mark == BFLOAT16 or name in self.bfloat16
        if is_marked and dtype == np.uint16:
            return BFLOAT16
        return dtype.name if dtype.kind in "biufc" else dtype.str

    def _fill(self, name: str, kind: str, row: Array) -> Array:
        assert self.padding
        keys, dtype = place_of(name).keys, self._dtype_name(name, row.dtype)
        if kind != "image":
            return self.padding.settings.fill(keys, dtype)
        fill = self.padding.settings.fill(keys, dtype, row.shape[0 if self.channels_first else 2])
        return fill[:, None, None] if self.channels_first else fill

    def _mix(self, mixing: BatchMixing, work: FinishRequest, slot: _SlotRows) -> None:
        images, labels = (
            {name: slot.view(name) for name, kind in work.columns if kind == wanted}
            for wanted in (_MIXED_IMAGE, _MIXED_LABEL)
        )
        for name, block in images.items():
            mixing.check_images(name, "float" in self._dtype_name(name, block.dtype))
        sizes = {x.shape[2:] if self.channels_first else x.shape[1:3] for x in images.values()}
        if len(sizes) > 1:
            raise UsageError(f"{mixing.name} needs all of a record's images to be of one size")
        height, width = sizes.pop()
        for mix in mixing.draw(self.seed, work.position, width, height):
            for block in images.values():
                mix_images([block[row] for row in slot.kept], mix, self.channels_first)
            for block in labels.values():
                blend_rows([block[row] for row in slot.kept], mix.weight)


def _alike(rows: list[Array], name: str) -> list[Array]:
    forms = sorted({f"{row.shape} {row.dtype}" for row in rows})
    if len(forms) > 1:
        raise UsageError(
            f"only rows of one size can be mixed, but {title_of(name)} has {forms[0]} and "
            f"{forms[1]}. Add a transform such as RandomResizedCrop(224)"
        )
    return rows
