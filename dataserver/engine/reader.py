"""The threads that read each database, and the shared memory that they read into."""

import bisect
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dataserver.engine.loop import Loop
from dataserver.engine.memory import Budget, SharedBuffer
from dataserver.engine.settings import Settings
from dataserver.sources.base import Source
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DataChangedError, DataServerError, LimitError, ReadError

log = logging.getLogger("dataserver")

ALIGNMENT = 64
_TASKS_PER_WORKER = 4  # One runs, one waits at the worker, and two are read or being read.
_RUN_BYTES = 2 << 20  # Requests that come together are read in one call, up to this size.
_MERGED_BYTES = 32 << 20  # More would keep the first of the reads waiting too long.
# Quicker reads come from memory. Merging them would only make all batches move in lockstep.
_SLOW_READ_S = 0.002
_RETRY_PAUSES_S = (0.1, 0.5, 2.0)
_LOAD_INTERVAL_S = 0.25
_SATURATED, _UNDERUSED = 0.75, 0.5  # These are a thread's CPU time over the time that passed.
_MOST_THREADS = 16


@dataclass(eq=False, slots=True)
class ReadRequest:
    entries: Indices
    on_done: Callable[["ReadRequest"], None]  # It is called on the event loop.
    into: Bytes | None = None  # Without it, the entries are only announced or verified.
    starts: Indices | None = None
    size: int = 0
    verify: bool = False
    busy_s: float = 0.0
    error: DataServerError | None = None


class ReadBuffer(SharedBuffer):
    """Memory for reads. It hands out the lowest free place, which is likeliest to be cached."""

    def __init__(self, budget: Budget, size: int) -> None:
        super().__init__(budget, "input", size, sparse=True)
        self._holes = [(0, self.size)]

    def reserve(self, size: int) -> int | None:
        for number, (start, stop) in enumerate(self._holes):
            if stop - start >= size:
                self._holes[number : number + 1] = [(start + size, stop)] * (start + size < stop)
                if start + size > self.charged:
                    self.charge(start + size - self.charged)
                self.hold()
                return start
        return None

    def free(self, start: int, size: int) -> None:
        holes, stop = self._holes, start + size
        first = last = bisect.bisect_left(holes, (start, 0))
        if last < len(holes) and holes[last][0] == stop:
            stop, last = holes[last][1], last + 1
        if first and holes[first - 1][1] == start:
            start, first = holes[first - 1][0], first - 1
        holes[first:last] = [(start, stop)]
        self.release()


Extent: TypeAlias = tuple[ReadBuffer, int, int]  # The buffer, a start and a size.


