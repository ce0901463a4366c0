"""The trainer's view of a dataset: an iterable of batches."""

import dataclasses
import functools
import hashlib
import logging
import math
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from dataserver_client import checkpoint, probes
from dataserver_client.buckets import Buckets
from dataserver_client.clustered import Clustered
from dataserver_client.common.checks import check_int
from dataserver_client.common.schema import Color
from dataserver_client.connection.server_pool import ServerPool
from dataserver_client.epochs import EpochProgress, EpochTracker
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.launchers import find_launch
from dataserver_client.options import Options, split_settings
from dataserver_client.output import BatchBuilder
from dataserver_client.prefetch.chain import Stage, build_chain
from dataserver_client.prefetch.error_policy import LEAVE_IT_OUT, ErrorPolicy, OnError
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch
from dataserver_client.prefetch.joined import JoinedSampler, SplitStage, steps_to_join
from dataserver_client.prefetch.prefetcher import DEFAULT_DEPTH, BatchSource, DefaultDepth
from dataserver_client.prefetch.preload import HostShardMemory, PreloadedShard, ShardContents
from dataserver_client.protocol.messages import Join, Measure, Member, Opened, Recipe
from dataserver_client.protocol.serialization import pack
from dataserver_client.ranks import (
    Ranks,
    find_ranks,
    group_in_launch,
    job_name,
    local_size,
    program_name,
)
from dataserver_client.sampling.base import BatchSampler, EpochEnded, RequestSampler, SamplerState
from dataserver_client.sampling.buckets import BucketSampler, fill_buckets
from dataserver_client.sampling.clustered import ClusteredSampler
from dataserver_client.sampling.factory import Shuffle, choose_order, source_samplers, subset
from dataserver_client.sampling.interleaved import InterleavedSampler
from dataserver_client.sampling.sharded import Last, ShardedBatchSampler
from dataserver_client.sampling.work_queue import QueueClient, QueueSampler
from dataserver_client.spec import DatasetSpec
from dataserver_client.stats import LoaderSetup, Meter
from dataserver_client.targets import find_target
from dataserver_client.usercode.from_torchvision import image_routes, routes
from dataserver_client.usercode.slow_routes import about_dataset, about_steps, announce

if TYPE_CHECKING:
    from dataserver_client.planning import Plan

log = logging.getLogger("dataserver")

_EpochOrder: TypeAlias = ShardedBatchSampler | ClusteredSampler | BucketSampler

_LOADERS: "weakref.WeakSet[Loader]" = weakref.WeakSet()


def _after_fork() -> None:
    for loader in _LOADERS:
        loader._lock = threading.RLock()  # a thread that held it is not there to release it
        loader._chain = None


os.register_at_fork(after_in_child=_after_fork)


@dataclasses.dataclass
class _LoaderConnection:
    """All that a loader holds of the outside world. It can be dropped and made again any time."""

    process: int
    ranks: Ranks
    seed: int
    servers: ServerPool
    chain: BatchSource | None = None

    def close(self) -> None:
        if self.chain is not None and self.process == os.getpid():
            self.chain.close()
        self.servers.close()


