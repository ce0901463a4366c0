"""The cache of decoded pixels and JPEG marks, seen by all workers and jobs.

A shelf fills up and never evicts its own records: under shuffling, that would gain nothing.
"""

from collections import Counter
from collections.abc import Container
from typing import Any, Literal, NamedTuple

import numpy as np

from dataserver.engine import machine
from dataserver.engine.memory import Budget, SharedBuffer
from dataserver.engine.settings import Settings
from dataserver.engine.worker.messages import CacheAccess, CacheWrites
from dataserver_client.common.schema import Indices
from dataserver_client.errors import LimitError

_FIRST_GUESS = {"pixels": 1 << 20, "marks": 32 << 10}  # bytes a record
_GRANTS_PER_EXTENT = 8
_MEASURED_ROWS = 32
_FIRST_PLACE = 64  # 0 means that a record has no place


def _placed(places: Indices) -> int:
    return int(np.count_nonzero(places))


class CacheKey(NamedTuple):
    use: Literal["pixels", "marks"]
    dataset: str  # its identity
    treatment: bytes  # what has been done to the records


class CacheSegment:
    """Only the loop keeps track of what lies where, so workers need no lock."""

    def __init__(self, key: CacheKey, length: int, budget: Budget, planned: int) -> None:
        self.key = key
        self.planned = planned
        self._size = 2 * min(budget.total, machine.memory_limits()[0].size) + (64 << 20)
        # Even the unused part of a mapping counts against `ulimit -v`, in every worker.
        mapped = None if budget.mappable is None else 0
        self.memory = SharedBuffer(budget, key.use, self._size, sparse=True, mapped=mapped)
        self.places = np.zeros(length, np.int64)
        self.count = 0
        self._record_bytes = _FIRST_GUESS[key.use]
        self._filled = 0
        self._end = _FIRST_PLACE
        self._unfilled: list[tuple[int, int]] = []

    def grant(self, places: Indices, room: int) -> "Reservation | None":
        """Access for one task, with space for its missing records. None if it is of no use."""
        missing = len(places) - _placed(places)
        size = min(2 * missing * self._record_bytes, room)
        if self.count and size < self._filled // self.count:
            size = 0
        start, stop = self._extent(size) if size > 0 else (0, 0)
        if start == stop and missing == len(places):
            return None
        return Reservation(self, places, start, min(start + max(size, 0), stop), stop)

    def _extent(self, size: int) -> tuple[int, int]:
        while self._unfilled:
            start, stop = self._unfilled.pop()
            if stop - start >= size:
                return start, stop
        start = self._end
        self._end = min(start + _GRANTS_PER_EXTENT * (size + -size % 64), self._size)
        return start, self._end

    def settle(self, start: int, stop: int, missing: int, shelved: CacheWrites | None) -> None:
        filled = shelved.filled if shelved else 0
        self.memory.charge(filled)
        if start < stop:
            self._unfilled.append((start + filled, stop))
        if shelved and shelved.records:
            self.count += len(shelved.records) - _placed(self.places[shelved.records])
            self.places[shelved.records] = shelved.places
            self._filled += filled
        if shelved and missing and filled + shelved.lacking:
            needed = (filled + shelved.lacking) // missing + 1024
            self._record_bytes = max(needed, (7 * self._record_bytes + needed) // 8)


class Reservation:
    def __init__(
        self, shelf: CacheSegment, places: Indices, start: int, limit: int, stop: int
    ) -> None:
        self.shelf = shelf
        self.access = CacheAccess(shelf.memory.number, places.tobytes(), (start, limit))
        self._missing = len(places) - _placed(places)
        self._extent = start, stop
        self._reserved = limit - start
        shelf.memory.hold().charge(self._reserved)

    def settle(self, shelved: CacheWrites | None) -> None:
        self.shelf.memory.charge(-self._reserved)
        self.shelf.settle(*self._extent, self._missing, shelved)
        self.shelf.memory.release()


class RecordCache:
    def __init__(self, budget: Budget, settings: Settings) -> None:
        self.in_use: Counter[CacheKey] = Counter()  # by open plans
        self.lookups: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self._budget = budget
        self._settings = settings
        self._shelves: dict[CacheKey, CacheSegment] = {}
        self._measured: dict[CacheKey, tuple[int, int]] = {}  # rows, bytes

    def shelf(self, key: CacheKey | None, length: int) -> CacheSegment | None:
        """None if such records are not to be kept, or not yet."""
        if key is None or (key.use == "pixels" and self._settings.pixel_cache == 0):
            return None
        if key not in self._shelves:
            planned = 0
            if key.use == "pixels" and self._settings.pixel_cache is None:
                rows, size = self._measured.get(key, (0, 0))
                if rows < min(_MEASURED_ROWS, length):
                    return None
                planned = size * length // rows
                others = sum(s.planned for s in self._shelves.values() if self.in_use[s.key])
                if planned + others > self._budget.total // 2:
                    return None
            if not self._budget.has_lasting_room(0):
                return None
            try:
                self._shelves[key] = CacheSegment(key, length, self._budget, planned)
            except LimitError:
                return None
        return self._shelves[key]

    def has(self, key: CacheKey | None) -> bool:
        return key in self._shelves

    def datasets_with_pixels(self) -> set[str]:
        """Return their identities. Any thread may call this."""
        return {key.dataset for key in list(self._shelves) if key.use == "pixels"}

    def wants_measure(self, key: CacheKey | None) -> bool:
        if key is None or self._settings.pixel_cache is not None:
            return False
        return key not in self._shelves and self._measured.get(key, (0, 0))[0] < 8 * _MEASURED_ROWS

    def measured(self, key: CacheKey, rows: int, size: int) -> None:
        before = self._measured.get(key, (0, 0))
        self._measured[key] = before[0] + rows, before[1] + size

    def grant(self, shelf: CacheSegment, places: Indices) -> Reservation | None:
        use = shelf.key.use
        self.lookups[use] += len(places)
        self.hits[use] += _placed(places)
        if self._room(use) < 4 * _FIRST_GUESS[use] * len(places) and not places.all():
            self.drop_idle()
        return shelf.grant(places, self._room(use))

    def drop_idle(self) -> None:
        """Make room at the cost of the datasets that nobody is reading."""
        for key in [key for key in self._shelves if not self.in_use[key]]:
            self._shelves.pop(key).memory.release()

    def keep_only(self, datasets: Container[str]) -> None:
        for key in [key for key in self._shelves if key.dataset not in datasets]:
            self._shelves.pop(key).memory.release()
        self._measured = {k: v for k, v in self._measured.items() if k.dataset in datasets}
        self.in_use = +self.in_use

    def report(self) -> dict[str, Any]:
        return {
            use: {
                "bytes": self._budget.used[use],
                "records": sum(s.count for s in self._shelves.values() if s.key.use == use),
                "hits": self.hits[use],
                "hit_rate": self.hits[use] / self.lookups[use] if self.lookups[use] else None,
            }
            for use in ("pixels", "marks")
        }

    def _room(self, use: str) -> int:
        room, limit = self._budget.cache_room, self._settings.pixel_cache
        if use == "pixels" and limit is not None:
            return min(room, limit - self._budget.used["pixels"])
        return room