class Reader:
    """Reads one source. Its public methods run on the event loop.

    It has one thread, or as many as the source's `readers`. It adds threads while copying from
    the page cache keeps them all busy, and removes them again when they wait for the disk.
    """

    def __init__(self, source: Source, loop: Loop, budget: Budget, settings: Settings) -> None:
        self.source = source
        self.bytes_read = 0
        self.threads = 0
        self._loop = loop
        self._budget = budget
        self._settings = settings
        self._buffer = ReadBuffer(budget, budget.read_buffer_size())
        self._large_read = 0  # Smaller reads wait until a read of this size has room.
        self._unanswered = 0
        self._answered_at = 0.0
        self._cpu_s, self._measured_at = 0.0, time.monotonic()
        # The reading threads share the rest.
        self._runs: deque[list[ReadRequest]] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._wanted_threads = source.readers
        self._slow = True
        with self._changed:
            self._start_threads()
        if not self.threads:
            self.close()
            raise LimitError(
                f"the daemon cannot start a thread to read {source.path}. Raise its `ulimit -u`, "
                "its `ulimit -v` or its container's limit on processes"
            )

    @property
    def idle(self) -> bool:
        return self._buffer.holders == 1 and not self._unanswered

    def silent_s(self) -> float:
        """Return how long the storage has kept a read waiting."""
        return time.monotonic() - self._answered_at if self._unanswered else 0.0

    def reserve(self, size: int) -> Extent | None:
        """Return room for one task's reads, or None if the task has to wait."""
        size += ALIGNMENT - size % ALIGNMENT
        if self._large_read and self._buffer.holders > 1:
            return None
        largest, self._large_read = max(size, self._large_read), 0
        if largest > self._buffer.size and self._buffer.holders == 1:
            self._replace_buffer(2 * largest)
        start = self._buffer.reserve(size)
        if start is None:
            wanted = _TASKS_PER_WORKER * self._settings.workers * size
            allowed = self._budget.read_buffer_size(wanted, self._buffer.size)
            if allowed < max(1.5 * self._buffer.size, size):
                self._large_read = size if 2 * size > self._buffer.size else 0
                return None
            self._replace_buffer(allowed)
            start = self._buffer.reserve(size)
        assert start is not None
        return self._buffer, start, size

    def submit(self, requests: Sequence[ReadRequest]) -> None:
        if not self._unanswered:
            self._answered_at = time.monotonic()
        self._unanswered += len(requests)
        runs, size = [[requests[0]]], requests[0].size
        for request in requests[1:]:
            size += request.size
            if size > _RUN_BYTES:
                runs.append([])
                size = request.size
            runs[-1].append(request)
        with self._changed:
            if self.threads < self._wanted_threads:
                self._start_threads()
            self._runs += runs
            self._changed.notify(len(runs))

    def adjust_threads(self) -> None:
        elapsed_s = time.monotonic() - self._measured_at
        if elapsed_s < _LOAD_INTERVAL_S:
            return
        load, wanted = self._cpu_s / elapsed_s, self._wanted_threads
        self._cpu_s, self._measured_at = 0.0, self._measured_at + elapsed_s
        if load > _SATURATED * wanted and wanted < min(self._settings.workers // 2, _MOST_THREADS):
            self._set_threads(wanted + 1)
        elif load < _UNDERUSED * (wanted - 1) and wanted > self.source.readers:
            self._set_threads(wanted - 1)

    def close(self) -> None:
        self._set_threads(0)
        self._buffer.release()

    def _replace_buffer(self, size: int) -> None:
        """The old buffer lives on until the last task that has a part of it is finished."""
        larger = ReadBuffer(self._budget, size)
        self._buffer.release()
        self._buffer = larger

    def _start_threads(self) -> None:
        try:
            while self.threads < self._wanted_threads:
                threading.Thread(target=self._serve, name="dataserver-reader", daemon=True).start()
                self.threads += 1
        except RuntimeError:  # The system allows no more, so the present threads must suffice.
            self._wanted_threads = self.threads

    def _set_threads(self, count: int) -> None:
        with self._changed:
            self._wanted_threads = count
            self._changed.notify_all()

    def _answer(self, requests: list[ReadRequest], cpu_s: float) -> None:
        self._unanswered -= len(requests)
        self._answered_at = time.monotonic()
        self._cpu_s += cpu_s
        for request in requests:
            self.bytes_read += request.size
            request.into = None
            request.on_done(request)

    # The methods below run on the reading threads.

    def _serve(self) -> None:
        cpu_s = time.thread_time()
        while requests := self._take():
            self._handle(requests)
            before_s, cpu_s = cpu_s, time.thread_time()
            self._loop.post(functools.partial(self._answer, requests, cpu_s - before_s))

    def _take(self) -> list[ReadRequest]:
        """Wait for requests. An empty list tells the thread to end."""
        with self._changed:
            while not self._runs and self.threads <= self._wanted_threads:
                self._changed.wait()
            if self.threads > self._wanted_threads:
                self.threads -= 1
                return []
            # Each thread merges only its share, so that the others have reads under way too.
            share = len(self._runs) // self.threads if self._slow else 1
            requests = self._runs.popleft()
            for _ in range(share - 1):
                if sum(request.size for request in requests) >= _MERGED_BYTES:
                    break
                requests += self._runs.popleft()
            return requests

    def _handle(self, requests: list[ReadRequest]) -> None:
        began = time.perf_counter()
        reads = [request for request in requests if request.into is not None]
        if len(reads) < 2 or not self._read_together(reads):
            self._read_with_retries(reads)
        for request in requests:
            if request.into is None:
                self._look_at(request)
        if reads:
            busy_s = time.perf_counter() - began
            self._slow = busy_s > _SLOW_READ_S
            total = sum([request.size + 1 for request in reads])
            for request in reads:
                request.busy_s = busy_s * (request.size + 1) / total

    def _read_together(self, reads: list[ReadRequest]) -> bool:
        """Read in one call, which the source puts into disk order. Return False if that fails."""
        into = reads[0].into
        if into is None or any(request.into is not into for request in reads):
            return False
        entries = np.concatenate([request.entries for request in reads])
        starts = np.concatenate([x.starts for x in reads if x.starts is not None])
        try:
            self.source.read(entries, into, starts)
        except Exception:
            return False
        return True

    def _read_with_retries(self, reads: list[ReadRequest]) -> None:
        """All reads that fail share each pause, so a broken disk is reported within seconds."""
        for pause_s in (*_RETRY_PAUSES_S, None):
            reads = [request for request in reads if not self._try(request)]
            if not reads or pause_s is None:
                return
            log.warning("reading %s failed; trying again", self.source.path)
            time.sleep(pause_s)

    def _try(self, request: ReadRequest) -> bool:
        """Try a read once. Return False if it failed and another attempt may succeed."""
        assert request.into is not None and request.starts is not None
        request.error = None
        try:
            self.source.read(request.entries, request.into, request.starts)
        except DataServerError as error:
            request.error = type(error)(*error.args)  # The traceback would keep the buffer mapped.
        except Exception as error:
            request.error = ReadError(
                f"reading {self.source.path} keeps failing: {error}. Check the disk or the mount"
            )
            return not isinstance(error, OSError)
        return True

    def _look_at(self, request: ReadRequest) -> None:
        try:
            (self.source.verify if request.verify else self.source.advise)(request.entries)
        except DataChangedError as error:
            request.error = DataChangedError(*error.args)
        except Exception:
            log.debug(
                "reading ahead in %s failed; a later read will report it",
                self.source.path,
                exc_info=True,
            )


class Readers(dict[Source, Reader]):
    """Makes each source's reader when it is first looked up."""

    def __init__(self, loop: Loop, budget: Budget, settings: Settings) -> None:
        self._loop = loop
        self._budget = budget
        self._settings = settings

    def __missing__(self, source: Source) -> Reader:
        return self.setdefault(source, Reader(source, self._loop, self._budget, self._settings))

    def tick(self, open_sources: Container[Source]) -> None:
        for source, reader in list(self.items()):
            if reader.idle and (source not in open_sources or self._budget.descriptors < 8):
                self.pop(source).close()
            else:
                reader.adjust_threads()
