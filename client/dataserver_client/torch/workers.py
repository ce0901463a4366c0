"""Runs a dataset in torch's own worker processes, and replaces them when one dies.

torch has no public way to see its workers or to survive the death of one, so this file uses private
attributes of its iterator.
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import pickle
import reprlib
import select
import signal
import threading
import time
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing import queues
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data._utils import signal_handling

import torch
from dataserver_client.common.hashing import key_of
from dataserver_client.errors import BadRecordError, DatasetError
from dataserver_client.torch import transfer
from dataserver_client.torch.batch_buffers import BufferReceiver, BufferSender
from dataserver_client.torch.fetcher import (
    BatchFetcher,
    FetchFailure,
    FetchRequest,
    FetchResult,
    raised,
    request_for,
)
from dataserver_client.torch.generators import GLOBAL, get_states
from dataserver_client.torch.heap import WarmHeap
from dataserver_client.torch.sampler_pass import SamplerPass
from dataserver_client.torch.seeds import seed_globals

log = logging.getLogger("dataserver")

_IDLE = -1
# A batch is bad once this many workers have died on it. SIGKILL and SIGTERM count half.
_CRASHES = 3
_MAX_FAILED_STARTS = 8
_POLL_S = 0.25
_FIXED_SEED = (
    "worker_init_fn gives a global generator the same seed in every pass, but this loader seeds "
    "each batch anew, so its passes will differ. To repeat a pass, give the loader a `generator` "
    "and seed that before each pass"
)
_OTHER_THREAD = (
    "this loader has num_workers=0 and runs in a background thread. It borrows the global random "
    "generators for each batch, so neither its draws nor the trainer's will repeat exactly. Set "
    "num_workers to at least 1"
)

# For each loader, this maps the checksum of a generator's state to the worker seed behind it.
_seeds_given: "weakref.WeakKeyDictionary[Any, dict[int, int]]" = weakref.WeakKeyDictionary()
PASSED_ON = (
    *("num_workers", "prefetch_factor", "persistent_workers"),
    *("in_order", "timeout", "pin_memory_device"),
)


class _Initialize(NamedTuple):
    """Each worker's first request. Its seed is not known yet when the worker is forked."""

    seed: int


class _Initialized(NamedTuple):
    seed: int
    checksums: list[int]  # of the global generators, as a worker_init_fn left them


class _WorkerDied(Exception):
    pass


class _WorkerDataset:
    """The dataset that torch's workers get. Its keys are requests, and its items are results."""

    def __init__(self, loader: Any, current: Any, receiver: str) -> None:
        self._fetcher = BatchFetcher(loader)
        self._init_fn = loader.worker_init_fn
        self._current = current  # the number of each worker's batch, in shared memory
        self._id = 0
        self._failure: FetchFailure | None = None
        self._sending = receiver, loader.prefetch_factor
        self._reuse: tuple[WarmHeap, BufferSender] | None = None

    def __getitem__(
        self, request: FetchRequest | FetchResult | _Initialize
    ) -> FetchResult | _Initialized:
        if isinstance(request, _Initialize):
            self._initialize(request.seed)
            states = get_states(GLOBAL) if self._init_fn else {}
            return _Initialized(
                request.seed, [zlib.crc32(repr(x).encode()) for x in states.values()]
            )
        if isinstance(request, FetchResult):  # a failure that only has to arrive in its turn
            return request
        if self._failure:
            return FetchResult(request.number, None, self._failure)
        self._current[self._id] = request.number
        result = self._fetch(request)
        self._current[self._id] = _IDLE
        return result

    def _fetch(self, request: FetchRequest) -> FetchResult:
        """Fetch a batch. A worker starts to reuse its memory once it has loaded images."""
        if self._reuse is None:
            result = self._fetcher.fetch(request, in_trainer=False)
            if result.seen:
                sender = BufferSender(*self._sending)
                if self._fetcher.collate is data.default_collate:
                    self._fetcher.collate = sender.collate
                    self._fetcher.acceleration.switch().accelerator.allocate = sender.allocate
                self._reuse = WarmHeap(), sender
            return result
        heap, sender = self._reuse
        heap.begin_batch()
        result = self._fetcher.fetch(request, in_trainer=False)
        result = result._replace(batch=sender.send(result.batch))
        heap.end_batch()
        return result

    def _initialize(self, seed: int) -> None:
        info = data.get_worker_info()
        self._id, seed = info.id, key_of(seed, info.id) >> 1
        object.__setattr__(info, "dataset", self._fetcher.dataset)
        object.__setattr__(info, "seed", seed)
        _report_unpicklable_batches()
        seed_globals(seed)
        try:
            if self._init_fn is not None:
                self._init_fn(info.id)
        except Exception as error:
            self._failure = raised("worker_init_fn", error)


