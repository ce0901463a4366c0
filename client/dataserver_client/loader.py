"""The trainer's view of a dataset: an iterable of batches."""

import hashlib
import logging
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from dataserver_client import checkpoint
from dataserver_client.clustered import Clustered
from dataserver_client.common.checks import check_int
from dataserver_client.common.schema import Color
from dataserver_client.connection.server_pool import ServerPool
from dataserver_client.courses.base import Course, Setup
from dataserver_client.courses.queueing import Queued
from dataserver_client.courses.ready import Ready
from dataserver_client.epochs import EpochProgress, EpochTracker
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.job_name import job_name
from dataserver_client.options import Options, split_settings
from dataserver_client.output import BatchBuilder
from dataserver_client.padding import check_padding, dataset_has_padding
from dataserver_client.prefetch.error_policy import ErrorPolicy, OnError
from dataserver_client.prefetch.fetcher import Fetcher
from dataserver_client.prefetch.positions import LEAVE_IT_OUT
from dataserver_client.prefetch.prefetcher import BatchSource
from dataserver_client.protocol.messages import Member, Opened, Recipe
from dataserver_client.protocol.serialization import pack
from dataserver_client.ranks import Ranks, find_ranks, group_in_launch, local_size
from dataserver_client.sampling.base import BatchSampler, SamplerState
from dataserver_client.sampling.clustered import ClusteredSampler
from dataserver_client.sampling.factory import Shuffle, subset
from dataserver_client.sampling.sharded import Last
from dataserver_client.stats import Meter
from dataserver_client.targets import find_target
from dataserver_client.usercode.from_torchvision import routes

if TYPE_CHECKING:
    from dataserver_client.planning import Plan

log = logging.getLogger("dataserver")

