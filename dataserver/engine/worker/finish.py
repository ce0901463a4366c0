"""The work that needs a whole batch: padding and mixing. It follows the batch's other tasks."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dataserver.engine.worker.messages import FinishRequest, FinishResult, ToFinish
from dataserver.ops.column_names import title_of
from dataserver.ops.mixing import BatchMixing, blend_rows, mix_images
from dataserver.ops.row_padding import BatchPadding, as_arrays, pad_row, sizes_of_rows
from dataserver.ops.rows import RowBatch
from dataserver_client.common.padding import SIZES
from dataserver_client.common.schema import Array, Bytes, Column
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import RAGGED, Block, Loose
from dataserver_client.protocol.mixes import LINE, MIXES, write_mixes
from dataserver_client.protocol.packets import DTYPES, FORMS, is_device_column
from dataserver_client.protocol.serialization import pack, unpack
from dataserver_client.usercode.nesting import BFLOAT16, disagreement, place_of

_ALIGNMENT = 256
_MIXED_IMAGE, _MIXED_LABEL = "mixed image", "mixed label"
_MIXED = _MIXED_IMAGE, _MIXED_LABEL, MIXES  # A column of any other kind is padded.


class _SlotRows:
    """A batch in its slot, after all its tasks have run. Columns can be moved to new blocks."""

    def __init__(self, work: FinishRequest, memory: Bytes) -> None:
        self.blocks = {block.name: block for block in work.blocks}
        self.kept = [row for row in range(work.rows) if row not in work.bad]
        self.end = work.size
        self._rows, self._memory = work.rows, memory
        self._loose = [(part, unpack(self._content(part))) for part in work.loose]
        self._moved: dict[str, tuple[Column, Any]] = {}  # The values are (rows, fill value).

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

    def move(self, name: str, rows: Column, shape: tuple[int, ...], fill: Any = 0) -> None:
        """Give the column a new block, which may lie beyond the slot's end."""
        dtype = rows[0].dtype
        self.end += -self.end % _ALIGNMENT
        self.blocks[name] = Block(name, dtype.str, shape, self.end)
        self.end += self._rows * math.prod(shape) * dtype.itemsize
        self._moved[name] = rows, fill

    def write_moved(self) -> None:
        for name, (rows, fill) in self._moved.items():
            block = self.view(name)
            if isinstance(rows, np.ndarray):
                block[self.kept] = rows
                continue
            for number, row in zip(self.kept, rows, strict=True):
                pad_row(block[number], row, fill)

    def loose(self) -> list[Loose]:
        """The loose rows of the columns that have not moved."""
        parts = []
        for part, columns in self._loose:
            left = {name: x for name, x in columns.items() if name not in self._moved}
            if left:
                parts.append(part if len(left) == len(columns) else Loose(part.start, pack(left)))
        return parts


class _RowForms(NamedTuple):
    """The shape of each of a column's rows, and their dtype, as the trainer would see them."""

    shapes: Array
    dtype: str