def _report_unpicklable_batches() -> None:
    """By default the queue prints the error and drops the batch, and the trainer waits for ever."""
    default = queues.Queue._on_queue_feeder_error  # type: ignore[attr-defined]

    def report(queue: Any, error: Exception, item: Any) -> None:
        match item:
            case (turn, FetchResult(number=number, failure=None)):
                failure = raised("sending a batch to the trainer", error)
                queue.put((turn, FetchResult(number, None, failure)))
            case (turn, FetchResult(failure=FetchFailure(cause=type()) as failure)):
                failure.cause = None
                queue.put(item)
            case _:
                default(error, item)

    queues.Queue._on_queue_feeder_error = report  # type: ignore[attr-defined]


class _Requests:
    """The sampler of torch's loader. It is empty until a pass begins."""

    source: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.source


class QuietLoader(data.DataLoader[Any]):  # type: ignore[misc]
    def check_worker_number_rationality(self) -> None:
        """The user's loader has warned already."""


def unchanged(result: Any) -> Any:
    return result


def start_workers(loader: Any, start: Callable[[Any], Any]) -> Any:
    """Call `start` with the multiprocessing context that this loader's workers should have.

    They are forked unless the script has asked for spawn. Python 3.14's default, forkserver, would
    break scripts that have lambdas or no `__main__` guard.
    """
    if loader.multiprocessing_context is not None:
        return start(loader.multiprocessing_context)
    default = multiprocessing.get_all_start_methods()[0]
    if multiprocessing.get_start_method(allow_none=True) == "spawn" != default:
        unpicklable = contextlib.suppress(AttributeError, TypeError, pickle.PicklingError)
        with unpicklable, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Got pickle error")
            return start(multiprocessing.get_context("spawn"))
    return start(multiprocessing.get_context("fork"))


def in_trainer(loader: Any, sampler: SamplerPass) -> Iterator[FetchResult]:
    """A pass for num_workers=0, which loads each batch when it is asked for."""
    fetcher = BatchFetcher(loader)
    if threading.current_thread() is not threading.main_thread():
        warnings.warn(_OTHER_THREAD, stacklevel=4)
    pins = transfer.pins(loader)

    def load() -> FetchResult | None:
        if (batch := sampler.first_untaken()) is None:
            return None
        result = fetcher.fetch(request_for(sampler, batch))
        return result._replace(batch=transfer.pinned(result.batch)) if pins else result

    return iter(load, None)


class WorkerSet:
    """torch's workers for one loader. They see the dataset as it is when they are started."""

    def __init__(self, loader: Any) -> None:
        self.owner: object = None  # the pass that is using them
        self.process_id = os.getpid()
        self._seeds = _seeds_given.setdefault(loader, {})
        self.start(loader)

    def start(self, loader: Any) -> None:
        self.closed = False
        self._current = multiprocessing.RawArray("q", [_IDLE] * loader.num_workers)
        self._requests, self._receiver = _Requests(), BufferReceiver()
        self._started = False
        settings = {name: getattr(loader, name) for name in PASSED_ON if hasattr(loader, name)}

        def start(context: Any) -> Any:
            self._loader = QuietLoader(
                _WorkerDataset(loader, self._current, self._receiver.name),
                batch_size=None,
                sampler=self._requests,
                collate_fn=unchanged,
                multiprocessing_context=context,
                generator=torch.Generator(),  # torch draws a seed that we replace
                pin_memory=transfer.wants_pinning(loader),
                **settings,
            )
            return self._loader._get_iterator()

        with loader._on_its_gpu():
            self._iterator = start_workers(loader, start)
        self._processes = list(self._iterator._workers)
        # torch's SIGCHLD handler would raise in the middle of the trainer's step.
        signal_handling._remove_worker_pids(id(self._iterator))
        self._iterator._worker_pids_set = False
        _fail_on_death(self._iterator._worker_result_queue._reader, self._processes)

    def begin(self, requests: Iterator[Any], seed: int) -> None:
        first, self._started = not self._started, True
        # torch hands its first requests to the workers in turn, so each gets one of these.
        initializers = [_Initialize(seed)] * len(self._processes) if first else []
        self._requests.source = itertools.chain(initializers, requests)
        self._iterator._reset(self._loader, first_iter=first)

    def next(self) -> FetchResult | None:
        """The next result, or None at the end of the pass."""
        while isinstance(result := next(self._iterator, None), _Initialized):
            for checksum in result.checksums:
                if self._seeds.setdefault(checksum, result.seed) != result.seed:
                    warnings.warn(_FIXED_SEED, stacklevel=4)
        if result is None:
            self._receiver.release_pages()
        return result

    def deaths(self, wait_s: float) -> list[tuple[int, int]]:
        """For each dead worker, its exit code and the number of the batch that it was loading."""
        deadline = time.monotonic() + wait_s
        while all(each.is_alive() for each in self._processes) and time.monotonic() < deadline:
            time.sleep(0.01)
        pairs = zip(self._processes, self._current, strict=True)
        return [(each.exitcode, number) for each, number in pairs if not each.is_alive()]

    def kill(self) -> None:
        self.closed = True
        if self.process_id == os.getpid():
            for process in self._processes:
                process.kill()
            # A worker may have died holding the lock of the event that shutting down sets.
            self._iterator._workers_done_event = threading.Event()
            self._iterator._shutdown_workers()


