"""mix = "ready": each source has its own schedule, and batches come as they complete."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dataserver_client.courses.base import Cancel, Course, Setup
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch, PendingBatch
from dataserver_client.prefetch.leases import MAX_HELD
from dataserver_client.prefetch.prefetcher import BatchSource, Cancelled
from dataserver_client.protocol.messages import MAX_SLOTS
from dataserver_client.sampling.base import BatchIndices, BatchSampler, SamplerState
from dataserver_client.sampling.factory import plain_order, split_by_part, subset
from dataserver_client.sampling.sharded import ShardedBatchSampler


class _Lane(NamedTuple):
    """One source, going round and round in full batches."""

    number: int
    schedule: ShardedBatchSampler
    tickets: deque[tuple[int, PendingBatch]]

    def rounds(self, unit: int) -> float:
        schedule = self.schedule
        return unit * schedule.batch_size * schedule.world_size / schedule.order.length

    def step(self, unit: int, lanes: int) -> BatchIndices:
        schedule = self.schedule
        start = unit * schedule.batch_size * schedule.world_size
        step, _ = schedule.step(SamplerState(*divmod(start, schedule.order.length)))
        return step._replace(positions=step.positions * lanes + self.number)


class FirstCome:
    """A Feed without an end or an order. `claim` numbers each source's next batch."""

    def __init__(self, setup: Setup, fetcher: Fetcher, claim: Callable[[int], int]) -> None:
        opened = setup.opened
        parts = split_by_part(subset(setup.options.records, opened.length), opened.part_lengths)
        shuffle, size = setup.resolved("shuffle"), setup.resolved("batch_size")
        self._lanes = []
        for number, part in enumerate(parts):
            if len(part):
                order = plain_order(len(part), shuffle, opened.record_bytes, setup.seed, number)
                schedule = ShardedBatchSampler(order, part, size, *setup.ranks, "wrap")
                self._lanes.append(_Lane(number, schedule, deque()))
        self._count = len(parts)
        self._depth = max(min(setup.options.prefetch, (MAX_SLOTS - MAX_HELD) // len(parts) - 1), 1)
        self._fetcher = fetcher
        self._claim = claim

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        self._fill()
        self._fetcher.pump(wait=False)
        while not (ready := [lane for lane in self._lanes if lane.tickets[0][1].answer]):
            if cancelled and cancelled():
                raise Cancelled
            self._fetcher.pump(wait=True)
        # While the disks keep up, each source comes round once an epoch.
        lane = min(ready, key=lambda lane: lane.rounds(lane.tickets[0][0]))
        unit, ticket = lane.tickets.popleft()
        batch = self._fetcher.collect(ticket)
        self._fill()
        return batch._replace(claim=(lane.number, unit)), SamplerState(0, state.offset + 1)

    def _fill(self) -> None:
        for _ in range(self._depth):
            for lane in self._lanes:
                if len(lane.tickets) < self._depth:
                    unit = self._claim(lane.number)
                    step = lane.step(unit, self._count)
                    lane.tickets.append((unit, self._fetcher.ask(step, lane.schedule.records)))

    def close(self) -> None:
        self._fetcher.close()


def cut_to(batch: HostBatch, rows: int, collated: bool) -> HostBatch:
    """An epoch's last batch takes only as many records as the epoch still lacks."""
    if batch.rows <= rows or collated:
        return batch
    columns = {name: column[:rows] for name, column in batch.columns.items()}
    return batch._replace(columns=columns, rows=rows)


class Ready(Course):
    def feed(self, setup: Setup, schedule: BatchSampler, fetcher: Fetcher) -> BatchSource:
        return _Counted(setup, schedule, fetcher)


class _Counted:
    """Cuts the endless feed into the epochs that a plain schedule would have."""

    def __init__(self, setup: Setup, schedule: BatchSampler, fetcher: Fetcher) -> None:
        self._setup = setup
        self._schedule = schedule
        self._fetcher = fetcher
        self._endless: BatchSource | None = None
        self._reached = SamplerState(0)

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        self._endless = self._endless or self._begin(state)
        step, after = self._schedule.step(state)
        batch, self._reached = self._endless.take(self._reached, cancelled)
        return cut_to(batch, len(step.records), self._setup.opened.collated), after

    def _begin(self, state: SamplerState) -> BatchSource:
        """After a resume, each source goes on from about where it would have been."""
        setup = self._setup
        parts = split_by_part(self._schedule.candidates(), setup.opened.part_lengths)
        rounds = state.epoch + state.offset / sum(map(len, parts))
        full = setup.resolved("batch_size") * setup.ranks.world_size
        units = [itertools.count(int(rounds * len(part) / full)) for part in parts]
        return setup.onto_device(FirstCome(setup, self._fetcher, lambda lane: next(units[lane])))

    def close(self) -> None:
        (self._endless or self._fetcher).close()
