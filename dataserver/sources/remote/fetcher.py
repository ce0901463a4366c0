"""Fetches ranges of remote objects: many at once, merged, and ahead of need.

A range that was announced becomes a span, which is fetched when no read waits for a thread and
the window has room. A read takes what it can from spans, and fetches the rest itself. A span stays
for a while after its use, and before it serves again the store is asked whether its object has
changed. All of a process's datasets share the threads and the window.
"""

import bisect
import threading
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dataserver.sources.remote.bucket import BucketClient, RemoteObject
from dataserver.sources.remote.disk_cache import PAGE, DiskCache
from dataserver_client.common.schema import Bytes
from dataserver_client.errors import DataServerError, LimitError, ReadError

_THREADS = 128
_THREADS_AHEAD = 24  # Reading ahead must leave threads and bandwidth to the reads that wait.
_IDLE_S = 10.0
_REQUEST_BYTES = 2 << 20
_WIDEST_GAP = 8 << 10  # Fetching this much costs less than another request.
_MOST_QUEUED = 100_000
_SPAN_BYTES = 2 << 10  # Python's objects take this much for each span.
_USED_UP_BYTES = 512 << 20
_USED_UP = 0.97  # How much of a span is wanted is an estimate.
MOST_WINDOW_BYTES = 2560 << 20  # Two windows of shuffle="blocks" fit in this.


class ObjectRanges(NamedTuple):
    target: RemoteObject
    cache: DiskCache | None
    rows: Sequence[tuple[int, int, int]]  # Each has an offset, a size and the place to read it to.


@dataclass(eq=False, slots=True)
class _Span:
    target: RemoteObject
    cache: DiskCache | None
    start: int
    stop: int
    wanted: float = 0  # Reads are expected to take this many more bytes from it.
    given: int = 0  # Reads have taken this many since the store last confirmed its version.
    listed: bool = False  # Reads can find it. Otherwise it belongs to one read.
    started: bool = False  # From then on it has room in the window, if it is listed.
    # The fetcher had served this many bytes when the span was last announced or read.
    seen: int = 0
    shared: bool = False  # It is or was listed, so several reads may wait for it.
    content: Bytes | None = None
    error: DataServerError | None = None
    done: threading.Event = field(default_factory=threading.Event)

    def __len__(self) -> int:
        return self.stop - self.start


_start_of = attrgetter("start")


