"""The ops for RandomApply and RandomChoice, which send each row through one of several lists."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver.ops.base import Draws, Path, Step, run_steps
from dataserver.ops.column_names import title_of
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.ops.instruction_op import InstructionOp, skip_unless
from dataserver.ops.rows import RowBatch, images_of
from dataserver.usercode.columns import Cells, Stacked, column_of
from dataserver_client import transforms as T
from dataserver_client.common.instructions import Opcode, instructions
from dataserver_client.common.schema import SPATIAL_KINDS, Array, Column, Field, Indices
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import place_of

# A branching op has each of these attributes if any op inside it has.
_OF_ANY = ("reads_tags", "reads_all_fields", "drops_objects", "may_resize_masks", "needs_images")


class BranchingOp(InstructionOp, runs=T.RandomApply):
    """Gives instructions if all ops inside it do. Otherwise it splits the rows by branch."""

    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self._branches = [ops_for(each, (*path, n)) for n, each in enumerate(transform._branches)]
        self._ops: list[Any] = [op for branch in self._branches for op in branch]
        ends = np.cumsum(np.divide(self._weights(), max(self._weights())))
        self._ends = ends / ends[-1]
        for name in _OF_ANY:
            setattr(self, name, any(getattr(op, name) for op in self._ops))
        self.keeps_columns = all(op.keeps_columns for op in self._ops)
        self.gives_instructions = all(op.gives_instructions and not op.channels for op in self._ops)
        self.only_erases = all(op.only_erases for op in self._ops)
        if self.gives_instructions:
            self.mover = next((op.mover for op in self._ops if op.mover), "")
        for op in self._ops:
            if op.must_be_last:
                raise UsageError(f"{op.name} cannot run inside {self.name} here: {op.must_be_last}")

    def _weights(self) -> Sequence[float]:
        return self.transform.p, 1 - self.transform.p

    @property
    def host_reason(self) -> str:
        return next((str(op.host_reason) for op in self._ops if op.host_reason), "")

    @functools.cached_property
    def _steps(self) -> list[list[Step]]:
        return [fuse(branch, after_python=not self.keeps_columns) for branch in self._branches]

    def output_field(self, field: Field) -> Field:
        first, *others = (
            functools.reduce(lambda given, op: op.output_field(given), branch, field)
            for branch in self._branches
        )
        for other in others if self.keeps_columns else ():
            if other.dtype != first.dtype:
                raise UsageError(
                    f"{self.name} would make {field.name!r} {first.dtype} in some rows and "
                    f"{other.dtype} in others. Put Normalize after it"
                )
        return first if all(x == first for x in others) else dataclasses.replace(first, shape=None)

    def check_image(self, dtype: np.dtype[Any], channels: int, rows: RowBatch) -> None:
        for op in self._ops:
            op.check_image(dtype, channels, rows)

    def chosen(self, draws: Draws) -> Indices:
        """Return the index of the list that each row goes through."""
        numbers: Indices = self._ends.searchsorted(draws.uniform(1)[:, 0], "right")
        return numbers

    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        chosen, made = self.chosen(draws), []
        for number, branch in enumerate(self._branches):
            if branch and (here := chosen == number).any():
                arrays = [x for op in branch for x in op.sample_params(draws.of(op), sizes)]
                made += [skip_unless(here, each) for each in arrays]
        return made

    def run(self, rows: RowBatch, draws: Draws) -> None:
        if self.gives_instructions:
            super().run(rows, draws)
            return
        chosen = self.chosen(draws.of(self))
        numbers = sorted(set(chosen.tolist()))
        if len(numbers) == 1:
            allocate = rows.allocate
            run_steps(self._steps[numbers[0]], rows, draws, allocate)
            rows.allocate = allocate
            return
        picks = [np.flatnonzero(chosen == number) for number in numbers]
        parts = [_some_rows(rows, picked) for picked in picks]
        for number, picked, part in zip(numbers, picks, parts, strict=True):
            run_steps(self._steps[number], part, draws._replace(positions=draws.positions[picked]))
        self._join(parts, picks, rows)

    def _join(self, parts: Sequence[RowBatch], picks: Sequence[Indices], rows: RowBatch) -> None:
        # This is each row's index in the joined parts.
        order = np.argsort(np.concatenate(picks)).tolist()
        kinds = [{name: part.kinds[name] for name in part.columns} for part in parts]
        for name, _ in (x for each in kinds for x in each.items() ^ kinds[0].items()):
            raise UsageError(
                f"the transforms in {self.name} give {title_of(name)} a different type in some "
                "records than in others. Each choice must give the same fields, of the same types"
            )
        before, rows.columns, rows.traits = rows.columns, {}, {}
        rows.kinds.update(kinds[0])
        for name, kind in kinds[0].items():
            columns = [part.columns[name] for part in parts]
            if isinstance(images := before.get(name), DeviceImages):
                rows.columns[name] = _replayed(images, columns, picks)
            else:
                rows.columns[name] = _joined(name, columns, order, kind in SPATIAL_KINDS)
            if any(name in part.traits for part in parts):
                traits = [each for part in parts for each in part.traits_of(name)]
                rows.traits[name] = [traits[n] for n in order]


class ChoiceOp(BranchingOp, runs=T.RandomChoice):
    def _weights(self) -> Sequence[float]:
        weights: Sequence[float] = self.transform.p
        return weights


def _some_rows(rows: RowBatch, picked: Indices) -> RowBatch:
    listed = picked.tolist()

    def some(name: str, column: Column) -> Any:
        if isinstance(column, DeviceImages):
            return DeviceImages(column.sizes[picked], column.channels, column.dtype)
        if isinstance(column, Cells | Stacked):
            return column_of(place_of(name).links, [column.values[n] for n in listed])[1]
        return column[picked] if isinstance(column, np.ndarray) else [column[n] for n in listed]

    return dataclasses.replace(
        rows,
        columns={name: some(name, column) for name, column in rows.columns.items()},
        kinds={**rows.kinds},
        records=rows.records[picked],
        traits={name: [traits[n] for n in listed] for name, traits in rows.traits.items()},
    )


def _replayed(images: DeviceImages, results: Sequence[Any], picks: Sequence[Indices]) -> Any:
    """Merge the instructions of each part into all rows. Rows of other parts skip them."""
    if len({(result.channels, result.dtype) for result in results}) > 1:
        raise NeedsHost
    for result, picked in zip(results, picks, strict=True):
        chain = []
        while result.parent is not None:
            chain.append(result)
            result = result.parent
        for step in reversed(chain):
            line, constant = instructions(Opcode.SKIP, images.sizes), step.constant
            scratch_bytes = np.zeros(len(images), np.int64)
            line[picked], scratch_bytes[picked] = step.instructions, step.scratch_bytes
            if isinstance(constant, list):
                own = dict(zip(picked.tolist(), constant, strict=True))
                constant = [own.get(row, constant[0][:0]) for row in range(len(images))]
            form = {"channels": step.channels, "dtype": step.dtype}
            images = images.then(line, **form, constant=constant, scratch_bytes=scratch_bytes)
    return images


def _joined(name: str, columns: Sequence[Any], order: list[int], are_images: bool) -> Column:
    if all(isinstance(column, Cells | Stacked) for column in columns):
        values = [value for column in columns for value in column.values]
        return column_of(place_of(name).links, [values[n] for n in order])[1]
    forms = {(x.shape[1:], x.dtype) if isinstance(x, np.ndarray) else None for x in columns}
    if len(forms) == 1 and None not in forms and not are_images:
        return np.concatenate(columns)[order]
    # Images are not copied here. The next step, or the slot's writer, reads them in place.
    cells = [x for column in columns for x in (images_of(column) if are_images else column)]
    return [cells[n] for n in order]
