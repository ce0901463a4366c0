"""queue="name": loaders take turns on one cursor, whoever is free first.

A loader claims steps in order to prefetch them, but a step is its own only once it has taken it,
just before the trainer gets the batch. Until then any loader that has run dry may take it instead.
So each batch goes to exactly one trainer, and none waits for another, be that slow or dead.
"""

import hashlib
import threading
from collections import deque

from dataserver_client.connection.control import ControlClient
from dataserver_client.courses.base import Cancel, Course, Setup
from dataserver_client.courses.ready import FirstCome, cut_to
from dataserver_client.errors import DataServerError, ProtocolError, UnavailableError
from dataserver_client.launchers import find_launch
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch, PendingBatch
from dataserver_client.prefetch.prefetcher import BatchSource, Cancelled
from dataserver_client.protocol.messages import Claim, Join, Request, Take, Turn
from dataserver_client.protocol.serialization import pack
from dataserver_client.ranks import program_name
from dataserver_client.sampling.base import BatchIndices, BatchSampler, SamplerState

_PATIENCE_S = 30.0


class _Dry(DataServerError):
    """Every step of the epoch has been taken, or is on its way to this trainer."""


class Queued(Course):
    def __init__(self, name: str) -> None:
        self._name = name
        self._daemon = ""

    def feed(self, setup: Setup, schedule: BatchSampler, fetcher: Fetcher) -> BatchSource:
        sizes = [setup.resolved(name) for name in ("batch_size", "last")]
        terms = pack([setup.opened.fingerprint, self.order(setup), setup.seed, sizes])
        name = self._name
        if setup.options.server is None and find_launch():
            # A launcher's tasks share a daemon, but they may be separate programs.
            name += f" of {program_name()}"
        join = Join(name, hashlib.sha256(terms).hexdigest()[:16], self._daemon)
        desk = _Desk(fetcher.servers.endpoints[0], join, setup.options.timeout or _PATIENCE_S)
        self._daemon = desk.daemon
        return _Turns(setup, schedule, fetcher, desk)


class _Desk:
    """The loader's line to the queue. The trainer and a device's copy thread both use it."""

    def __init__(self, endpoint: str, join: Join, timeout_s: float) -> None:
        self._line = ControlClient(endpoint, timeout_s)
        self._lock = threading.Lock()
        self._name = join.queue
        try:
            self.daemon = self.ask(join).daemon
        except BaseException:
            self._line.close()
            raise

    def ask(self, request: Request) -> Turn:
        with self._lock:
            try:
                reply = self._line.ask(request)
            except UnavailableError as error:
                raise UnavailableError(
                    f"queue {self._name!r} has lost its daemon, and with it the record of which "
                    f"batches were taken. Start its trainers again. ({error})"
                ) from None
        if not isinstance(reply, Turn):
            raise ProtocolError(f"a queue answered with {type(reply).__name__}")
        return reply

    def close(self) -> None:
        with self._lock:
            self._line.close()


def _numbered(schedule: BatchSampler, batch_size: int, epoch: int, number: int) -> BatchIndices:
    return schedule.step(schedule.start(epoch)._replace(offset=number * batch_size))[0]


class _Claiming:
    """Keeps claimed steps on order. An epoch is a lane, and a step's number its unit."""

    def __init__(self, setup: Setup, schedule: BatchSampler, fetcher: Fetcher, desk: _Desk) -> None:
        self._depth, self._batch_size = setup.options.prefetch, setup.resolved("batch_size")
        self._schedule = schedule
        self._fetcher = fetcher
        self._desk = desk
        self._tickets: deque[tuple[int, int, PendingBatch]] = deque()
        self._expected: SamplerState | None = None

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        epoch, tickets = state.epoch, self._tickets
        if state != self._expected:
            while tickets:
                self._fetcher.abandon(tickets.pop()[2])
            self._desk.ask(Claim(epoch, 0, afresh=True))
        self._expected = state
        self._fill(epoch)
        if not tickets or tickets[0][0] != epoch:
            if not self._claim(epoch, dry=True):
                self._expected = SamplerState(epoch + 1)
                raise _Dry
            tickets.rotate(1)
        self._fetcher.pump(wait=False)
        while tickets[0][2].answer is None:
            if cancelled and cancelled():
                raise Cancelled
            self._fetcher.pump(wait=True)
        _, unit, ticket = tickets.popleft()
        self._expected = None  # so that a step which fails is given back
        batch = self._fetcher.collect(ticket)
        self._expected = after = SamplerState(epoch, state.offset + 1)
        self._fill(epoch)
        return batch._replace(claim=(epoch, unit)), after

    def _fill(self, epoch: int) -> None:
        lane = self._tickets[-1][0] if self._tickets else epoch
        while len(self._tickets) < self._depth and lane <= epoch + 1:
            lane += not self._claim(lane)

    def _claim(self, epoch: int, dry: bool = False) -> bool:
        schedule = self._schedule
        unit = self._desk.ask(Claim(epoch, schedule.steps(SamplerState(0)), dry)).number
        if unit is not None:
            step = _numbered(schedule, self._batch_size, epoch, unit)
            self._tickets.append((epoch, unit, self._fetcher.ask(step, schedule.candidates())))
        return unit is not None

    def close(self) -> None:
        self._fetcher.close()


class _Turns:
    """Runs on the trainer's thread, so that what was only prefetched never counts as taken."""

    def __init__(self, setup: Setup, schedule: BatchSampler, fetcher: Fetcher, desk: _Desk) -> None:
        self._setup = setup
        self._schedule = schedule
        self._desk = desk
        self._endless = setup.opened.defaults.get("mix") == "ready"
        self._reached = SamplerState(0)
        self._in_hand: HostBatch | None = None
        try:
            self._inner = setup.onto_device(
                FirstCome(setup, fetcher, lambda lane: desk.ask(Claim(lane)).number or 0)
                if self._endless
                else _Claiming(setup, schedule, fetcher, desk)
            )
        except BaseException:
            desk.close()
            raise

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        epoch, steps = state.epoch, self._schedule.steps(SamplerState(0))
        if not self._endless and self._reached.epoch != epoch:
            self._reached = SamplerState(epoch)
        while True:
            if self._in_hand is None:
                try:
                    self._in_hand, self._reached = self._inner.take(self._reached, cancelled)
                except _Dry:
                    self._reached = SamplerState(epoch + 1)
                    return HostBatch.none(), SamplerState(epoch + 1)
            batch = self._in_hand
            assert batch.claim is not None
            turn = self._desk.ask(Take(*batch.claim, epoch, steps))
            if turn.over and self._endless:  # the batch will do for the next epoch
                return HostBatch.none(), SamplerState(epoch + 1)
            self._in_hand = None
            if turn.number is not None:
                break
        if self._endless and turn.number == steps - 1:
            last = _numbered(self._schedule, self._setup.resolved("batch_size"), epoch, steps - 1)
            batch = cut_to(batch, len(last.records), self._setup.opened.collated)
        return batch, SamplerState(epoch)

    def close(self) -> None:
        self._in_hand = None
        self._inner.close()
        self._desk.close()
