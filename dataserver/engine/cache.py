"""The cache of decoded pixels and JPEG marks, which all workers and jobs share.

A segment fills up and never evicts its own records. Under shuffling, eviction would gain nothing.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dataserver.engine import machine
from dataserver.engine.memory import Budget, SharedBuffer
from dataserver.engine.settings import Settings
from dataserver.engine.worker.messages import CacheAccess, CacheWrites
from dataserver_client.common.schema import Indices
from dataserver_client.errors import LimitError

_FIRST_RECORD_BYTES = {"pixels": 1 << 20, "marks": 32 << 10}
_RESERVATIONS_PER_EXTENT = 8
_MEASURED_ROWS = 32
_FIRST_PLACE = 64  # The place 0 means that a record is not cached.


class CacheKey(NamedTuple):
    use: Literal["pixels", "marks"]
    dataset: str  # This is the open dataset's identity.
    treatment: bytes  # This says what has been done to the records.


@dataclass
class _Usage:
    """How the records of one key have been used so far."""

    first_epoch: int
    rows: int = 0
    repeats: bool = False  # A second epoch has begun.
    measured_rows: int = 0
    measured_bytes: int = 0


class CacheSegment:
    """One key's records. Only the event loop knows what lies where, so workers need no lock."""

    def __init__(self, key: CacheKey, length: int, budget: Budget, planned: int) -> None:
        self.key = key
        self.planned = planned
        self._size = 2 * min(budget.total, machine.memory_limits()[0].size) + (64 << 20)
        # Even the unused part of a mapping counts against `ulimit -v`, in every worker.
        mapped = None if budget.mappable is None else 0
        self.buffer = SharedBuffer(budget, key.use, self._size, sparse=True, mapped=mapped)
        self.places = np.zeros(length, np.int64)
        self.count = 0
        self._record_bytes = _FIRST_RECORD_BYTES[key.use]
        self._filled = 0
        self._end = _FIRST_PLACE
        self._unfilled: list[tuple[int, int]] = []

    def reserve(self, places: Indices, missing: int, room: int) -> "Reservation | None":
        """Give a task access and space for its missing records. Return None if it gets neither."""
        size = min(2 * missing * self._record_bytes, room)
        if self.count and size < self._filled // self.count:
            size = 0
        start, stop = self._extent(size) if size > 0 else (0, 0)
        if start == stop and missing == len(places):
            return None
        return Reservation(self, places, missing, start, min(start + max(size, 0), stop), stop)

    def settle(self, start: int, stop: int, missing: int, writes: CacheWrites | None) -> None:
        records, places, filled, lacking = writes or ([], [], 0, 0)
        if start < stop:
            self._unfilled.append((start + filled, stop))
        if records:
            written = np.array(records)
            self.count += len(records) - int(np.count_nonzero(self.places[written]))
            self.places[written] = places
            self._filled += filled
        if missing and filled + lacking:
            needed = (filled + lacking) // missing + 1024
            self._record_bytes = max(needed, (7 * self._record_bytes + needed) // 8)

    def _extent(self, size: int) -> tuple[int, int]:
        while self._unfilled:
            start, stop = self._unfilled.pop()
            if stop - start >= size:
                return start, stop
        start = self._end
        self._end = min(start + _RESERVATIONS_PER_EXTENT * (size + -size % 64), self._size)
        return start, self._end


class Reservation:
    """One task's access to a segment. What it writes counts only once the task has succeeded."""

    def __init__(
        self,
        segment: CacheSegment,
        places: Indices,
        missing: int,
        start: int,
        limit: int,
        stop: int,
    ) -> None:
        self.segment = segment
        self.access = CacheAccess(segment.buffer.number, places.tobytes(), (start, limit))
        self._extent = start, stop, missing
        self._reserved = limit - start
        segment.buffer.hold().charge(self._reserved)

    def settle(self, writes: CacheWrites | None) -> None:
        self.segment.buffer.charge((writes.filled if writes else 0) - self._reserved)
        self.segment.settle(*self._extent, writes)
        self.segment.buffer.release()


class RecordCache:
    """Decides which records are cached, and when.

    By default it keeps the pixels of whole datasets that fit in half of the budget. Filling new
    memory can cost more than decoding, so in a first epoch it uses only the workers' spare time.
    """

    def __init__(self, budget: Budget, settings: Settings) -> None:
        self.in_use: Counter[CacheKey] = Counter()  # It counts the open recipes of each key.
        self.lookups: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self._budget = budget
        self._settings = settings
        self._segments: dict[CacheKey, CacheSegment] = {}
        self._usage: dict[CacheKey, _Usage] = {}

    def segment(self, key: CacheKey | None, length: int) -> CacheSegment | None:
        """Return the key's segment, or None if its records are not to be cached, or not yet."""
        if key is None or (key.use == "pixels" and self._settings.pixel_cache == 0):
            return None
        if segment := self._segments.get(key):
            return segment
        planned = 0
        if key.use == "pixels" and self._settings.pixel_cache is None:
            usage = self._usage.get(key)
            if usage is None or usage.measured_rows < min(_MEASURED_ROWS, length):
                return None
            planned = usage.measured_bytes * length // usage.measured_rows
            others = sum(x.planned for x in self._segments.values() if self.in_use[x.key])
            if planned + others > self._budget.total // 2:
                return None
        if not self._budget.has_persistent_room(0):
            return None
        try:
            return self._segments.setdefault(key, CacheSegment(key, length, self._budget, planned))
        except LimitError:
            return None

    def has(self, key: CacheKey | None) -> bool:
        return key in self._segments

    def datasets_with_pixels(self) -> set[str]:
        """Return the identities of datasets with cached pixels. Any thread may call this."""
        return {key.dataset for key in list(self._segments) if key.use == "pixels"}

    def note_use(self, key: CacheKey, epoch: int, rows: int, length: int) -> None:
        usage = self._usage.get(key) or self._usage.setdefault(key, _Usage(epoch))
        usage.rows += rows
        usage.repeats = usage.repeats or epoch != usage.first_epoch or usage.rows > length

    def wants_measure(self, key: CacheKey | None) -> bool:
        """Whether a task should report how many bytes its records would take in the cache."""
        if key not in self._usage or key in self._segments:
            return False
        automatic = self._settings.pixel_cache is None
        return automatic and self._usage[key].measured_rows < 8 * _MEASURED_ROWS

    def note_measure(self, key: CacheKey | None, rows: int, size: int) -> None:
        if key and (usage := self._usage.get(key)):
            usage.measured_rows += rows
            usage.measured_bytes += size

    def reserve(
        self, segment: CacheSegment, places: Indices, unhurried: bool
    ) -> Reservation | None:
        """`unhurried` says that no trainer is waiting for the task."""
        key, hits = segment.key, int(np.count_nonzero(places))
        self.lookups[key.use] += len(places)
        self.hits[key.use] += hits
        missing, room = len(places) - hits, 0
        if missing and (unhurried or self._must_fill(key)):
            room = self._room(key.use)
            if room < 4 * _FIRST_RECORD_BYTES[key.use] * len(places):
                self.drop_idle()
                room = self._room(key.use)
        return segment.reserve(places, missing, room)

    def drop_idle(self) -> None:
        """Drop the caches of the datasets that no loader is reading."""
        for key in [key for key in self._segments if not self.in_use[key]]:
            self._segments.pop(key).buffer.release()

    def keep_only(self, datasets: Container[str]) -> None:
        for key in [key for key in self._segments if key.dataset not in datasets]:
            self._segments.pop(key).buffer.release()
        self._usage = {key: usage for key, usage in self._usage.items() if key.dataset in datasets}
        self.in_use = +self.in_use

    def report(self) -> dict[str, Any]:
        return {
            use: {
                "bytes": self._budget.used[use],
                "records": sum(x.count for x in self._segments.values() if x.key.use == use),
                "hits": self.hits[use],
                "hit_rate": self.hits[use] / self.lookups[use] if self.lookups[use] else None,
            }
            for use in ("pixels", "marks")
        }

    def _must_fill(self, key: CacheKey) -> bool:
        usage = self._usage.get(key)
        return self._settings.pixel_cache is not None or usage is None or usage.repeats

    def _room(self, use: str) -> int:
        room, limit = self._budget.cache_room, self._settings.pixel_cache
        if use == "pixels" and limit is not None:
            return min(room, limit - self._budget.used["pixels"])
        return room