class Loader:
    """Iterates over batches that a daemon makes. docs/loader.md describes every argument.

    A batch is a named tuple. It stays valid and writable for as long as any view of it is held.
    The same data, arguments and seed give the same bytes, whatever else changes or crashes.
    """

    batch_sampler = None  # Lightning reads this of any evaluation loader that has a `sampler`

    # A pickled loader begins without the following. The first two are kept with the ranks and the
    # seed that they were made for.
    _sampler: tuple[object, _EpochOrder] | None = None
    _shard: tuple[object, ShardContents] | None = None
    _connection: _LoaderConnection | None = None
    _chain: BatchSource | None = None  # the connection's, while that is known to be up to date
    _builder: BatchBuilder | None = None
    _finalizer: "weakref.finalize[[], Loader] | None" = None

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        server: str | Sequence[str] | None = None,
        batches: Clustered | Buckets | None = None,
        resident: bool = False,
        shuffle: Shuffle | None = None,
        seed: int | None = None,
        records: Any = None,
        transforms: Any = None,
        fields: Sequence[str] | None = None,
        ragged: Literal["list", "pad"] | Sequence[str | int] | Mapping[Any, str] | None = None,
        pad_value: Any = None,
        color: Color | None = None,
        layout: Literal["NCHW", "NHWC"] = "NCHW",
        rank: int | None = None,
        world_size: int | None = None,
        last: Last | None = None,
        queue: str | None = None,
        prefetch: int = DEFAULT_DEPTH,
        device: Any = None,
        decode: Literal["cpu", "gpu", "auto"] = "cpu",
        decode_memory: int | str | None = None,
        output: Literal["numpy", "cupy", "torch", "jax"] | None = None,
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
        self._target = find_target(data, server, split_settings(settings), self._options.transforms)
        given = data.python if isinstance(data, DatasetSpec) else data
        self._slow = about_dataset(given) + about_steps(
            image_routes(self._options.transforms or ())
        )
        self._id = os.urandom(8).hex()
        self._seed = self._options.seed or 0
        self._epochs = EpochTracker()
        self._meter = Meter()
        self._policy = ErrorPolicy(self._target.name, on_error, self._options.max_bad_records)
        self._opened: Opened | None = None
        self._marks_padding = "padding" in (self._options.fields or ())  # or the dataset has one
        self._fixed_ranks: Ranks | None = None
        self._scan: probes.Scan | None = None
        self._queue_daemon = ""  # the daemon whose queue this loader has joined
        self._closed = False
        self._register()

    def __iter__(self) -> Iterator[Any]:
        return _LoaderIterator(self)

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._batch_sampler().steps(SamplerState(0))

    @property
    def plan(self) -> "Plan | None":
        """With clustered `batches`, this rank's records and their ranges."""
        sampler = self._batch_sampler() if self._options.clustered else None
        return sampler.plan if isinstance(sampler, ClusteredSampler) else None

    @property
    def batch_size(self) -> int:
        if plan := self.plan:
            return len(plan.ranges[0])
        sampler = self._batch_sampler() if self._options.buckets else None
        if isinstance(sampler, BucketSampler):
            return self._options.batch_size or sampler.batch_size
        return self._resolved("batch_size")  # type: ignore[no-any-return]

    @property
    def sampler(self) -> "_EpochSetter":
        """For trainers that announce an epoch through `loader.sampler.set_epoch`."""
        return _EpochSetter(self)

    @property
    def constants(self) -> Mapping[str, Any]:
        """The dataset's arrays that belong to no one record."""
        return self._describe().constants

    @property
    def classes(self) -> list[str] | None:
        """The names of the labels 0, 1 and so on, or None if the dataset does not tell them."""
        return list(self._describe().classes) or None

    @property
    def num_records(self) -> int:
        """How many records all ranks read between them: the dataset's, or those in `records`."""
        return len(subset(self._options.records, self._describe().length))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. Naming that of a state just loaded keeps its position."""
        self._epochs.set_epoch(check_int("epoch", epoch, 0, 1 << 31))

    def state_dict(self) -> dict[str, Any]:
        """The position that the trainer has reached, as small plain JSON data."""
        opened = self._describe()
        position = self._epochs.position(self._batch_sampler())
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
            checkpoint.verify(saved, self._target.name, self._describe().fingerprint, self._order())
        except BaseException:
            self._seed = before
            raise
        self._epochs.load(state)
        self._chain = None

    def stats(self) -> dict[str, Any]:
        """Each stage's rate and load, the trainer's wait, the bottleneck and the bad records."""
        steps = routes(self._options.transforms or ())
        setup = LoaderSetup(
            is_remote=self._options.server is not None,
            has_python_dataset=bool(self._opened and not self._opened.schema),
            has_python_steps=any(x._runs_python for x in self._options.transforms or ()),
            has_images=not self._opened or any(x.kind == "image" for x in self._opened.schema),
            plans_batches=self._options.batches is not None,
        )
        return {**self._meter.report(setup), **self._policy.report(), "transforms": steps}

    def close(self) -> None:
        """Let go of the daemon. Batches that are still held stay valid."""
        self._closed = True
        self._meter.pause()
        self._disconnect()
        self._shard = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        local = ("_connection", "_finalizer", "_lock", "_sampler", "_chain", "_builder", "_shard")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        self._lock = threading.RLock()
        _LOADERS.add(self)

    def _ranks(self) -> Ranks:
        """They are looked up until the first pass, so a loader may be made before the job is."""
        options = self._options
        sharding = self._opened.defaults.get("sharding") if self._opened else None
        if sharding == "never" or (sharding == "if asked" and not options.world_size):
            return Ranks(0, 1)
        return self._fixed_ranks or find_ranks(options.rank, options.world_size)

    def _describe(self) -> Opened:
        if self._opened is None:
            with self._lock:
                self._connect()
        assert self._opened is not None
        return self._options.as_delivered(self._opened, self._marks_padding)

    def _resolved(self, name: str) -> Any:
        return self._options.resolved(name, self._describe())

    def _batch_sampler(self) -> _EpochOrder:
        if self._opened is None:
            self._describe()
        key = (ranks, seed) = self._ranks(), self._seed
        if self._sampler is None or self._sampler[0] != key:
            self._sampler = key, self._new_sampler(ranks, seed)
        return self._sampler[1]

    def _new_sampler(self, ranks: Ranks, seed: int) -> _EpochOrder:
        options, opened, shuffle = self._options, self._describe(), self._resolved("shuffle")
        if buckets := options.buckets:
            records, sizes, _ = self._read_scan(buckets)
            filled = fill_buckets(buckets, sizes, options.batch_size, records)
            drop = options.last == "drop"
            return BucketSampler(filled, records, *ranks, seed if shuffle else None, drop)
        if batches := options.clustered:
            from dataserver_client.planning import plan_rank

            records, positions, _ = self._read_scan(batches)
            plan = plan_rank(positions, *ranks, batches.count, batches.method, batches.axis, seed)
            return ClusteredSampler(plan, records, opened.length, seed if shuffle else None)
        chosen = subset(self._options.records, opened.length)
        order, chosen = choose_order(opened, chosen, shuffle, seed)
        batch_size, last = self._resolved("batch_size"), self._resolved("last")
        return ShardedBatchSampler(order, chosen, batch_size, *ranks, last)

    def _read_scan(self, batches: Clustered | Buckets) -> probes.Scan:
        if self._scan is not None:
            return self._scan
        options, opened = self._options, self._describe()
        if opened.collated:
            raise UsageError("batches= needs a batch's rows apart, so leave out collate_fn")
        if mix := opened.defaults.get("mix"):
            raise UsageError(f'batches= serves each record once, so use mix="concat", not "{mix}"')
        records = np.sort(np.asarray(subset(options.records, opened.length), np.int64))
        member = Member(
            workers=options.workers, pixel_cache=options.pixel_cache, memory=options.memory
        )
        if isinstance(batches.by, np.ndarray):
            self._scan = probes.given_sizes(batches.by, opened.length, records)
            return self._scan
        if isinstance(batches, Clustered):
            read, recipe = probes.read_scan, Recipe((batches.by,), ())
        else:
            measure = Measure(batches._measures, batches.by)
            read, recipe = probes.read_sizes, Recipe(None, (), measure=measure)
        servers = self._target.connect(recipe, member, options.timeout)
        self._scan = read(servers, self._target.name, opened.fingerprint, records)
        return self._scan

    def _order(self) -> dict[str, Any]:
        """What, besides the data and the seed, decides which record stands at a position."""
        opened, shuffle = self._describe(), self._resolved("shuffle")
        if buckets := self._options.buckets:
            return {
                **buckets._settings(),
                "batch_size": self._options.batch_size,
                "last": self._options.last or "even",
                "shuffle": bool(shuffle),
                **self._read_scan(buckets).digests,
            }
        if batches := self._options.clustered:
            return {
                "batches": dataclasses.asdict(batches),
                "world_size": self._ranks().world_size,
                "shuffle": bool(shuffle),
                **self._read_scan(batches).digests,
            }
        records = checkpoint.digest(subset(self._options.records, opened.length))
        order = {"shuffle": shuffle, "records": records}
        weights = opened.defaults.get("weights")
        return order | {"weights": list(weights)} if weights else order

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
        sizes = repr(options.clustered or options.batch_size)
        group = pack(
            (self._target.name, sizes, options.shuffle, world_size, group_in_launch(world_size))
        )
        member = Member(
            rank,
            world_size,
            local_size(world_size),
            hashlib.sha256(group).hexdigest()[:16],
            options.workers,
            options.pixel_cache,
            options.memory,
            job=job_name(),
            process=os.getpid(),
            loader=self._id,
        )
        servers = self._target.connect(recipe, member, options.timeout)
        self._connection = connection = _LoaderConnection(*wanted, servers)
        self._finalizer = weakref.finalize(self, connection.close)
        try:
            opened = servers.open(self._opened)
            self._meter.decode.cpu_reason = options.cpu_reason(opened)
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
        alone = dataclasses.replace(member, rank=0, world_size=1, local_size=1)
        recipe = dataclasses.replace(recipe, fields=("padding",), decode="cpu")
        servers = self._target.connect(recipe, alone, options.timeout)
        if probes.has_field(servers, self._target.name, records):
            return True
        options.check_padding(opened)
        return False

    def _disconnect(self) -> None:
        with self._lock:
            self._connection = self._chain = None
            if self._finalizer:
                self._finalizer()

    def _begin(self) -> EpochProgress:
        self._describe()
        self._fixed_ranks, self._chain = self._ranks(), None
        self._warn_if_ranks_changed(self._fixed_ranks)
        slow, self._slow = self._slow, []
        announce([] if self._fixed_ranks.rank else slow)
        return self._epochs.begin(self._batch_sampler(), self._fixed_ranks.world_size)

    def _warn_if_ranks_changed(self, fixed: Ranks) -> None:
        """Lightning's users often test on one device with the loader that they validated with."""
        if self._options.world_size or self._options.rank is not None:
            return
        now = find_ranks(None, None)
        if fixed.world_size > now.world_size:
            warnings.warn(
                f"this Loader began as rank {fixed.rank} of {fixed.world_size} and still reads "
                f"only that part, though the job now has {now.world_size}. Make a new Loader",
                stacklevel=4,
            )

    def _open_chain(self) -> BatchSource:
        connection = self._connect()
        connection.chain = self._chain = connection.chain or self._new_chain(connection.servers)
        return connection.chain

    def _new_chain(self, servers: ServerPool) -> BatchSource:
        """Choose the sampler and the stages that the arguments ask for."""
        options, opened, order = self._options, self._describe(), self._batch_sampler()
        trusted, clustered = options.server is None, options.clustered is not None
        self._builder = BatchBuilder(opened, options.output, trusted, clustered, options.ragged)
        adds_record = any(field.name == "record" for field in opened.schema)
        fetcher = Fetcher(
            servers,
            self._meter,
            self._policy,
            self._seed,
            self._marks_padding,
            adds_record,
            options.ragged,
        )
        contents = self._shard_contents(len(order.candidates())) if clustered else None
        memory = HostShardMemory(len(order.candidates()))
        stages: list[Stage] = []
        if options.device:
            from dataserver_client import device
            from dataserver_client.device.decode_work import DecodeWork
            from dataserver_client.device.resident import DeviceShardMemory
            from dataserver_client.device.stage import BackgroundStage, UploadWork

            gpu = device.open_device(options.device, options.output)
            memory = DeviceShardMemory(len(order.candidates()), gpu, opened, self._meter)
            if not options.resident:
                common = (gpu, opened, options.layout, self._meter)
                work = UploadWork(*common)
                if opened.packets:
                    work = DecodeWork(*common, fetcher, options.decode_memory, options.ragged)
                stages.append(functools.partial(BackgroundStage, work=work))
        if isinstance(order, BucketSampler):
            return build_chain(fetcher, order, options.prefetch, stages)
        if isinstance(order, ShardedBatchSampler):
            # A queue's loader keeps few claims, because others must redo them if it is slow.
            depth = int(options.prefetch) if options.queue else options.prefetch
            requests = self._request_order(order, servers)
            is_plain = not (options.transforms or options.ragged or options.device)
            count = steps_to_join(opened, order.batch_size)
            if requests is order and is_plain and count > 1 and isinstance(depth, DefaultDepth):
                requests = JoinedSampler(order, count)
                stages.append(functools.partial(SplitStage, sampler=order))
            return build_chain(fetcher, requests, depth, stages)
        assert contents is not None
        plan = order.first_epoch() if options.resident else order
        shard = (fetcher, plan, contents, memory, options.resident, options.wants_range)
        stages.insert(0, lambda source: PreloadedShard(source, *shard))
        return build_chain(fetcher, plan, options.prefetch, stages)

    def _request_order(
        self, order: ShardedBatchSampler, servers: ServerPool
    ) -> BatchSampler | RequestSampler:
        """`order` itself, unless a queue or mix="ready" makes the batches first-come."""
        opened, name = self._describe(), self._options.queue
        queue = self._join_queue(name, servers.endpoints[0]) if name else None
        if opened.defaults.get("mix") == "ready":
            sources = source_samplers(opened, order, self._resolved("shuffle"), self._seed)
            return InterleavedSampler(order, sources, queue)
        return QueueSampler(order, queue) if queue else order

    def _join_queue(self, name: str, endpoint: str) -> QueueClient:
        sizes = [self._resolved("batch_size"), self._resolved("last")]
        terms = pack([self._describe().fingerprint, self._order(), self._seed, sizes])
        if self._options.server is None and find_launch():
            # A launcher's tasks share a daemon, but they may be separate programs.
            name += f" of {program_name()}"
        join = Join(name, hashlib.sha256(terms).hexdigest()[:16], self._queue_daemon)
        queue = QueueClient(endpoint, join, self._options.timeout)
        self._queue_daemon = queue.daemon
        return queue

    def _shard_contents(self, rows: int) -> ShardContents:
        opened, key = self._describe(), (os.getpid(), self._ranks(), self._seed)
        if self._shard is None or self._shard[0] != key:
            if opened.draws and self._options.resident:
                raise UsageError(
                    "resident=True makes each batch once, but a random transform or Python may "
                    "give other values in each epoch. Leave out resident, or do that work in "
                    "the trainer"
                )
            host_rows = rows * local_size(self._ranks().world_size)
            is_one_block = not opened.draws and not self._options.row_padding
            self._shard = key, ShardContents(is_one_block and _fits_the_host(opened, host_rows))
        return self._shard[1]

    def _count_bad(self, batch: HostBatch) -> None:
        for record, bad in batch.bad:
            if self._options.clustered:
                raise self._policy.error(record, bad, LEAVE_IT_OUT)
            assert self._opened is not None
            self._policy.charge(record, bad, self._opened.length)