class RangeFetcher:
    """It is thread-safe. `window` limits the bytes that it holds, beyond reads under way."""

    def __init__(self, window: int = 1 << 30) -> None:
        self.window = window
        self.held = 0
        self.fetched = 0  # These bytes came over the network.
        self._served = 0
        self._changed = threading.Condition(threading.Lock())
        self._spans: dict[str, list[_Span]] = {}  # By object, in order, and without overlap.
        self._urgent: deque[_Span] = deque()
        self._ahead: deque[_Span] = deque()
        # These are the started, listed spans, with the least recently used first.
        self._awaited: OrderedDict[_Span, None] = OrderedDict()
        self._used_up: OrderedDict[_Span, int] = OrderedDict()
        self._used_up_bytes = 0
        self._threads = self._idle = self._running_ahead = 0

    @property
    def ahead(self) -> int:
        """An estimate of the bytes that are held, and that no read has asked for yet."""
        with self._changed:
            return int(sum(span.wanted for span in self._awaited))

    def read(self, reads: Iterable[ObjectRanges], into: Bytes, keep: bool = False) -> None:
        """With `keep`, fetched bytes stay until the window needs the room."""
        copies: list[tuple[_Span, int, int, int]] = []
        with self._changed:
            for ranges in reads:
                self._plan(ranges, copies, keep)
            self._wake()
        view = into.data
        for span, low, high, place in copies:
            if span.content is None:
                span.done.wait()  # Each request has a deadline.
                if span.error:
                    self._abandon(copies)
                    raise type(span.error)(*span.error.args)
            assert span.content is not None
            view[place : place + high - low] = span.content.data[
                low - span.start : high - span.start
            ]

    def advise(self, hints: Iterable[ObjectRanges]) -> None:
        for target, cache, rows in hints:
            runs = _merged(rows)
            with self._changed:
                if len(self._ahead) > _MOST_QUEUED:
                    self._ahead = deque(x for x in self._ahead if x.listed and not x.started)
                    if len(self._ahead) > _MOST_QUEUED // 2:
                        return
                for start, stop, wanted in runs:
                    self._announce(target, cache, start, stop, _USED_UP * wanted / (stop - start))
                self._wake()

    def forget(self, buckets: Container[BucketClient]) -> None:
        """Drop the spans that came through these buckets."""
        with self._changed:
            for span in [x for own in self._spans.values() for x in own]:
                if span.target.bucket in buckets:
                    self._unlist(span)
            self._ahead = deque(x for x in self._ahead if x.listed and not x.started)
            self._wake()

    # The methods below run with the lock held.

    def _announce(
        self, target: RemoteObject, cache: DiskCache | None, start: int, stop: int, density: float
    ) -> None:
        for known, low, high in list(self._cover(target, start, stop)):
            if known is None:
                for first, last in _cut(low, high):
                    span = _Span(target, cache, first, last, (last - first) * density)
                    self._list(span)
                    self._ahead.append(span)
            elif known.started and known.listed:
                known.wanted = max(known.wanted, (high - low) * density)
                self._note_use(known)

    def _plan(
        self, ranges: ObjectRanges, copies: list[tuple[_Span, int, int, int]], keep: bool
    ) -> None:
        target, missing, reused = ranges.target, [], False
        for offset, size, place in ranges.rows:
            self._served += size
            for span, low, high in list(self._cover(target, offset, offset + size)):
                if span is None:
                    missing.append((low, high - low, place + low - offset))
                    continue
                if not span.started:
                    span = self._hurry(span, low, high)
                span.wanted -= high - low
                span.given += high - low
                if span.given > len(span):
                    reused = True
                    if span.wanted > 0:  # It was announced again, so one check counts as a fetch.
                        span.given = high - low
                self._note_use(span)
                copies.append((span, low, high, place + low - offset))
        # A parser often rereads bytes, and a disk cache should save requests, so neither is
        # checked.
        if reused and not (missing or keep or ranges.cache):
            self._urgent.append(_Span(target, None, 0, 1))
            copies.append((self._urgent[-1], 0, 0, 0))
        if not missing:
            return
        spans = [
            _Span(target, ranges.cache, first, last)
            for start, stop, _ in _merged(missing)
            for first, last in _cut(start, stop)
        ]
        for span in spans:
            alone = keep and all(
                x is None for x, _, _ in self._cover(target, span.start, span.stop)
            )
            if alone and self._make_room(len(span)):
                span.given = len(span)
                self._list(span)
            self._start(span)
        self._urgent += spans
        for offset, size, place in missing:
            for span, low, high in _covering(spans, offset, offset + size):
                assert span is not None
                copies.append((span, low, high, place + low - offset))

    def _hurry(self, span: _Span, low: int, high: int) -> _Span:
        """Take a range out of a span that still waits, and fetch it now.

        Fetching all of the span would make the first batch wait for a whole window. The parts on
        either side keep its place in the queue, since that is looked up by its range.
        """
        self._unlist(span)
        target, density = span.target, span.wanted / len(span)
        low = span.start if low - span.start <= _WIDEST_GAP else low
        high = span.stop if span.stop - high <= _WIDEST_GAP else high
        for start, stop in ((span.start, low), (high, span.stop)):
            if start < stop:
                self._list(_Span(target, span.cache, start, stop, (stop - start) * density))
        taken = _Span(target, span.cache, low, high)
        if self._make_room(len(taken)):
            self._list(taken)
        self._start(taken)
        self._urgent.append(taken)
        return taken

    def _cover(
        self, target: RemoteObject, start: int, stop: int
    ) -> Iterator[tuple[_Span | None, int, int]]:
        return _covering(self._spans.get(target.identity, ()), start, stop)

    def _list(self, span: _Span) -> None:
        span.listed = span.shared = True
        bisect.insort(self._spans.setdefault(span.target.identity, []), span, key=_start_of)

    def _unlist(self, span: _Span) -> None:
        if not span.listed:
            return
        span.listed = False
        spans = self._spans[span.target.identity]
        del spans[bisect.bisect_left(spans, span.start, key=_start_of)]
        if not spans:
            del self._spans[span.target.identity]
        if span.started:
            self.held -= len(span)
            self._awaited.pop(span, None)
            self._used_up_bytes -= self._used_up.pop(span, 0)

    def _start(self, span: _Span) -> None:
        span.started = True
        self.held += len(span) * span.listed
        self._note_use(span)

    def _note_use(self, span: _Span) -> None:
        if span.listed:
            span.seen = self._served
            self._awaited.pop(span, None)
            self._used_up_bytes -= self._used_up.pop(span, 0)
            if span.wanted > 0:
                self._awaited[span] = None
                return
            self._used_up[span] = len(span) + _SPAN_BYTES
            self._used_up_bytes += self._used_up[span]
            while self._used_up_bytes > _USED_UP_BYTES:
                self._unlist(next(iter(self._used_up)))

    def _make_room(self, size: int) -> bool:
        """Drop old spans. An awaited span goes only once two windows were read without it."""
        while self.held + size > self.window:
            oldest = next(iter(self._used_up or self._awaited), None)
            if oldest is None or (
                oldest.wanted > 0 and self._served - oldest.seen < 2 * self.window
            ):
                return False
            self._unlist(oldest)
        return True

    def _next(self) -> tuple[_Span, bool] | None:
        if self._urgent:
            return self._urgent.popleft(), False
        while self._ahead and self._running_ahead < _THREADS_AHEAD:
            head = self._ahead[0]
            parts = self._cover(head.target, head.start, head.stop)
            span = next((x for x, _, _ in parts if x is not None and not x.started), None)
            if span is None:
                self._ahead.popleft()
            elif self._make_room(len(span)):
                self._start(span)
                self._running_ahead += 1
                return span, True
            else:
                break
        return None

    def _wake(self) -> None:
        ahead = min(len(self._ahead), _THREADS_AHEAD - self._running_ahead)
        if self.held + _REQUEST_BYTES > self.window and not self._used_up:
            ahead = min(ahead, 1)
        jobs = len(self._urgent) + ahead
        self._changed.notify(jobs)
        try:
            for _ in range(min(jobs - self._idle, _THREADS - self._threads)):
                threading.Thread(target=self._serve, name="dataserver-fetcher", daemon=True).start()
                self._threads += 1
                self._idle += 1
        except RuntimeError:  # The system allows no more, so the present threads must suffice.
            while not self._threads and self._urgent:
                message = "cannot start a thread to fetch data. Raise `ulimit -u` or `ulimit -v`"
                self._fail(self._urgent.popleft(), LimitError(message))

    def _fail(self, span: _Span, error: DataServerError) -> None:
        span.error = error
        self._unlist(span)
        span.done.set()

    # The methods below take the lock themselves.

    def _abandon(self, copies: list[tuple[_Span, int, int, int]]) -> None:
        """Drop a failed read's other requests, which would each take until their deadline."""
        own = {span for span, *_ in copies if not span.shared}
        with self._changed:
            self._urgent = deque(span for span in self._urgent if span not in own)

    def _serve(self) -> None:
        while job := self._take():
            span, is_ahead = job
            content, error, fetched = None, None, 0
            try:
                content, fetched = _load(span)
            except DataServerError as failure:
                error = type(failure)(*failure.args)
            except BaseException as failure:  # A read waits for the span, whatever happens.
                error = ReadError(
                    f"reading {span.target.name} failed with {type(failure).__name__}"
                )
            with self._changed:
                self._running_ahead -= is_ahead
                self._idle += 1
                self.fetched += fetched
                span.content = content
                if error:
                    self._fail(span, error)
            span.done.set()
            del job, span, content

    def _take(self) -> tuple[_Span, bool] | None:
        with self._changed:
            while not (job := self._next()):
                if not self._changed.wait(_IDLE_S) and not self._urgent:
                    self._threads -= 1
                    break
            self._idle -= 1
            return job


