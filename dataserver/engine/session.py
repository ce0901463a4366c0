"""One loader's dealings with the engine."""

import contextlib
import time
from collections import deque
from typing import Protocol

from dataserver.engine.job import Job
from dataserver.engine.memory import SharedBuffer
from dataserver.engine.plan import Plan
from dataserver.engine.reader import ReadRequest
from dataserver.engine.resources import Resources
from dataserver.engine.session_stats import SessionStats
from dataserver.engine.sharing import Sharing
from dataserver.engine.slots import Slots
from dataserver.engine.task import Task, contain
from dataserver.engine.turns import Turns
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DataServerError, LimitError, ProtocolError
from dataserver_client.protocol.messages import MAX_ROWS, MAX_SLOTS, Alive, Failed, Made, Want

_SLOW_DISK_S = 2.0
_MAX_ROWS_ON_ORDER = 16 * MAX_ROWS
_VERIFIED_ROWS = 256
DESCRIPTORS = 2  # its ZeroMQ connection, and its recipe's program


class ReplySink(Protocol):
    """The way to a client."""

    def send_failed(self, failed: Failed) -> None: ...

    def send_made(
        self, made: Made, slot: int, memory: SharedBuffer | None, size: int, lasting: bool
    ) -> None:
        """Only `lasting` memory may be shared; any other must be held until it has been sent."""


class Session:
    def __init__(
        self,
        resources: Resources,
        turns: Turns,
        plan: Plan,
        sharing: Sharing,
        outlet: ReplySink,
        user: str,
    ) -> None:
        self.plan = plan.hold()
        self.sharing = sharing
        self.user = user
        self.gauge = SessionStats()
        self.slots = Slots(resources, lambda: turns.share(self), turns.reclaim)
        self.rows_on_order = 0
        self.waiting: dict[Job, None] = {}  # for memory, or for their turn to read
        self.ready: deque[Task] = deque()  # for a worker
        self.worked_s = 0.0
        self._resources = resources
        self._turns = turns
        self._outlet = outlet
        self._jobs: dict[int, Job] = {}
        self._unverified: Indices | None = None  # the latest Want's records
        self._changed: DataServerError | None = None
        resources.budget.descriptors -= DESCRIPTORS
        turns.join(self)
        sharing.join(self)

    def want(self, want: Want) -> None:
        self.gauge.note_spent(want.spent_s)
        try:
            self._check(want)
            self._cancel(want.slot)
            if want.renew:
                self.slots.drop(want.slot)
            job = self._jobs[want.slot] = self.sharing.job_for(self, want)
        except DataServerError as error:
            self._outlet.send_failed(Failed.of(error, want.id))
            return
        self.rows_on_order += len(want.records)
        self._unverified = want.records
        if want.soon is not None and len(want.soon):
            self._announce(job, want.soon)

    def doing(self) -> Alive:
        for source in self.plan.holding.sources if self._jobs else ():
            reader = self._resources.readers.get(source)
            if reader and reader.silent_s() > _SLOW_DISK_S:
                return Alive(f"waiting for the storage of {source.path}")
        return Alive()

    def verify(self) -> None:
        """Reading notices a changed database, but records that are cached are not read."""
        records, self._unverified = self._unverified, None
        if records is not None and self._resources.store.has(self.plan.blueprint.pixels):
            with contextlib.suppress(DataServerError):  # a shortage; the next Want is verified
                self._hint(records[:_VERIFIED_ROWS], verify=True)

    def fail_all(self, error: DataServerError) -> None:
        for job in list(self._jobs.values()):
            job.end(error)

    def close(self) -> None:
        for slot in list(self._jobs):
            self._cancel(slot)
        self.sharing.leave(self)
        self._turns.leave(self)
        self.slots.close()
        self._resources.budget.descriptors += DESCRIPTORS
        self.plan.release()

    def admit_later(self, job: Job) -> None:
        self.waiting[job] = None
        self._turns.admitting.add(self)

    def run_later(self, task: Task) -> None:
        if not self.ready:
            self._turns.wake(self)
        self.ready.append(task)

    def rows_to_spread(self) -> float:
        """At the start fewer, so that the workers share the first batches and those come soon."""
        return self.rows_on_order / (4 if self.gauge.totals["batches"] < 4 else 1)

    def has_enough_ready(self) -> bool:
        """Reading further ahead would only push its bytes out of the CPU's cache."""
        return len(self.ready) >= 2 * self._resources.settings.workers

    def find_memory(self, job: Job) -> SharedBuffer | None:
        return self.slots.take(job.want.slot, job.size)

    def deliver(self, job: Job, outcome: Made | DataServerError) -> None:
        want = job.want
        del self._jobs[want.slot]
        self.rows_on_order -= len(want.records)
        if isinstance(outcome, DataServerError):
            self._outlet.send_failed(Failed.of(outcome, want.id))
            return
        lanes = self._turns.lanes(self)
        self.gauge.note_made(len(want.records), outcome.busy_s, lanes, len(outcome.bad))
        outcome.held_s, outcome.lanes = time.perf_counter() - job.arrived, lanes
        memory = job.memory if outcome.blocks else None
        lasting = memory is not None and self.slots.keeps(want.slot, memory)
        self._outlet.send_made(outcome, want.slot, memory, job.size, lasting)

    def _cancel(self, slot: int) -> None:
        if job := self._jobs.pop(slot, None):
            self.rows_on_order -= len(job.want.records)
            job.end(None)

    def _check(self, want: Want) -> None:
        length = self.plan.dataset.length
        if self._changed:
            raise self._changed.with_traceback(None)
        if not 0 <= want.slot < MAX_SLOTS or not 0 < len(want.records) == len(want.positions):
            raise ProtocolError("a Want needs a slot, and as many positions as records")
        if len(want.records) > MAX_ROWS:
            raise LimitError(
                f"a batch has {len(want.records):,} records; the limit is {MAX_ROWS:,}"
            )
        if (rows := self.rows_on_order + len(want.records)) > _MAX_ROWS_ON_ORDER:
            raise LimitError(
                f"a loader has {rows:,} records on order; the limit is {_MAX_ROWS_ON_ORDER:,}. "
                "Lower prefetch or batch_size"
            )
        for records in (want.records, want.soon):
            # As unsigned numbers, negative ones are beyond the end too.
            if records is not None and len(records) and records.view("u8").max() >= length:
                raise ProtocolError(f"a Want names a record outside 0 to {length - 1}")

    def _announce(self, job: Job, soon: Indices) -> None:
        with contain(job):
            shelf = self._resources.store.shelf(
                self.plan.blueprint.pixels, self.plan.dataset.length
            )
            soon = soon[shelf.places[soon] == 0] if shelf else soon
            self._hint(soon[:MAX_ROWS], verify=False)

    def _hint(self, records: Indices, verify: bool) -> None:
        for read in self.plan.dataset.reads(records) if len(records) else ():
            reader = self._resources.reader(read.source)
            if reader.silent_s() < _SLOW_DISK_S:  # or they would pile up
                reader.submit(ReadRequest(read.entries, None, 0, self._on_hinted, verify))
                self.plan.hold()

    def _on_hinted(self, request: ReadRequest) -> None:
        self._changed = self._changed or request.error
        self.plan.release()