def _fits_the_host(opened: Opened, rows: int) -> bool:
    """A daemon counts only its own memory, and a shard that came as a frame is not in that."""
    row_bytes = sum(
        math.prod(field.shape) * np.dtype(field.dtype).itemsize
        for field in opened.schema
        if field.kind == "array" and field.shape is not None
    )
    size = rows * max(row_bytes, opened.record_bytes)
    return size <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class _LoaderIterator(Iterator[Any]):
    """One pass. It begins at its first `next`, and may go on after an error."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._progress: EpochProgress | None = None
        self._met_bad_record = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        with loader._lock:  # threads that share this pass must not take the same step
            current = self._progress = self._progress or loader._begin()
            if self._met_bad_record:  # asking for that batch again would only raise again
                self._met_bad_record = False
                loader._epochs.advance(current, loader._batch_sampler().step(current.state)[1])
            if not current.finished:
                try:
                    return self._take(current)
                except BadRecordError:
                    self._met_bad_record = True
                    raise
                except EpochEnded:
                    loader._epochs.advance(current, SamplerState(current.state.epoch + 1))
            loader._epochs.exhaust(current)
        raise StopIteration

    def _take(self, current: EpochProgress) -> Any:
        loader, began = self._loader, time.perf_counter()
        try:
            batch, after = (loader._chain or loader._open_chain()).take(current.state)
        except EpochEnded:
            raise
        except BaseException:  # the next call then starts clean from the position reached
            loader._disconnect()
            raise
        if batch.bad:
            loader._count_bad(batch)
        assert loader._builder is not None
        output = loader._builder(batch.columns)
        loader._epochs.advance(current, after)
        loader._meter.delivered(batch.rows, time.perf_counter() - began)
        return output


class _EpochSetter:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