def _load(span: _Span) -> tuple[Bytes, int]:
    """Return the span's bytes, and how many came over the network."""
    target, cache, start, stop = span.target, span.cache, span.start, span.stop
    if cache is None or not target.has_version:
        return target.bucket.get(target, start, stop), stop - start
    content = np.empty(stop - start, np.uint8)
    missing = cache.read(target.identity, target.size, start, content)
    if missing is None:
        return content, 0
    low, high = first, last = missing
    if keeps := cache.accepts:
        first, last = low - low % PAGE, min(high + -high % PAGE, target.size)
    fetched = target.bucket.get(target, first, last)
    content[low - start : high - start] = fetched[low - first : high - first]
    if keeps:
        cache.write(target.identity, target.size, first, fetched)
    return content, last - first


def _merged(rows: Iterable[tuple[int, int, int]]) -> list[list[int]]:
    """Join neighbouring ranges into runs of start, stop and bytes wanted."""
    runs: list[list[int]] = []
    for offset, size, _ in sorted(rows):
        if runs and offset - runs[-1][1] <= _WIDEST_GAP:
            run = runs[-1]
            run[1], run[2] = max(run[1], offset + size), run[2] + size
        elif size:
            runs.append([offset, offset + size, size])
    return runs


def _cut(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut a long range between pages of the disk cache, so that no page is fetched twice."""
    while stop - start > _REQUEST_BYTES:
        end = start - start % PAGE + _REQUEST_BYTES
        yield start, end
        start = end
    yield start, stop


def _covering(
    spans: Sequence[_Span], start: int, stop: int
) -> Iterator[tuple[_Span | None, int, int]]:
    """Yield the parts of a range in order, each with the span that has it, if any does."""
    number = max(bisect.bisect_right(spans, start, key=_start_of) - 1, 0)
    while start < stop:
        if number == len(spans) or spans[number].start >= stop:
            yield None, start, stop
            return
        span = spans[number]
        number += 1
        if span.start > start:
            yield None, start, span.start
            start = span.start
        if span.stop > start:
            yield span, start, min(span.stop, stop)
            start = span.stop


FETCHER = RangeFetcher()