_LOADERS: "weakref.WeakSet[Loader]" = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held one at a fork is not there to release it."""
    for loader in _LOADERS:
        loader._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


@dataclass
class _LoaderConnection:
    """All that a loader holds of the outside world. It can be dropped and made again any time."""

    process: int
    ranks: Ranks
    seed: int
    servers: ServerPool
    feed: BatchSource | None = None

    def close(self) -> None:
        if self.feed is not None and self.process == os.getpid():
            self.feed.close()
        self.servers.close()


class Loader:
    """Iterates over batches that a daemon makes. docs/loader.md describes every argument.

    A batch is a named tuple. It stays valid and writable for as long as any view of it is held.
    The same data, arguments and seed give the same bytes, whatever else changes or crashes.
    """

    batch_sampler = None  # Lightning reads this of any evaluation loader that has a `sampler`

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        server: str | Sequence[str] | None = None,
        batches: Clustered | None = None,
        resident: bool = False,
        shuffle: Shuffle | None = None,
        seed: int | None = None,
        records: Any = None,
        transforms: Any = None,
        fields: Sequence[str] | None = None,
        color: Color | None = None,
        layout: Literal["NCHW", "NHWC"] = "NCHW",
        rank: int | None = None,
        world_size: int | None = None,
        last: Last | None = None,
        queue: str | None = None,
        prefetch: int = 4,
        device: Any = None,
        output: Literal["numpy", "cupy", "torch"] | None = None,
        on_error: OnError = "raise",
        max_bad_records: int | None = None,
        workers: int | None = None,
        memory: int | str | None = None,
        pixel_cache: int | str | None = None,
        timeout: float | None = None,
        **settings: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name in Options.names()}
        self._options = Options(**arguments)
        self._origin = find_target(data, server, split_settings(settings), self._options.transforms)
        self._id = os.urandom(8).hex()
        self._seed = self._options.seed or 0
        self._epochs = EpochTracker()
        self._meter = Meter()
        self._tolerance = ErrorPolicy(self._origin.name, on_error, self._options.max_bad_records)
        self._opened: Opened | None = None
        self._marks_padding = "padding" in (self._options.fields or ())  # or the dataset has one
        self._settled: Ranks | None = None
        self._chosen: Course | None = None
        self._closed = False
        self._forget_process()

    def __iter__(self) -> Iterator[Any]:
        return _LoaderIterator(self)

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._schedule().steps(SamplerState(0))

    @property
    def plan(self) -> "Plan | None":
        """With `batches`, this rank's records and their ranges."""
        schedule = self._schedule() if self._options.batches else None
        return schedule.plan if isinstance(schedule, ClusteredSampler) else None

    @property
    def batch_size(self) -> int:
        if plan := self.plan:
            return len(plan.ranges[0])
        return self._options.resolved("batch_size", self._describe())  # type: ignore[no-any-return]

    @property
    def sampler(self) -> "_EpochSetter":
        """For trainers that announce an epoch through `loader.sampler.set_epoch`."""
        return _EpochSetter(self)

    @property
    def constants(self) -> Mapping[str, Any]:
        """The dataset's arrays that belong to no one record."""
        return self._describe().constants

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. Naming that of a state just loaded keeps its position."""
        self._epochs.set_epoch(check_int("epoch", epoch, 0, 1 << 31))

    def state_dict(self) -> dict[str, Any]:
        """The position that the trainer has reached, as small plain JSON data."""
        opened = self._describe()
        position = self._epochs.position(self._schedule())
        return checkpoint.save(position, self._seed, opened.fingerprint, self._order())

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from a saved position, on any number of ranks and with any batch size."""
        state, seed = checkpoint.read(saved)
        if self._options.seed not in (None, seed):
            raise UsageError(
                f"the state was saved with seed={seed}, but this loader has {self._options.seed}. "
                "Use the same seed, or leave the argument out to take the state's"
            )
        before, self._seed = self._seed, seed
        try:
            checkpoint.verify(saved, self._origin.name, self._describe().fingerprint, self._order())
        except BaseException:
            self._seed = before
            raise
        self._epochs.load(state)

    def stats(self) -> dict[str, Any]:
        """Each stage's rate and load, the trainer's wait, the bottleneck and the bad records."""
        steps = routes(self._options.transforms or ())
        return {**self._meter.report(), **self._tolerance.report(), "transforms": steps}

    def close(self) -> None:
        """Let go of the daemon. Batches that are still held stay valid."""
        self._closed = True
        self._meter.pause()
        self._disconnect()
        if self._chosen:
            self._chosen.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        local = ("_connection", "_finalizer", "_lock", "_scheduled", "_shaper")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_process()

    def _forget_process(self) -> None:
        self._connection: _LoaderConnection | None = None
        self._finalizer: weakref.finalize[[], Loader] | None = None
        self._lock = threading.RLock()
        _LOADERS.add(self)
        self._scheduled: tuple[tuple[Ranks, int], BatchSampler] | None = None
        self._shaper: BatchBuilder | None = None

    def _ranks(self) -> Ranks:
        """Looked up afresh until the first pass begins, so a loader may be made before the job."""
        options = self._options
        sharding = self._opened.defaults.get("sharding") if self._opened else None
        if sharding == "never" or (sharding == "if asked" and not options.world_size):
            return Ranks(0, 1)
        return self._settled or find_ranks(options.rank, options.world_size)

    def _describe(self) -> Opened:
        if self._opened is None:
            with self._lock:
                self._connect()
        assert self._opened is not None
        return self._options.as_delivered(self._opened, self._marks_padding)

    def _schedule(self) -> BatchSampler:
        setup = self._setup()
        key = (setup.ranks, setup.seed)
        if self._scheduled is None or self._scheduled[0] != key:
            self._scheduled = (key, self._course().schedule(setup))
        return self._scheduled[1]

    def _setup(self) -> Setup:
        return Setup(self._options, self._describe(), self._ranks(), self._seed, self._meter)

    def _course(self) -> Course:
        if self._chosen is None:
            if self._options.batches:
                from dataserver_client.courses.clustered import Striped

                self._chosen = Striped(self._options.batches, self._origin)
            elif self._options.queue:
                self._chosen = Queued(self._options.queue)
            elif self._describe().defaults.get("mix") == "ready":
                self._chosen = Ready()
            else:
                self._chosen = Course()
        return self._chosen

    def _order(self) -> dict[str, Any]:
        return self._course().order(self._setup())

    def _new_shaper(self) -> BatchBuilder:
        options = self._options
        trusted, planned = options.server is None, options.batches is not None
        return BatchBuilder(self._describe(), options.output, trusted, keeps_form=planned)

    def _connect(self) -> _LoaderConnection:
        if self._closed:
            raise UsageError("this Loader is closed. Make a new one")
        wanted = (os.getpid(), self._ranks(), self._seed)
        held = self._connection
        if held and (held.process, held.ranks, held.seed) == wanted:
            return held
        self._disconnect()
        options, (rank, world_size) = self._options, wanted[1]
        recipe = options.recipe(self._seed, self._marks_padding)
        sizes = repr(options.batches or options.batch_size)
        kin = pack(
            (self._origin.name, sizes, options.shuffle, world_size, group_in_launch(world_size))
        )
        member = Member(
            rank,
            world_size,
            local_size(world_size),
            hashlib.sha256(kin).hexdigest()[:16],
            options.workers,
            options.pixel_cache,
            options.memory,
            job=job_name(),
            process=os.getpid(),
            loader=self._id,
        )
        servers = self._origin.connect(recipe, member, options.timeout)
        self._connection = connection = _LoaderConnection(*wanted, servers)
        self._finalizer = weakref.finalize(self, connection.close)
        try:
            opened = servers.open(self._opened)
            undecided = self._marks_padding and self._opened is None
            has_own = undecided and self._has_own_padding(opened, recipe, member)
        except BaseException:
            self._disconnect()
            raise
        if has_own:
            self._marks_padding = False
            self._disconnect()
            return self._connect()
        if self._opened is None:
            self._opened = opened
            for note in opened.notes:
                log.warning("dataserver: %s", note)
        return connection

    def _has_own_padding(self, opened: Opened, recipe: Recipe, member: Member) -> bool:
        """Whether the dataset has a field "padding". If not, the client must be able to make it."""
        options = self._options
        records = subset(options.records, opened.length)
        alone = replace(member, rank=0, world_size=1, local_size=1)  # no other rank has to ask
        servers = self._origin.connect(replace(recipe, fields=("padding",)), alone, options.timeout)
        if dataset_has_padding(servers, self._origin.name, records):
            return True
        check_padding(options, opened)
        return False

    def _disconnect(self) -> None:
        with self._lock:
            self._connection = None
            if self._finalizer:
                self._finalizer()

    def _begin(self) -> EpochProgress:
        self._describe()
        self._settled = self._ranks()
        self._warn_if_ranks_changed(self._settled)
        return self._epochs.begin(self._schedule(), self._settled.world_size)

    def _warn_if_ranks_changed(self, settled: Ranks) -> None:
        """Lightning's users often test on one device with the loader that they validated with."""
        if self._options.world_size or self._options.rank is not None:
            return
        now = find_ranks(None, None)
        if settled.world_size > now.world_size:
            warnings.warn(
                f"this Loader began as rank {settled.rank} of {settled.world_size} and still reads "
                f"only that part, though the job now has {now.world_size}. Make a new Loader",
                stacklevel=4,
            )

    def _feed(self) -> BatchSource:
        connection = self._connect()
        if connection.feed is None:
            self._shaper = self._new_shaper()
            fetcher = Fetcher(
                connection.servers,
                self._meter,
                self._tolerance,
                self._seed,
                self._marks_padding,
                adds_record=any(field.name == "record" for field in self._describe().schema),
            )
            connection.feed = self._course().feed(self._setup(), self._schedule(), fetcher)
        return connection.feed

    def _take(self, current: EpochProgress) -> tuple[Any] | None:
        began = time.perf_counter()
        try:
            batch, after = self._feed().take(current.state)
        except BaseException:  # so the next call starts clean from the position reached
            self._disconnect()
            raise
        assert self._shaper is not None and self._opened is not None
        if not batch.exists:
            self._epochs.advance(current, after)
            return None
        for record, bad in batch.bad:
            if self._options.batches:
                raise self._tolerance.error(record, bad, LEAVE_IT_OUT)
            self._tolerance.charge(record, bad, self._opened.length)
        shaped = self._shaper(batch.columns)
        self._epochs.advance(current, after)
        self._meter.delivered(batch.rows, time.perf_counter() - began)
        return (shaped,)


class _LoaderIterator(Iterator[Any]):
    """One pass. It begins at its first `next`, and may go on after an error."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._pass: EpochProgress | None = None
        self._refused = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        with loader._lock:  # threads that share this pass must not take the same step
            if self._pass is None:
                self._pass = loader._begin()
            current = self._pass
            if self._refused:
                # Asking again for a batch with a bad record would only raise again.
                self._refused = False
                loader._epochs.advance(current, loader._schedule().step(current.state)[1])
            while not current.finished:
                try:
                    taken = loader._take(current)
                except BadRecordError:
                    self._refused = True
                    raise
                if taken:
                    return taken[0]
            loader._epochs.exhaust(current)
        raise StopIteration


class _EpochSetter:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
