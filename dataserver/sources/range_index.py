"""One index for all the shards of a dataset.

Each shard's columns are packed on their own, as small differences from their least value. So
shards are indexed independently, and a part costs about five bytes per record.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from dataserver.sources.base import Progress, evenly_spaced
from dataserver.sources.index import Chunk, Index, Metadata
from dataserver.sources.scanner import Scanner, Shard, ShardIndex
from dataserver.sources.store import Ranges
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.errors import DatasetError

VERSION = 1
# Where a part's bytes are. A shard that lacks the part has empty ranges.
IN_SHARD, IN_UNIT, IN_INDEX = range(3)
NUMBER_BYTES = 8
_HASHED_BYTES = 32 << 20
_HASHED_WINDOWS = 256
_LEAST_WINDOWS, _LEAST_HASHED_BYTES = 4, 16 << 10
_MOST_PARTS = 1024
_REPORT_S = 0.25


class PackedColumns:
    """Looks up values in columns that are each described by (start, width, least, shift)."""

    def __init__(self, index: Index, name: str) -> None:
        self._index = index
        self._table = index.whole(name).reshape(-1, 4)

    def varies(self, columns: Indices) -> Array:
        return np.asarray(self._table[columns, 1] > 0)

    def take(self, columns: Indices, rows: Indices) -> Indices:
        start, width, least, shift = self._table[columns].T
        words = self._index.words("packed", start + rows * width) & _MASKS[width]
        values: Indices = (words << shift) + least
        return values


_MASKS = np.array([(1 << 8 * width) - 1 for width in range(8)] + [-1], np.int64)


def _pack(values: Indices) -> tuple[Bytes, int, int, int]:
    """Return the bytes, and the width, least value and shift. Differences wrap round at 64 bits."""
    least = int(values.min()) if len(values) else 0
    rest = (np.asarray(values, np.int64) - least).view(np.uint64)
    bits = int(np.bitwise_or.reduce(rest))
    shift = max((bits & -bits).bit_length() - 1, 0)
    width = ((bits >> shift).bit_length() + 7) // 8
    content = (rest >> np.uint64(shift)).astype("<u8").view(np.uint8).reshape(-1, 8)[:, :width]
    return content.ravel(), width, least, shift


class _Scanned(NamedTuple):
    found: ShardIndex
    digest: bytes


class IndexBuilder:
    """Scans shards in parallel, and holds only a few of their indexes at a time."""

    def __init__(
        self,
        count: int,
        shard: Callable[[int], Shard],
        scanner: Scanner,
        threads: int,
        progress: Progress,
    ) -> None:
        self._count, self._shard, self._scanner = count, shard, scanner
        self._threads, self._progress = threads, progress
        self.metadata: Metadata = {}

    def chunks(self) -> Iterator[Chunk]:
        parts: dict[str, int] = {}  # with the number of records that have each
        located: list[dict[str, list[int]]] = []
        key_columns, firsts, unit_starts, facts = [], [0], [], []
        digest, written, key_bytes = hashlib.sha256(), 0, 0
        pieces: list[Bytes] = []

        def add(values: Indices) -> list[int]:
            nonlocal written
            content, *form = _pack(values)
            pieces.append(content)
            written += len(content)
            return [written - len(content), *form]

        for index, own_digest in self._scanned():
            own = {}
            for part, (offsets, sizes) in index.ranges.items():
                place = IN_UNIT if part in index.packed else IN_SHARD
                own[part] = [*add(offsets), *add(sizes), place]
                parts[part] = parts.get(part, 0) + int(np.count_nonzero(sizes))
            for part, numbers in index.numbers.items():
                own[part] = [*add(numbers), 0, 0, NUMBER_BYTES, 0, IN_INDEX]
                parts[part] = parts.get(part, 0) + index.count
            if len(parts) > _MOST_PARTS:
                raise DatasetError(
                    f"{self._shard(len(located)).name} brings the number of different fields to "
                    f"more than {_MOST_PARTS:,}; check that its records use the same field names"
                )
            located.append(own)
            keys = index.keys
            text = keys.text if keys else np.empty(0, np.uint8)
            bounds = np.cumsum(np.append(0, keys.lengths if keys else 0)) + key_bytes
            key_columns.append(add(bounds))
            key_bytes += len(text)
            starts = np.zeros(1, np.int64) if index.unit_starts is None else index.unit_starts
            unit_starts.append(starts + firsts[-1])
            firsts.append(firsts[-1] + index.count)
            facts.append(index.facts)
            digest.update(own_digest)
            yield {"packed": np.concatenate(pieces), "keys": text}
            pieces.clear()
        table = np.zeros((len(located), len(parts), 9), np.int64)
        for number, own in enumerate(located):
            for column, part in enumerate(parts):
                table[number, column] = own.get(part, 0)
        yield {
            "packed": np.zeros(NUMBER_BYTES, np.uint8),  # A lookup reads a whole word.
            "offsets": table[..., :4].ravel(),
            "sizes": table[..., 4:8].ravel(),
            "places": table[..., 8].ravel(),
            "key_bounds": np.array(key_columns, np.int64).ravel(),
            "firsts": np.array(firsts, np.int64),
            "unit_starts": np.concatenate(unit_starts),
            "first_units": np.cumsum([0, *map(len, unit_starts)]),
        }
        self.metadata = {"parts": parts, "facts": facts, "fingerprint": digest.hexdigest()[:32]}

    def _scanned(self) -> Iterator[_Scanned]:
        threads = ThreadPoolExecutor(self._threads, "dataserver-indexer")
        pending: deque[Future[_Scanned]] = deque()
        try:
            for done in range(self._count):
                while len(pending) < min(2 * self._threads, self._count - done):
                    pending.append(threads.submit(self._scan, done + len(pending)))
                self._progress("indexing shards", done, self._count)
                while not wait([pending[0]], _REPORT_S).done:
                    self._progress("indexing shards", done, self._count)
                yield pending.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _scan(self, number: int) -> _Scanned:
        shard = self._shard(number)
        try:
            index = self._scanner.scan(shard)
        finally:
            if shard.stored.version:  # A shard that is being written looks cut short.
                shard.store.verify([shard.stored])
        digest = hashlib.sha256(b"%d %d" % (shard.stored.size, index.count))
        columns: dict[str, Sequence[Any]] = {part: [x] for part, x in index.numbers.items()}
        for part, (offsets, sizes) in index.ranges.items():
            columns[part] = offsets, sizes
            ends = offsets + sizes
            inside = part in index.packed or ends.max(initial=0) <= shard.stored.size
            if not inside or min(x.min(initial=0) for x in (offsets, sizes, ends)) < 0:
                raise DatasetError(f"{shard.name} is cut short or damaged; fetch it again")
        for part in sorted(columns):
            digest.update(ascii(part).encode())
            for values in columns[part]:
                digest.update(np.ascontiguousarray(values, "<i8").data)
        digest.update(index.keys.text.data if index.keys else b"")
        digest.update(self._sample(shard).data)
        return _Scanned(index, digest.digest())

    def _sample(self, shard: Shard) -> Array:
        """All of a small dataset's bytes, or else evenly spaced windows of each shard."""
        size, budget = shard.stored.size, max(_HASHED_BYTES // self._count, _LEAST_HASHED_BYTES)
        windows = 1 if size <= budget else max(_HASHED_WINDOWS // self._count, _LEAST_WINDOWS)
        width = min(size, budget // windows)
        offsets = evenly_spaced(size - width + 1, windows)
        content, zeros = np.empty(width * len(offsets), np.uint8), np.zeros_like(offsets)
        if size:
            ranges = Ranges([shard.stored], zeros, offsets, zeros + width)
            shard.store.read(ranges, content, np.arange(len(offsets)) * width)
        return content
