"""A recipe on a dataset, and what has been learnt about its batches. Equal recipes share one."""

import math
import os
from collections.abc import Callable

import numpy as np

from dataserver.engine.groups import SnapshotFile
from dataserver.engine.open_datasets import DatasetHandle
from dataserver.engine.pool import ProgramHandle
from dataserver.engine.recipe import CompiledRecipe
from dataserver.engine.resources import Resources
from dataserver.engine.worker.messages import RowSpecs, TaskResult
from dataserver_client.protocol.messages import Block

_TASK_S = 0.08  # long enough to be worth its messages, short enough to take turns
_LEAST_TASK_S = 0.003
_TASK_BYTES = 8 << 20
_FIRST_ROWS = 16
_RAMP = 8
_RELEARN_AFTER = 3
_FIRST_PATIENCE_S = 10.0
_ALIGNMENT = 256  # as a GPU's allocator aligns


class Plan:
    def __init__(
        self,
        resources: Resources,
        blueprint: CompiledRecipe,
        holding: DatasetHandle,
        parcel: ProgramHandle,
        snapshot: SnapshotFile | None,
        on_closed: Callable[[], object],
    ) -> None:
        self.blueprint = blueprint
        self.dataset = blueprint.dataset
        self.collated = blueprint.program.collated
        self.holding = holding.hold()
        self.parcel = parcel
        self.group = resources.pool.group_for(snapshot)
        self.forms = blueprint.forms
        self.row_s: float | None = None
        # A warm worker gets this long at first. It grows whenever it proves too short.
        self.patience_s = _FIRST_PATIENCE_S
        self.fatal: dict[int, str] = {}  # the records that workers do not survive, and why
        self._resources = resources
        self._on_closed = on_closed
        self._holders = 0
        self._rows_timed = 0
        self._odd_forms: list[RowSpecs] = []
        self._shelves = [key for key in (blueprint.pixels, blueprint.marks) if key]
        resources.store.in_use.update(self._shelves)

    def hold(self) -> "Plan":
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._resources.store.in_use.subtract(self._shelves)
            self._resources.pool.forget(self.parcel.number)
            os.close(self.parcel.descriptor)
            self.group.release()
            self.holding.release()
            self._on_closed()

    def lay_out(self, rows: int) -> tuple[tuple[Block, ...], int]:
        """The blocks of a batch, and its size."""
        assert self.forms is not None
        blocks, size = [], 0
        for name, (dtype, shape) in self.forms.items():
            size += -size % _ALIGNMENT
            blocks.append(Block(name, dtype, shape, size))
            size += (1 if self.collated else rows) * math.prod(shape) * np.dtype(dtype).itemsize
        return tuple(blocks), size

    def rows_per_task(self, rows_to_spread: float) -> int:
        by_size = max(_TASK_BYTES // max(self.blueprint.opened.record_bytes, 1), 1)
        if self.dataset.compressed or self.blueprint.runs_python:
            # Nothing is in stock at first, so all workers share each of the first batches.
            by_size = min(by_size, max(_FIRST_ROWS, self._rows_timed // _RAMP))
        if self.row_s is None:
            return by_size
        # With many workers and few batches on order, smaller tasks keep them all busy.
        spread = rows_to_spread / (2 * self._resources.settings.workers)
        by_time = min(_TASK_S / self.row_s, max(_LEAST_TASK_S / self.row_s, spread))
        return max(min(by_size, math.ceil(by_time)), 1)

    def learn(self, done: TaskResult, rows: int, timed: bool) -> None:
        if timed:
            self._rows_timed += rows
            row_s = max((done.decode_s + done.transform_s) / rows, 1e-8)
            self.row_s = row_s if self.row_s is None else 0.75 * self.row_s + 0.25 * row_s
        if done.forms is None or self._odd_forms[:1] != [done.forms]:
            self._odd_forms.clear()
        if done.forms is not None:
            # The first record may have been the odd one out.
            self._odd_forms.append(done.forms)
            if self.forms is None or len(self._odd_forms) >= _RELEARN_AFTER:
                self.forms = done.forms
                self._odd_forms.clear()
