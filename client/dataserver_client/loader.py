"""The trainer's view of a dataset: an iterable of batches."""

import dataclasses
import hashlib
import logging
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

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
from dataserver_client.prefetch.error_policy import LEAVE_IT_OUT, ErrorPolicy, OnError
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch
from dataserver_client.prefetch.prefetcher import DEFAULT_DEPTH, BatchSource
from dataserver_client.prefetch.preload import ShardContents
from dataserver_client.protocol.messages import Join, Member, Opened, Recipe
from dataserver_client.protocol.serialization import pack
from dataserver_client.ranks import (
    Ranks,
    find_ranks,
    group_in_launch,
    job_name,
    local_size,
    program_name,
)
from dataserver_client.record_order import EpochOrder, describe_order, new_sampler, read_scan
from dataserver_client.sampling.base import BatchSampler, EpochEnded, RequestSampler, SamplerState
from dataserver_client.sampling.buckets import BucketSampler
from dataserver_client.sampling.clustered import ClusteredSampler
from dataserver_client.sampling.factory import Shuffle, source_samplers, subset
from dataserver_client.sampling.interleaved import InterleavedSampler
from dataserver_client.sampling.sharded import Last, ShardedBatchSampler
from dataserver_client.sampling.work_queue import QueueClient, QueueSampler
from dataserver_client.spec import DatasetSpec
from dataserver_client.stages import new_shard, preloaded_chain, streaming_chain
from dataserver_client.stats import LoaderSetup, Meter
from dataserver_client.targets import find_target
from dataserver_client.usercode.from_torchvision import image_routes, routes
from dataserver_client.usercode.slow_routes import about_dataset, about_steps, announce

if TYPE_CHECKING:
    from dataserver_client.planning import Plan

log = logging.getLogger("dataserver")

_LOADERS: "weakref.WeakSet[Loader]" = weakref.WeakSet()


def _after_fork() -> None:
    for loader in _LOADERS:
        loader._lock = threading.RLock()  # The thread that held it does not exist in the child.
        loader._chain = None


os.register_at_fork(after_in_child=_after_fork)


