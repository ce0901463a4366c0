"""Some rows of a batch, on their way from the disk through a worker.

Whatever goes wrong with several rows is tried again with fewer, until one record is to blame.
"""

import logging
from types import TracebackType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from dataserver.engine.cache import CacheSegment, Reservation
from dataserver.engine.memory import SharedBuffer
from dataserver.engine.pool import Worker, WorkerExit
from dataserver.engine.reader import ALIGNMENT, Reader, ReadRequest
from dataserver.engine.worker.messages import Returned, TaskError, TaskRequest, TaskResult
from dataserver.sources.base import Read, lay_out
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Indices
from dataserver_client.errors import BadRecordError, DataServerError, LimitError, error_named

if TYPE_CHECKING:
    from dataserver.engine.job import Job

log = logging.getLogger("dataserver")

Rows: TypeAlias = range | Indices

_LARGE_INPUT_BYTES = 16 << 20
_PARTS_AFTER_FAULT = 16
# A record is bad once the losses that it had in hand add up to 1.
_BLAME_IF_STUCK, _BLAME_IF_CRASHED, _BLAME_IF_KILLED = 1 / 2, 1 / 3, 1 / 6


class contain:
    """Whatever is raised inside fails that job, and nothing else."""

    def __init__(self, job: "Job") -> None:
        self._job = job

    def __enter__(self) -> None:
        self._job.enter()

    def __exit__(self, kind: object, error: BaseException | None, at: TracebackType | None) -> bool:
        if isinstance(error, DataServerError):
            self._job.end(error)
        elif isinstance(error, Exception):
            log.error("a batch failed", exc_info=error)
            self._job.end(DataServerError(f"the daemon failed: {error!r}. Its log has more"))
        self._job.leave()
        return isinstance(error, Exception)


