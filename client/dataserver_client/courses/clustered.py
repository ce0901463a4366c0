"""batches=Clustered(...): each rank has a stripe of the positions, and a batch is a cluster."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dataserver_client import checkpoint, device
from dataserver_client.clustered import Clustered
from dataserver_client.common.schema import Array, Indices
from dataserver_client.courses.base import Cancel, Course, Setup
from dataserver_client.device.home import DeviceHome
from dataserver_client.device.pinned_memory import movable, pinned_copies
from dataserver_client.errors import DataChangedError, UsageError
from dataserver_client.planning import plan_rank
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch
from dataserver_client.prefetch.positions import read_positions
from dataserver_client.prefetch.prefetcher import BatchSource
from dataserver_client.prefetch.residence import HostHome, move_in
from dataserver_client.prefetch.stripe import Kept, Stripe
from dataserver_client.protocol.messages import Member, Recipe
from dataserver_client.ranks import local_size
from dataserver_client.sampling.base import BatchSampler, SamplerState
from dataserver_client.sampling.clustered import ClusteredSampler
from dataserver_client.sampling.factory import subset
from dataserver_client.targets import EmbeddedTarget, RemoteTarget


class _Scan(NamedTuple):
    records: Indices  # ascending, so that a plan does not depend on how a subset was named
    positions: Array
    digests: dict[str, str]  # of both


class Striped(Course):
    def __init__(self, batches: Clustered, origin: RemoteTarget | EmbeddedTarget) -> None:
        self._batches = batches
        self._origin = origin
        self._scan: _Scan | None = None
        self._kept: dict[object, Kept] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": {}}

    def release(self) -> None:
        """Let go of the stripe."""
        self._kept = {}

    def schedule(self, setup: Setup) -> BatchSampler:
        scan, batches = self._scanned(setup), self._batches
        plan = plan_rank(
            scan.positions, *setup.ranks, batches.count, batches.method, batches.axis, setup.seed
        )
        plan = dataclasses.replace(plan, order=scan.records[plan.order])
        stand_in = int((plan.order if len(plan.order) else scan.records)[0])
        shuffle_seed = setup.seed if setup.resolved("shuffle") else None
        return ClusteredSampler(plan, setup.opened.length, stand_in, shuffle_seed)

    def order(self, setup: Setup) -> dict[str, Any]:
        return {
            "batches": dataclasses.asdict(self._batches),
            "world_size": setup.ranks.world_size,
            "shuffle": bool(setup.resolved("shuffle")),
            **self._scanned(setup).digests,
        }

    def feed(self, setup: Setup, schedule: BatchSampler, fetcher: Fetcher) -> BatchSource:
        assert isinstance(schedule, ClusteredSampler)
        options, kept = setup.options, self._kept_for(setup, schedule)
        target = device.open_device(options.device, options.output) if options.device else None
        inner: BatchSource
        if options.resident:
            inner = _Resident(setup, kept, schedule, fetcher, target)
        elif target:
            settle = functools.partial(_pinnable, target)
            host = Stripe(kept, schedule, fetcher, options.prefetch, movable, settle)
            inner = device.DeviceFeed(host, target, setup.opened, options.layout, setup.meter)
        else:
            inner = Stripe(kept, schedule, fetcher, options.prefetch)
        return _Ranged(inner, schedule) if options.wants_range else inner

    def _kept_for(self, setup: Setup, schedule: ClusteredSampler) -> Kept:
        key = (os.getpid(), setup.ranks, setup.seed)
        if key not in self._kept:
            varying = setup.opened.draws  # which a stripe that is made once would freeze
            if varying and setup.options.resident:
                raise UsageError(
                    "resident=True makes each batch once, but a random transform or Python may "
                    "give other values in each epoch. Leave out resident, or do that work in "
                    "the trainer"
                )
            self._kept = {key: Kept(not varying and _fits_the_host(setup, len(schedule.order)))}
        return self._kept[key]

    def _scanned(self, setup: Setup) -> _Scan:
        self._scan = self._scan or self._read_scan(setup)
        return self._scan

    def _read_scan(self, setup: Setup) -> _Scan:
        options, opened, name = setup.options, setup.opened, self._origin.name
        if opened.collated:
            raise UsageError("batches= needs a batch's rows apart, so leave out collate_fn")
        if mix := opened.defaults.get("mix"):
            raise UsageError(f'batches= serves each record once, so use mix="concat", not "{mix}"')
        records = np.sort(np.asarray(subset(options.records, opened.length), np.int64))
        member = Member(
            workers=options.workers, pixel_cache=options.pixel_cache, memory=options.memory
        )
        recipe = Recipe(fields=(self._batches.by,), transforms=())
        with contextlib.closing(self._origin.connect(recipe, member, options.timeout)) as servers:
            bare = servers.open()
            if bare.fingerprint != opened.fingerprint:
                raise DataChangedError(
                    f"{name} has changed since this loader opened it. Make a new Loader"
                )
            positions = read_positions(servers, name, records)
        # A fingerprint only samples a large file, but one moved position changes the plans.
        content = positions.astype(positions.dtype.newbyteorder("<")).tobytes()
        digests = {
            "records": checkpoint.digest(records),
            "positions": hashlib.sha256(content).hexdigest()[:16],
        }
        return _Scan(records, positions, digests)


def _fits_the_host(setup: Setup, rows: int) -> bool:
    """A daemon counts only its own memory, and a stripe that came as a frame is not in that."""
    row_bytes = sum(
        math.prod(field.shape) * np.dtype(field.dtype).itemsize
        for field in setup.opened.schema
        if field.kind == "array" and field.shape is not None
    )
    size = rows * max(row_bytes, setup.opened.record_bytes) * local_size(setup.ranks.world_size)
    return size <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _pinnable(target: device.Device, block: HostBatch) -> HostBatch:
    """A block that is in no slot moves to pinned memory once, and is not staged batch by batch."""
    if block.slot:
        return block
    moving = {name: np.asarray(x) for name, x in block.columns.items() if movable(x)}
    moved, memory = pinned_copies(target, moving)
    return block._replace(columns={**block.columns, **moved}, slot=(0, memory))


class _Resident:
    """Brings the whole stripe in at the first batch. From then on a batch costs nothing."""

    def __init__(
        self,
        setup: Setup,
        kept: Kept,
        schedule: ClusteredSampler,
        fetcher: Fetcher,
        target: device.Device | None,
    ) -> None:
        self._setup = setup
        self._kept = kept
        self._schedule = schedule
        self._target = target
        once = copy.copy(schedule)
        once.last_epoch = 0
        self._host = Stripe(kept, once, fetcher, setup.options.prefetch, lambda column: True)

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        kept = self._kept
        if kept.resident is None:
            kept.resident = self._load(cancelled)
        return kept.resident[self._schedule.rows(state)], self._schedule.after(state)

    def _load(self, cancelled: Cancel) -> dict[range, HostBatch]:
        setup, kept, length = self._setup, self._kept, len(self._schedule.order)
        if self._target:
            home = DeviceHome(self._target, length, setup.opened, setup.meter)
            with contextlib.closing(home):
                resident = move_in(self._batches(cancelled), home)
        else:
            if self._host.block(cancelled):  # it is one array a field already
                return dict(self._batches(cancelled))
            resident = move_in(self._batches(cancelled), HostHome(length))
        kept.block = None
        self._host.close()  # which gives the daemon its memory back
        return resident

    def _batches(self, cancelled: Cancel) -> Iterator[tuple[range, HostBatch]]:
        for offset in range(len(self._schedule.ranges)):
            state = SamplerState(0, offset)
            yield self._schedule.rows(state), self._host.take(state, cancelled)[0]

    def close(self) -> None:
        self._host.close()


class _Ranged:
    """Adds the field "range"."""

    def __init__(self, inner: BatchSource, schedule: ClusteredSampler) -> None:
        self._inner = inner
        self._schedule = schedule

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        batch, after = self._inner.take(state, cancelled)
        columns: dict[str, Any] = {**batch.columns, "range": self._schedule.rows(state)}
        return batch._replace(columns=columns), after

    def close(self) -> None:
        self._inner.close()