def _fail_on_death(reader: Any, processes: list[Any]) -> None:
    """Make every wait for a result end when a worker dies.

    torch would notice only after five seconds, and never if the worker had sent half a batch.
    """
    descriptor, poller = reader.fileno(), select.poll()
    for watched in (descriptor, *(process.sentinel for process in processes)):
        poller.register(watched, select.POLLIN)

    def poll(timeout_s: float) -> bool:
        ready = [watched for watched, _ in poller.poll(max(timeout_s, 0) * 1000)]
        if ready and descriptor not in ready:
            raise _WorkerDied
        return bool(ready)

    def read(handle: int, size: int) -> bytes:
        while not poll(_POLL_S):
            if not all(process.is_alive() for process in processes):  # its child holds the sentinel
                raise _WorkerDied
        return os.read(handle, size)

    receive = type(reader)._recv
    proxy = weakref.proxy(reader)
    reader._poll, reader._recv = poll, lambda size: receive(proxy, size, read)


class WorkerPass(Iterator[FetchResult]):
    """One pass through torch's workers. It goes on from its position after any worker's death."""

    def __init__(self, loader: Any, workers: WorkerSet, sampler: SamplerPass) -> None:
        self._loader, self._workers, self._sampler = loader, workers, sampler
        workers.owner = sampler
        self._running = False
        self._crashes: Counter[int] = Counter()  # in halves of a crash, by batch
        self._failed: dict[int, FetchFailure] = {}
        self._starts = self._failed_starts = 0

    def __next__(self) -> FetchResult:
        while True:
            self._start_if_needed()
            try:
                if not self._running:
                    self._begin()
                result = self._workers.next()
            except Exception as error:
                if "timed out after" in str(error) and not self._workers.deaths(0):
                    raise  # as with torch, the trainer may go on waiting
                deaths = self._workers.deaths(wait_s=1.0)
                self._workers.kill()
                if not deaths:
                    raise
            except BaseException:  # an interrupt may have cut a message in two
                self._workers.kill()
                raise
            else:
                self._failed_starts = 0
                if result is None:
                    raise StopIteration
                return result
            self._count_deaths(deaths)

    def _start_if_needed(self) -> None:
        if self._workers.owner is not self._sampler:  # a later pass took the persistent workers
            self._workers, self._running = WorkerSet(self._loader), False
            self._workers.owner = self._sampler
        elif self._workers.closed:
            self._workers.start(self._loader)
            self._running = False

    def _begin(self) -> None:
        self._running = True
        self._starts += 1
        seed = key_of(self._sampler.worker_seed, self._starts)
        self._workers.begin(_requests(self._sampler, self._failed), seed)

    def _count_deaths(self, deaths: list[tuple[int, int]]) -> None:
        self._failed_starts += 1
        for status, number in deaths:
            cause = _cause(status)
            log.warning("dataserver: a worker %s; starting the workers again", cause)
            self._crashes[number] += 1 if -status in (signal.SIGKILL, signal.SIGTERM) else 2
            batch = self._sampler.batch(number)
            if batch and self._crashes[number] >= 2 * _CRASHES:
                what = f"the batch of the records {reprlib.repr(batch.index)}"
                message = f"{what}: each worker that was given it {cause}"
                self._failed[number], self._failed_starts = FetchFailure(BadRecordError, message), 0
        if self._failed_starts >= _MAX_FAILED_STARTS:
            self._failed_starts = 0
            raise DatasetError(
                f"the workers were started {_MAX_FAILED_STARTS} times, and each time a worker "
                f"{cause} before a batch arrived. Check worker_init_fn and the memory limits, "
                "including that of /dev/shm, or try num_workers=0"
            )


def _requests(
    sampler: SamplerPass, failed: dict[int, FetchFailure]
) -> Iterator[FetchRequest | FetchResult]:
    for batch in sampler.untaken():
        failure = failed.get(batch.number)
        yield FetchResult(batch.number, None, failure) if failure else request_for(sampler, batch)


def _cause(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"