class Task:
    def __init__(self, job: "Job", rows: Rows, probe: bool = False, blame: float = 0.0) -> None:
        self.job = job
        self._rows = rows
        self._probe = probe  # run only to learn the forms of the rows
        self._blame = blame
        self._own_losses = 0.0  # of workers that were not at its records, counted like blame
        self._where = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        self._records = job.want.records[self._where]
        self._cached: tuple[CacheSegment, Indices] | None = None
        self._reads: list[tuple[Read, Indices, Indices, int]] | None = None
        self._extents: dict[Reader, int] = {}
        self._inputs: list[tuple[int, bytes, bytes]] = []
        self._unanswered = 0
        self._grants: tuple[Reservation | None, Reservation | None] = None, None

    def cost_s(self) -> float:
        return len(self._rows) * (self.job.plan.row_s or 0.001)

    def read(self) -> bool:
        """Take itself off the job's `unread` and start reading. False if there is no room yet."""
        job = self.job
        if self._reads is None:
            self._reads = self._plan_reads()
            if self._divide_if_large():
                return True
        readers = [job.resources.reader(read.source) for read, *_ in self._reads]
        needs = dict.fromkeys(readers, 0)
        for reader, (*_, size) in zip(readers, self._reads, strict=True):
            needs[reader] += size
        try:
            for reader, size in needs.items():
                if (start := reader.reserve(size)) is None:
                    return False
                self._extents[reader] = start
        finally:
            if len(self._extents) < len(needs):
                self._free_input()
        job.unread.popleft()
        job.enter()
        self._unanswered, free = len(readers), dict(self._extents)
        for reader, (read, starts, sizes, size) in zip(readers, self._reads, strict=True):
            starts = starts + free[reader]
            free[reader] += size
            self._inputs.append((reader.memory.number, starts.tobytes(), sizes.tobytes()))
            reader.submit(ReadRequest(read.entries, starts, size, self._on_read))
        if not readers:
            job.lane.run_later(self)
        return True

    def _plan_reads(self) -> list[tuple[Read, Indices, Indices, int]]:
        plan, records = self.job.plan, self._records
        shelf = self.job.resources.store.shelf(plan.blueprint.pixels, plan.dataset.length)
        if shelf:
            self._cached = shelf, shelf.places[records]
            records = records[self._cached[1] == 0]
        planned = []
        for read in plan.dataset.reads(records) if len(records) else ():
            sizes = read.source.sizes(read.entries)
            starts, size = lay_out(sizes)
            planned.append((read, starts, sizes, size + -size % ALIGNMENT))
        return planned

    def _divide_if_large(self) -> bool:
        job, resources = self.job, self.job.resources
        size = sum(size for *_, size in self._reads or ())
        most = min(resources.settings.max_record_bytes, resources.budget.total // 2)
        large = min(_LARGE_INPUT_BYTES, resources.budget.total // 32, most)
        if size > large and len(self._rows) > 1 and not job.plan.collated:
            parts = job.split(self._rows, 2)
            if len(parts) > 1:
                job.unread.popleft()
                job.unread.extendleft(Task(job, rows) for rows in reversed(parts))
                return True
        if size > most + ALIGNMENT:
            key = job.plan.dataset.keys(self._records[:1])[0]
            raise LimitError(
                f"record {self._records[0]} (key {key!r}) takes {byte_text(size)} to read, and the "
                f"limit is {byte_text(most)}. Raise `max_record_bytes` or `memory`"
            )
        return False

    def _on_read(self, request: ReadRequest) -> None:
        self.job.busy_s["read"] += request.busy_s
        if request.error:
            self.job.end(request.error)
        self._unanswered -= 1
        if not self._unanswered:
            self.job.lane.run_later(self)

    def run(self, worker: Worker) -> None:
        job, store = self.job, self.job.resources.store
        blueprint, records = job.plan.blueprint, self._records
        pixels = store.grant(*self._cached) if self._cached else None
        shelf = store.shelf(blueprint.marks, job.plan.dataset.length) if self._reads else None
        marks = store.grant(shelf, shelf.places[records]) if shelf else None
        self._grants = pixels, marks
        slot = None if self._probe else job.memory
        memories: list[SharedBuffer] = [reader.memory for reader in self._extents]
        memories += [grant.shelf.memory for grant in self._grants if grant]
        rows = self._rows
        work = TaskRequest(
            job.plan.parcel.number,
            records.tobytes(),
            job.want.positions[self._where].tobytes(),
            job.want.epoch,
            self._inputs,
            slot.number if slot else 0,
            1 if job.plan.collated else len(job.want.records),
            {b.name: (b.dtype, b.row_shape, b.offset) for b in job.blocks},
            rows.start if isinstance(rows, range) else rows.astype(np.int64).tobytes(),
            pixels.access if pixels else None,
            marks.access if marks else None,
            not self._probe and store.wants_measure(blueprint.pixels),
        )
        memories += [slot] if slot else []
        job.resources.pool.assign(worker, self, work, job.plan.parcel, memories)

    def drop(self, done: TaskResult | None = None) -> None:
        """Give back all that `read` and `run` took."""
        self._free_input()
        for grant, shelved in zip(
            self._grants, (done.pixels, done.marks) if done else (None, None), strict=True
        ):
            if grant:
                grant.settle(shelved)
        self.job.leave()

    def _free_input(self) -> None:
        while self._extents:
            reader, start = self._extents.popitem()
            reader.free(start)

    def patience_s(self, warm: bool) -> float:
        longest_s = self.job.resources.settings.task_timeout
        if not warm:
            return max(5 * longest_s, 30.0) if self.job.plan.blueprint.runs_python else longest_s
        if self._blame or self._own_losses:
            return longest_s
        return min(max(self.job.plan.patience_s, 50 * self.cost_s()), longest_s)

    def answered(self, answer: TaskResult | Returned | TaskError, warm: bool) -> None:
        job = self.job
        with contain(job):
            self.drop(answer if isinstance(answer, TaskResult) else None)
            if job.ended:
                return
            if isinstance(answer, TaskResult):
                self._on_done(answer, warm)
            elif isinstance(answer, TaskError):
                if answer.kind != BadRecordError.__name__ or job.plan.collated:
                    raise error_named(*answer)
                self._narrow_down(answer.message)

    def _on_done(self, done: TaskResult, warm: bool) -> None:
        job = self.job
        job.plan.learn(done, len(self._rows), timed=warm and not self._probe)
        if self._probe:
            job.probing = False
            job.lane.admit_later(job)
            return
        if done.cacheable_bytes and job.plan.blueprint.pixels:
            job.resources.store.measured(
                job.plan.blueprint.pixels, len(self._rows), done.cacheable_bytes
            )
        if warm or not job.plan.blueprint.runs_python:  # importing a user's libraries is no stage
            job.busy_s["decode"] += done.decode_s
            job.busy_s["transform"] += done.transform_s
        job.made(len(self._rows), done.loose, done.bad)

    def lost(self, loss: WorkerExit | None) -> None:
        job = self.job
        with contain(job):
            self.drop()
            if job.ended:
                return
            blame, own_losses = self._blame, self._own_losses
            if loss:
                job.plan.patience_s *= 2 if loss.stuck else 1
                share = _BLAME_IF_KILLED if loss.killed else _BLAME_IF_CRASHED
                share = _BLAME_IF_STUCK if loss.stuck else share
                if loss.own:
                    own_losses += share
                else:
                    blame += share
            if loss and own_losses > 0.99:
                raise DataServerError(
                    "several workers failed while they prepared for a batch, through no fault of "
                    f"its records. The last one {loss.cause}"
                )
            if loss and not loss.own and len(self._rows) > 1 and not job.plan.collated:
                self._narrow_down("")
            elif loss and blame > 0.99:
                self._condemn(f"each worker that was given it {loss.cause}")
            else:
                again = Task(job, self._rows, self._probe, blame)
                again._own_losses = own_losses
                job.redo([again])

    def _condemn(self, reason: str) -> None:
        if self.job.plan.collated:
            keys = ", ".join(map(repr, self.job.plan.dataset.keys(self._records[:8])))
            raise BadRecordError(f"the batch that begins with the records {keys}: {reason}")
        self.job.plan.fatal[int(self._records[0])] = reason
        self._narrow_down(reason)

    def _narrow_down(self, reason: str) -> None:
        job, rows = self.job, self._rows
        if len(rows) > 1:
            step = -(-len(rows) // _PARTS_AFTER_FAULT)
            job.redo([Task(job, rows[start : start + step]) for start in range(0, len(rows), step)])
            return
        if self._probe:
            job.probing = False
            job.lane.admit_later(job)
        job.spoil(int(rows[0]), reason)