@dataclasses.dataclass
class _LoaderConnection:
    """A loader's sockets and threads. They can be closed and made again at any time."""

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
    """Iterates over the batches that a daemon makes from a dataset.

    A batch is a named tuple of fields, such as `(image, label)`. It stays valid and writable for as
    long as any view of it is held. The same data, arguments and seed give the same bytes, whatever
    the number of workers and whatever crashes on the way.

    Args:
        data: A path or URL, a `DatasetSpec`, a dict of arrays or a map-style Python dataset. With
            `server`, it is the name of one of that daemon's datasets.
        batch_size: The number of records for each rank and step. The default is 1.
        server: A standalone daemon's endpoint, a list of them, or `"local"`. Without it, the loader
            starts an embedded daemon.
        batches: `AspectBuckets`, `LengthBuckets` or `Clustered`, which choose the records that
            share a batch.
        resident: Whether clustered batches are made once and then kept in memory or on the device.
        shuffle: `True` for a full shuffle, or `"blocks"` for one that suits slow storage.
        seed: Decides the order and every random draw. Give all ranks the same. The default is 0, or
            the seed of a loaded state.
        records: The records to use, as a slice, indices or a boolean mask.
        transforms: A list of transforms, or a torchvision `Compose`.
        fields: The names of the fields to deliver, in order. `"record"` and `"key"` can always be
            asked for.
        ragged: What becomes of rows of unequal size: `"list"`, `"pad"`, the names of the fields to
            list, or a dict that gives each field one of the two.
        pad_value: The fill for padding: one number, one for each channel, or a dict by field.
        color: `"rgb"`, `"bgr"` or `"gray"`, to which images are converted.
        layout: Whether the channels come before or after the height and width.
        rank: This trainer's rank. The default comes from `torch.distributed` or torchrun.
        world_size: The number of ranks, found in the same way. With 1, this loader reads every
            record.
        last: How an epoch ends: `"even"` (the default), `"drop"`, `"pad"` or `"wrap"`.
        queue: A name. Loaders that share it take an epoch's batches in turn, whichever is free
            first.
        prefetch: How many batches are requested ahead. By default the daemon raises it as far as
            its workers need.
        device: `"cuda"` or `"cuda:N"`, onto which batches are copied ahead of need.
        decode: Where JPEGs are decoded and transformed. `"auto"` uses the GPU if it can.
        decode_memory: The most device memory for decoding there. The default is 2 GiB.
        output: The library whose arrays are delivered. The default is NumPy, or CuPy with `device`.
        on_error: What a bad record does: `"raise"`, `"skip"` or `"replace"`.
        max_bad_records: How many bad records may be skipped or replaced. The default is 5% of the
            dataset, and at least 1,000.
        workers: The most worker processes of the embedded daemon. The default is one for each core.
        memory: The embedded daemon's budget for batches and caches, such as `"8GB"`. The default is
            half of the available memory.
        pixel_cache: The bytes of decoded images that the embedded daemon keeps. By default it keeps
            a dataset only if all of it fits.
        timeout: The seconds to wait for a daemon that has gone away. The default is 120.
        **settings: Any setting of `DatasetSpec`, such as `root` or `split`.
    """

    batch_sampler = None  # Lightning reads this of any evaluation loader that has a `sampler`

    # A pickled loader begins without these attributes. The first two are stored with the ranks and
    # the seed that they were made for.
    _sampler: tuple[object, EpochOrder] | None = None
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
        self._options.warn_of_unused(stacklevel=2)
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
        # This becomes False if the dataset has a field "padding" of its own.
        self._marks_padding = "padding" in (self._options.fields or ())
        self._fixed_ranks: Ranks | None = None
        self._scan: probes.Scan | None = None
        self._queue_daemon = ""  # the daemon whose queue this loader has joined
        self._closed = False
        self._register()

    def __iter__(self) -> Iterator[Any]:
        return _LoaderIterator(self)

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch."""
        return self._batch_sampler().steps(SamplerState(0))

    @property
    def plan(self) -> "Plan | None":
        """This rank's records and the ranges of its batches, if `batches` is `Clustered`."""
        sampler = self._batch_sampler() if self._options.clustered else None
        return sampler.plan if isinstance(sampler, ClusteredSampler) else None

    @property
    def batch_size(self) -> int:
        """The number of records in a full batch."""
        if plan := self.plan:
            return len(plan.ranges[0])
        sampler = self._batch_sampler() if self._options.buckets else None
        if isinstance(sampler, BucketSampler):
            return self._options.batch_size or sampler.batch_size
        return self._resolved("batch_size")  # type: ignore[no-any-return]

    @property
    def sampler(self) -> "_EpochSetter":
        """An object whose `set_epoch` is this loader's, for code that calls it on the sampler."""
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
        """Make the next pass this epoch. A loaded state of the same epoch keeps its position."""
        self._epochs.set_epoch(check_int("epoch", epoch, 0, 1 << 31))

    def state_dict(self) -> dict[str, Any]:
        """Return the position that the trainer has reached, as small plain JSON data."""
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
        """Return each stage's rate and load, the trainer's wait, the bottleneck and bad records."""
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
        """Disconnect from the daemon. Batches that are still held stay valid."""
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
        """Ranks are looked up until the first pass, so a loader may precede the process group."""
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

    def _batch_sampler(self) -> EpochOrder:
        if self._opened is None:
            self._describe()
        key = (ranks, seed) = self._ranks(), self._seed
        if self._sampler is None or self._sampler[0] != key:
            opened, scan = self._describe(), self._read_scan()
            self._sampler = key, new_sampler(self._options, opened, scan, ranks, seed)
        return self._sampler[1]

    def _read_scan(self) -> probes.Scan | None:
        self._scan = self._scan or read_scan(self._options, self._describe(), self._target)
        return self._scan

    def _order(self) -> dict[str, Any]:
        return describe_order(self._options, self._describe(), self._read_scan(), self._ranks())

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
        name = self._target.full_name
        group = pack((name, sizes, options.shuffle, world_size, group_in_launch(world_size)))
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
        if (self._options.world_size or 0) > fixed.world_size:
            warnings.warn(
                "world_size has no effect on a net's TEST layer, which every rank reads whole, as "
                "in Caffe. To share it out, serve its database",
                stacklevel=4,
            )
        if self._options.world_size or self._options.rank is not None:
            return
        now = find_ranks(None, None)
        if fixed.world_size > now.world_size:
            warnings.warn(
                f"this Loader began as rank {fixed.rank} of {fixed.world_size} and still reads "
                f"only that rank's records, though the job's world size is now {now.world_size}. "
                "Make a new Loader",
                stacklevel=4,
            )

    def _open_chain(self) -> BatchSource:
        connection = self._connect()
        connection.chain = self._chain = connection.chain or self._new_chain(connection.servers)
        return connection.chain

    def _new_chain(self, servers: ServerPool) -> BatchSource:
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
        common = (options, opened, fetcher, self._meter)
        if isinstance(order, ClusteredSampler):
            return preloaded_chain(*common, order, self._shard_contents(len(order.candidates())))
        if isinstance(order, BucketSampler):
            return streaming_chain(*common, order)
        return streaming_chain(*common, self._request_order(order, servers))

    def _request_order(
        self, order: ShardedBatchSampler, servers: ServerPool
    ) -> BatchSampler | RequestSampler:
        """Return `order`, unless a queue or mix="ready" makes the batches first-come."""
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
            host_rows = rows * local_size(self._ranks().world_size)
            self._shard = key, new_shard(self._options, opened, host_rows)
        return self._shard[1]

    def _count_bad(self, batch: HostBatch) -> None:
        for record, bad in batch.bad:
            if self._options.clustered:
                raise self._policy.error(record, bad, LEAVE_IT_OUT)
            assert self._opened is not None
            self._policy.charge(record, bad, self._opened.length)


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
