"""A compiled recipe while it is in use."""

import os
from collections.abc import Callable

from dataserver.engine.cache import RecordCache
from dataserver.engine.estimates import CostEstimate, SlotLayout
from dataserver.engine.memory import Counted
from dataserver.engine.open_datasets import DatasetHandle
from dataserver.engine.pool import ProgramHandle, WorkerPool
from dataserver.engine.processes import SnapshotFile
from dataserver.engine.recipe import CompiledRecipe


class OpenRecipe(Counted):
    """Holds the dataset, program and workers that a recipe needs, and what has been learnt of it.

    All loaders with an equal recipe share one. Each loader and each of its batches holds it.
    """

    def __init__(
        self,
        compiled: CompiledRecipe,
        handle: DatasetHandle,
        program: ProgramHandle,
        snapshot: SnapshotFile | None,
        ragged: bool,
        pool: WorkerPool,
        cache: RecordCache,
        on_closed: Callable[[], object],
    ) -> None:
        self.compiled = compiled
        self.dataset = compiled.dataset
        self.collated = compiled.program.collated
        self.handle = handle.hold()
        self.program = program
        self.group = pool.group_for(snapshot)
        finisher = compiled.program.finisher
        pads = bool(finisher and finisher.padding)
        self.layout = SlotLayout(compiled.forms, self.collated, ragged, pads)
        has_clips = any(field.role == "video" for field in compiled.program.schema)
        slow = self.dataset.compressed or compiled.runs_python or has_clips
        self.cost = CostEstimate(compiled.opened.record_bytes, slow)
        self.quarantined: dict[int, str] = {}  # These records crash or hang workers.
        self._pool = pool
        self._cache = cache
        self._on_closed = on_closed
        self._cache_keys = [key for key in (compiled.pixels, compiled.marks) if key]
        cache.in_use.update(self._cache_keys)

    def _free(self) -> None:
        self._cache.in_use.subtract(self._cache_keys)
        self._pool.forget(self.program.number)
        os.close(self.program.descriptor)
        self.group.release()
        self.handle.release()
        self._on_closed()