@dataclass(frozen=True)
class Finisher:
    """The part of a Program that works on whole batches.

    For images that a device decodes or normalises, it only passes on the sizes and the mixes.
    """

    padding: BatchPadding | None
    mixing: BatchMixing | None
    seed: int
    channels_first: bool
    bfloat16: frozenset[str]  # the fields of that dtype
    normalized: dict[str, str]  # the images that the client normalises, and to which dtype

    def prepare(self, rows: RowBatch) -> ToFinish:
        """Run after a task's transforms. Returns what is left to do to each column."""
        later = [name.removeprefix(FORMS) for name in rows.columns if name.startswith(FORMS)]
        here = replace(
            rows, columns={k: x for k, x in rows.columns.items() if not is_device_column(k)}
        )
        images, labels = self.mixing.prepare(here, later) if self.mixing else ([], [])
        padded = self.padding.prepare(here, later) if self.padding else {}
        rows.columns = rows.columns | here.columns
        for name in padded.keys() & images:
            raise UsageError(
                f"{title_of(name)} cannot be both padded and mixed. Resize or crop it to one size, "
                'and name only other fields in `ragged`, as in {"tokens": "pad"}'
            )
        kinds = padded | dict.fromkeys(images, _MIXED_IMAGE) | dict.fromkeys(labels, _MIXED_LABEL)
        if self.mixing and (later or self.normalized):
            # Adding the column here gives it a block, so the slot needs no heap for it.
            rows.columns[MIXES] = np.zeros((len(rows.records), self.mixing.most_mixes, LINE))
            kinds[MIXES] = MIXES
        return tuple((FORMS * (name in later) + name, kind) for name, kind in kinds.items())

    def ragged(self, to_finish: ToFinish) -> Collection[str]:
        """Return the columns that go to the heap, since their size may differ between tasks."""
        fixed = self.padding.fixed if self.padding else ()
        padded = (name for name, kind in to_finish if kind not in _MIXED)
        return [name for name in padded if name not in fixed and not is_device_column(name)]

    def run(self, work: FinishRequest, memory: Bytes) -> FinishResult:
        """Pad and mix the batch. If the result does not fit in `memory`, nothing is written."""
        began, slot = time.perf_counter(), _SlotRows(work, memory)
        sizes = set()
        for name, kind in sorted(work.columns):
            if kind not in _MIXED:
                self._pad(slot, name, kind)
            elif kind == _MIXED_IMAGE:
                sizes.add(self._gather_images(slot, name))
            else:
                _gather(slot, name)
        if slot.end <= len(memory):
            slot.write_moved()
            if self.mixing:
                self._mix(self.mixing, work, slot, sizes)
        return FinishResult(
            tuple(slot.blocks.values()), slot.loose(), slot.end, time.perf_counter() - began
        )

    def _decoded_forms(self, slot: _SlotRows, name: str) -> _RowForms:
        forms = (
            slot.view(name)[slot.kept] if slot.is_one_block(name) else np.array(slot.cells(name))
        )
        if len(dtypes := set(forms[:, 2].tolist())) > 1:
            raise UsageError(f"the images of {title_of(name.removeprefix(FORMS))} differ in dtype")
        shapes = forms[:, [3, 4, 5] if self.channels_first else [4, 5, 3]]
        return _RowForms(shapes.astype(np.int64), DTYPES[dtypes.pop()])

    def _dtype_name(self, name: str, dtype: np.dtype[Any]) -> str:
        if name in self.normalized:
            return self.normalized[name]
        if dtype == np.uint16 and (place_of(name).mark == BFLOAT16 or name in self.bfloat16):
            return BFLOAT16
        return dtype.name if dtype.kind in "biufc" else dtype.str

    def _pad(self, slot: _SlotRows, column: str, kind: str) -> None:
        assert self.padding
        name, rows = column.removeprefix(FORMS), None
        if name != column:
            shapes, dtype = self._decoded_forms(slot, column)
        elif rows := as_arrays(slot.cells(name), name, kind):
            shapes = np.array([row.shape for row in rows], np.int64)
            dtype = self._dtype_name(name, rows[0].dtype)
        else:
            return
        if kind == "image" and shapes.shape[1] == 4 and np.ptp(shapes[:, 0]):
            raise UsageError(
                f"the clips of {title_of(name)} differ in their number of frames, which padding "
                'would hide. Give them all the same number, or pass ragged="list"'
            )
        sizes = sizes_of_rows(shapes, name, kind, self.channels_first)
        slot.move(SIZES + name, sizes, sizes.shape[1:])
        channels = int(shapes[0, -3 if self.channels_first else -1]) if kind == "image" else 1
        fill = self.padding.settings.fill(place_of(name).keys, dtype, channels)
        if rows and not slot.is_one_block(name):
            fill = fill[:, None, None] if kind == "image" and self.channels_first else fill
            largest = tuple(shapes.max(axis=0).tolist())
            slot.move(name, rows, largest, 0 if name in self.normalized else fill)

    def _gather_images(self, slot: _SlotRows, column: str) -> tuple[int, ...]:
        """Put the column's images in one block, and return their height and width."""
        assert self.mixing
        name = column.removeprefix(FORMS)
        if name != column:
            shapes, dtype = self._decoded_forms(slot, column)
            _require_alike({f"{shape} {dtype}" for shape in set(map(tuple, shapes.tolist()))}, name)
            shape = tuple(shapes[0].tolist())
        else:
            block = _gather(slot, name)
            shape, dtype = block.row_shape, self._dtype_name(name, np.dtype(block.dtype))
        self.mixing.check_images(name, "float" in dtype)
        return shape[-2:] if self.channels_first else shape[-3:-1]

    def _mix(
        self, mixing: BatchMixing, work: FinishRequest, slot: _SlotRows, sizes: set[tuple[int, ...]]
    ) -> None:
        if len(sizes) > 1:
            raise UsageError(f"{mixing.name} needs all of a record's images to be of one size")
        height, width = sizes.pop()
        mixes = mixing.draw(self.seed, work.position, width, height)
        for name, kind in work.columns:
            if kind == MIXES:
                write_mixes(slot.view(name), mixes)
            elif kind in _MIXED and name not in self.normalized and not is_device_column(name):
                block = slot.view(name)
                rows = [block[row] for row in slot.kept]
                for mix in mixes:
                    if kind == _MIXED_LABEL:
                        blend_rows(rows, mix.weight)
                    else:
                        mix_images(rows, mix, self.channels_first)


def _gather(slot: _SlotRows, name: str) -> Block:
    """Put a column in one block. The slot's layout is a guess, so rows may lie outside it."""
    if not slot.is_one_block(name):
        rows = slot.cells(name)
        _require_alike({f"{row.shape} {row.dtype}" for row in rows}, name)
        slot.move(name, rows, rows[0].shape)
    return slot.blocks[name]


def _require_alike(forms: set[str], name: str) -> None:
    if len(forms) > 1:
        one, other, *_ = sorted(forms)
        raise UsageError(
            f"only records of one size can be mixed, but {title_of(name)} has {one} and {other}. "
            "Add a transform such as RandomResizedCrop(224)"
        )
