"""The thread that reads one database, and the input memory that it reads into."""

import bisect
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dataserver.engine.loop import Loop
from dataserver.engine.memory import Budget, SharedBuffer
from dataserver.sources.base import Source
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DataChangedError, DataServerError, ReadError

log = logging.getLogger("dataserver")

_MERGED_BYTES = 32 << 20  # more would keep the first of the reads waiting too long
# Quicker reads come from memory. Merging them would only make all batches move in lockstep.
_SLOW_READ_S = 0.002
_RETRY_PAUSES_S = (0.1, 0.5, 2.0)
ALIGNMENT = 64


@dataclass(eq=False, slots=True)
class ReadRequest:
    entries: Indices
    starts: Indices | None  # in the input memory; None to announce the entries, not read them
    size: int
    on_done: Callable[["ReadRequest"], None]  # called on the loop
    verify: bool = False  # in place of announcing them, see that they are unchanged
    busy_s: float = 0.0
    error: DataServerError | None = None


class Reader:
    """Methods are for the loop's thread."""

    def __init__(self, source: Source, loop: Loop, budget: Budget) -> None:
        self.source = source
        self.bytes_read = 0
        self.threads = 0
        self._loop = loop
        self._budget = budget
        self.memory = SharedBuffer(budget, "input", budget.input_size(), sparse=True)
        self._extents: list[tuple[int, int]] = []
        self._requests: queue.SimpleQueue[tuple[ReadRequest, Bytes] | None] = queue.SimpleQueue()
        self._unanswered = 0
        self._answered_at = 0.0
        self._needed = 0  # by a large read, for which the others make way

    @property
    def idle(self) -> bool:
        return not self._extents and not self._unanswered

    def silent_s(self) -> float:
        """How long the storage has kept a read waiting."""
        return time.monotonic() - self._answered_at if self._unanswered else 0.0

    def reserve(self, size: int) -> int | None:
        """The lowest free place, which is likeliest to be in the CPU's cache; None if full."""
        size += ALIGNMENT - size % ALIGNMENT
        if self.idle:
            needed, self._needed = max(size, self._needed), 0
            if needed > self.memory.size:
                larger = SharedBuffer(self._budget, "input", 2 * needed, sparse=True)
                self.memory.release()
                self.memory = larger
        elif self._needed:
            return None
        start = 0
        for taken, taken_until in self._extents:
            if taken - start >= size:
                break
            start = taken_until
        if start + size > self.memory.size:
            self._needed = size if 2 * size > self.memory.size else 0
            return None
        bisect.insort(self._extents, (start, start + size))
        self.memory.charge(max(start + size - self.memory.charged, 0))
        return start

    def free(self, start: int) -> None:
        del self._extents[bisect.bisect_left(self._extents, (start, 0))]

    def submit(self, request: ReadRequest) -> None:
        while self.threads < self.source.readers:
            self.threads += 1
            threading.Thread(target=self._serve, name="dataserver-reader", daemon=True).start()
        if not self._unanswered:
            self._answered_at = time.monotonic()
        self._unanswered += 1
        self._requests.put((request, self.memory.content))

    def close(self) -> None:
        self._requests.put(None)
        self.memory.release()

    def _answer(self, requests: list[ReadRequest]) -> None:
        self._unanswered -= len(requests)
        self._answered_at = time.monotonic()
        for request in requests:
            self.bytes_read += request.size
            request.on_done(request)

    def _serve(self) -> None:
        slow = True
        while (first := self._requests.get()) is not None:
            requests, into, size = [first[0]], first[1], first[0].size
            # Several threads are there to have many reads under way, so each takes only one.
            merging = slow and self.threads == 1
            while merging and size < _MERGED_BYTES and not self._requests.empty():
                following = self._requests.get()
                assert following is not None  # a reader is closed only when it is idle
                requests.append(following[0])
                size += following[0].size
            self._handle(requests, into)
            if busy_s := requests[-1].busy_s:
                slow = busy_s > _SLOW_READ_S
            self._loop.post(functools.partial(self._answer, requests))
            del first, requests, into
        self._requests.put(None)  # for the other threads

    def _handle(self, requests: list[ReadRequest], into: Bytes) -> None:
        began = time.perf_counter()
        reads = [request for request in requests if request.starts is not None]
        if len(reads) < 2 or not self._read_together(reads, into):
            self._read_patiently(reads, into)
        for request in requests:
            if request.starts is None:
                self._look_at(request)
        busy_s = time.perf_counter() - began
        weights = [request.size + 1 for request in reads]
        for request, weight in zip(reads, weights, strict=True):
            request.busy_s = busy_s * weight / sum(weights)

    def _read_together(self, reads: list[ReadRequest], into: Bytes) -> bool:
        """One call, which the source puts into disk order. If it fails, each is read alone."""
        entries = np.concatenate([request.entries for request in reads])
        starts = np.concatenate([r.starts for r in reads if r.starts is not None])
        try:
            self.source.read(entries, into, starts)
        except Exception:
            return False
        return True

    def _read_patiently(self, reads: list[ReadRequest], into: Bytes) -> None:
        """All that fail share each pause, so a broken disk is reported after seconds."""
        for pause_s in (*_RETRY_PAUSES_S, None):
            reads = [request for request in reads if not self._try(request, into)]
            if not reads or pause_s is None:
                return
            log.warning("reading %s failed; trying again", self.source.path)
            time.sleep(pause_s)

    def _try(self, request: ReadRequest, into: Bytes) -> bool:
        """False if it is worth trying again."""
        assert request.starts is not None
        request.error = None
        try:
            self.source.read(request.entries, into, request.starts)
        except DataServerError as error:
            request.error = type(error)(*error.args)  # without the frames, which hold `into`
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
            log.debug("%s did not answer a hint; a read will tell", self.source.path, exc_info=True)
