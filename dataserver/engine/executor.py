"""Does the I/O that the scheduler asks for, and reports back to it."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dataserver.datasets.base import Dataset
from dataserver.engine.batch import Batch, Task
from dataserver.engine.cache import CacheSegment, RecordCache, Reservation
from dataserver.engine.loop import Loop
from dataserver.engine.memory import Budget, SharedBuffer
from dataserver.engine.pool import WorkerExit, WorkerGroup, WorkerPool
from dataserver.engine.reader import ALIGNMENT, Extent, Reader, Readers, ReadRequest
from dataserver.engine.scheduler import Scheduler
from dataserver.engine.settings import Settings
from dataserver.engine.worker.messages import (
    FinishRequest,
    FinishResult,
    Returned,
    TaskError,
    TaskRequest,
    TaskResult,
)
from dataserver.sources.base import Source, lay_out
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DataServerError, LimitError

# Allocating can take milliseconds per megabyte, so this limit lets the loop answer clients.
_NEW_BYTES_A_ROUND = 32 << 20


class _PlannedRead(NamedTuple):
    source: Source
    entries: Indices
    sizes: Indices
    starts: Indices  # These count from `base`.
    base: int
    size: int


class _TaskPlan:
    """What one task reads and has reserved. It gets the callbacks of the readers and the pool."""

    def __init__(
        self, scheduler: Scheduler, cache: RecordCache, task: Task, reads: list[_PlannedRead]
    ) -> None:
        self.reads = reads
        # The array has each record's place.
        self.cached: tuple[CacheSegment, Indices] | None = None
        self.extents: list[Extent] = []
        self.inputs: list[tuple[int, bytes, bytes]] = []
        self.reservations: tuple[Reservation | None, Reservation | None] = None, None
        self.unanswered = 0
        self.error: DataServerError | None = None
        self.read_s = 0.0
        self._scheduler = scheduler
        self._cache = cache
        self._task = task

    def on_read(self, request: ReadRequest) -> None:
        self.read_s += request.busy_s
        self.error = self.error or request.error
        self.unanswered -= 1
        if not self.unanswered:
            self._scheduler.on_read(self._task, self.read_s, self.error)
        elif request.error:  # Another source may be stalled, and the client need not wait for it.
            self._scheduler.end(self._task.batch, request.error)

    def timeout_s(self, warm: bool) -> float:
        return self._scheduler.timeout_s(self._task, warm)

    def answered(
        self, answer: TaskResult | FinishResult | Returned | TaskError, warm: bool
    ) -> None:
        assert not isinstance(answer, Returned)
        task, result = self._task, answer if isinstance(answer, TaskResult) else None
        self.release(result)
        if result and result.cacheable_bytes:
            key = task.batch.recipe.compiled.pixels
            self._cache.note_measure(key, len(task.rows), result.cacheable_bytes)
        task.plan = None  # Breaking this reference cycle frees the task at once.
        self._scheduler.on_answer(task, answer, warm)

    def lost(self, cause: WorkerExit | None) -> None:
        self.release(None)
        self._scheduler.on_lost(self._task, cause)

    def release(self, result: TaskResult | None) -> None:
        while self.extents:
            buffer, start, size = self.extents.pop()
            buffer.free(start, size)
        (pixels, marks), self.reservations = self.reservations, (None, None)
        if pixels:
            pixels.settle(result and result.pixels)
        if marks:
            marks.settle(result and result.marks)


class Executor:
    """The scheduler's backend. All its methods run on the event loop."""

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        budget: Budget,
        pool: WorkerPool,
        readers: Readers,
        cache: RecordCache,
    ) -> None:
        self.scheduler = Scheduler(self, settings)
        self._loop = loop
        self._settings = settings
        self._budget = budget
        self._pool = pool
        self._readers = readers
        self._cache = cache
        self._new_bytes = 0
        self._copier = ThreadPoolExecutor(max(settings.workers // 16, 1), "dataserver-copier")

    @property
    def memory(self) -> int:
        return self._budget.total

    def advance(self, may_dispatch: bool) -> None:
        self._new_bytes = 0
        self.scheduler.advance(may_dispatch)

    def close(self) -> None:
        self._copier.shutdown(cancel_futures=True)

    def allocate(self, batch: Batch, heap_bytes: int) -> bool:
        if self._new_bytes > _NEW_BYTES_A_ROUND:
            self._loop.hurry()
            return False
        before = self._budget.used["slots"]
        buffer = batch.buffer = batch.owner.allocate(batch, batch.size + heap_bytes)
        self._new_bytes += buffer.size if buffer and self._budget.used["slots"] != before else 0
        if buffer and heap_bytes:
            # Workers take their parts of the heap by moving this offset, which they all share.
            os.lseek(buffer.descriptor, batch.size + -batch.size % ALIGNMENT, os.SEEK_SET)
            batch.heap_limit = buffer.size
        return buffer is not None

    def plan(self, batch: Batch, tasks: Sequence[Task]) -> None:
        if tasks[0].finishes:
            tasks[0].plan = _TaskPlan(self.scheduler, self._cache, tasks[0], [])
            return
        dataset, key = batch.recipe.dataset, batch.recipe.compiled.pixels
        records = np.concatenate([x.records for x in tasks]) if tasks[1:] else tasks[0].records
        bounds = read_bounds = [0, *accumulate(len(task.rows) for task in tasks)]
        if segment := self._cache.segment(key, dataset.length):
            places = segment.places[records]
            missing = np.flatnonzero(places == 0)
            records, read_bounds = records[missing], np.searchsorted(missing, bounds).tolist()
        if key and not tasks[0].probe:
            self._cache.note_use(key, batch.want.epoch, bounds[-1], dataset.length)
        planned = _plan_reads(dataset, records, read_bounds)
        for task, reads, (start, stop) in zip(tasks, planned, pairwise(bounds), strict=True):
            task.plan = _TaskPlan(self.scheduler, self._cache, task, reads)
            task.has_reads, task.input_bytes = bool(reads), sum([read.size for read in reads])
            if segment:
                task.plan.cached = segment, places[start:stop]

    def read(self, tasks: Sequence[Task]) -> int:
        requests: dict[Reader, list[ReadRequest]] = {}
        started = 0
        for task in tasks:
            try:
                if not self._reserve_input(task, requests):
                    break
            except DataServerError:
                if not started:
                    raise
                break  # The next call raises the error again, once these reads have been submitted.
            started += 1
        for reader, own in requests.items():
            reader.submit(own)
        return started

    def _reserve_input(self, task: Task, requests: dict[Reader, list[ReadRequest]]) -> bool:
        """A task gets room for all of its reads or for none, so tasks cannot block each other."""
        plan: _TaskPlan = task.plan
        most = min(self._settings.max_record_bytes, self._budget.total // 2)
        if task.input_bytes > most + ALIGNMENT:
            key = task.batch.recipe.dataset.keys(task.records[:1])[0]
            is_video = any(x.role == "video" for x in task.batch.recipe.dataset.schema)
            raise LimitError(
                f"record {task.records[0]} (key {key!r}) takes {byte_text(task.input_bytes)} to "
                f"read, and the limit is {byte_text(most)}. Raise `max_record_bytes` or `memory`"
                + ", or cut the video into shorter files, since each is read whole"
                * is_video
            )
        needs: dict[Reader, int] = {}
        readers = [self._readers[read.source] for read in plan.reads]
        for reader, read in zip(readers, plan.reads, strict=True):
            needs[reader] = needs.get(reader, 0) + read.size
        places = {}
        try:
            for reader, size in needs.items():
                if (extent := reader.reserve(size)) is None:
                    return False
                plan.extents.append(extent)
                places[reader] = extent[:2]
        finally:
            if len(places) < len(needs):
                plan.release(None)
        plan.inputs, plan.unanswered, plan.read_s = [], len(readers), 0.0
        for reader, read in zip(readers, plan.reads, strict=True):
            buffer, start = places[reader]
            places[reader] = buffer, start + read.size
            starts = read.starts + (start - read.base)
            plan.inputs.append((buffer.number, starts.tobytes(), read.sizes.tobytes()))
            request = ReadRequest(read.entries, plan.on_read, buffer.content, starts, read.size)
            requests.setdefault(reader, []).append(request)
        return True

    def accepts(self, group: WorkerGroup) -> bool:
        return bool(group.idle or group.running or group.failure)

    def run(self, task: Task) -> bool:
        batch, recipe, cache = task.batch, task.batch.recipe, self._cache
        worker = self._pool.free_worker(recipe.group)
        if worker is None:
            return False
        plan: _TaskPlan = task.plan
        if task.finishes:
            assert batch.buffer
            self._pool.assign(worker, plan, _finish_request(batch), recipe.program, [batch.buffer])
            return True
        compiled, rows = recipe.compiled, task.rows
        buffers: list[SharedBuffer] = [extent[0] for extent in plan.extents]
        pixels = marks = None
        if plan.cached and (pixels := cache.reserve(*plan.cached, batch.unhurried)):
            buffers.append(pixels.segment.buffer)
        segment = cache.segment(compiled.marks, recipe.dataset.length) if plan.reads else None
        if segment and (marks := cache.reserve(segment, segment.places[task.records], True)):
            buffers.append(marks.segment.buffer)
        plan.reservations = pixels, marks
        slot = None if task.probe else batch.buffer
        if slot:
            buffers.append(slot)
        request = TaskRequest(
            program=recipe.program.number,
            records=task.records.tobytes(),
            positions=batch.want.positions[task.index].tobytes(),
            epoch=batch.want.epoch,
            inputs=plan.inputs,
            slot=slot.number if slot else 0,
            slot_rows=1 if recipe.collated else len(batch.want.records),
            blocks={x.name: (x.dtype, x.row_shape, x.offset) for x in batch.blocks},
            heap_limit=batch.heap_limit,
            rows=rows.start if isinstance(rows, range) else rows.astype(np.int64).tobytes(),
            pixels=pixels.access if pixels else None,
            marks=marks.access if marks else None,
            measure=not task.probe and cache.wants_measure(compiled.pixels),
            on_host=b"" if batch.want.on_host is None else batch.want.on_host.tobytes(),
        )
        self._pool.assign(worker, plan, request, recipe.program, buffers)
        return True

    def drop(self, task: Task) -> None:
        task.plan.release(None)
        task.plan = None

    def copy(self, batch: Batch) -> None:
        assert batch.original and batch.buffer
        source, target = (x.content[: batch.size] for x in (batch.original.buffer, batch.buffer))

        def copy() -> None:
            target[:] = source
            self._loop.post(lambda: self.scheduler.on_copied(batch))

        self._copier.submit(copy)


def _finish_request(batch: Batch) -> FinishRequest:
    assert batch.buffer
    return FinishRequest(
        program=batch.recipe.program.number,
        slot=batch.buffer.number,
        rows=len(batch.want.records),
        position=int(batch.want.positions[0]),
        bad=frozenset(batch.bad),
        columns=tuple(batch.to_finish),
        blocks=batch.blocks,
        loose=batch.loose,
        size=batch.size,
    )


def _plan_reads(dataset: Dataset, records: Indices, bounds: list[int]) -> list[list[_PlannedRead]]:
    """Return the reads of each run of records, with one look-up in the index if possible."""
    several = len(bounds) > 2
    if several and not dataset.reads_by_row:
        return [_plan_reads(dataset, records[a:b], [0, b - a])[0] for a, b in pairwise(bounds)]
    planned: list[list[_PlannedRead]] = [[] for _ in bounds[1:]]
    for read in dataset.reads(records) if len(records) else ():
        source, entries = read.source, read.entries
        sizes = source.sizes(entries)
        starts, total = lay_out(sizes)
        if not several:
            planned[0].append(_PlannedRead(source, entries, sizes, starts, 0, _aligned(total)))
            continue
        edges = np.append(starts, total)[bounds].tolist()
        for own, (a, b), (base, end) in zip(
            planned, pairwise(bounds), pairwise(edges), strict=True
        ):
            if a < b:
                size = _aligned(end - base)
                own.append(_PlannedRead(source, entries[a:b], sizes[a:b], starts[a:b], base, size))
    return planned


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
