"""What the sources that answer from a cached index have in common."""

import hashlib
import os
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dataserver.sources.base import Progress, Source, fetch
from dataserver.sources.index import Chunk, Index, Notes, build_index
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DataChangedError, DatasetError

_HASHED_BYTES = 32 << 20
_HASHED_ENTRIES = 1024
_CLOCK_TICK_S = 0.02


def spread(length: int, count: int) -> Indices:
    """At most `count` numbers below `length`, evenly spaced, with the first and the last."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(np.int64)


def file_state(status: os.stat_result) -> tuple[int, int, int]:
    """What differs once a file has been written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def opened(path: Path) -> Iterator[int]:
    # Without O_NONBLOCK, a FIFO put in the file's place would wait for a writer.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def outlast_tick(time_ns: int) -> None:
    """Wait if a file's time is that recent: a second change within one tick leaves no trace."""
    if 0 <= time.time() - time_ns / 1e9 < _CLOCK_TICK_S:
        time.sleep(_CLOCK_TICK_S)


def change_times(files: Iterable[str | Path]) -> list[int] | None:
    """These show an edit that put the size and the modification time back. None if one is gone."""
    try:
        return [os.stat(file).st_ctime_ns for file in files]
    except OSError:
        return None


class IndexedSource(Source):
    """A source whose index has at least the columns `sizes` and `keys`."""

    index: Index

    def __len__(self) -> int:
        return self.index.count("sizes")

    def sizes(self, entries: Indices) -> Indices:
        return self.index.take("sizes", entries).astype(np.int64, copy=False)

    def keys(self, entries: Indices) -> list[bytes]:
        return self.index.strings("keys", entries)

    def sample(self, count: int) -> Indices:
        """Entries that show what the source holds: a spread, the smallest and the largest."""
        chosen = {*spread(len(self), count).tolist(), *self.index.notes["extremes"]}
        return np.array(sorted(chosen), np.int64)

    def _adopt(self, index: Index) -> None:
        self.index = index
        self.fingerprint = index.notes["fingerprint"]

    def _build(
        self,
        name: Sequence[object],
        stamp: object,
        scan: Callable[[], Iterable[Chunk]],
        progress: Progress,
    ) -> Index:
        def annotate(index: Index) -> Notes:
            self.index = index
            return self._notes(progress)

        return build_index(name, stamp, scan, annotate)

    def _notes(self, progress: Progress) -> Notes:
        sizes = self.index.whole("sizes")
        total = int(sizes.sum(dtype=np.int64))
        digest = hashlib.sha256(sizes.data)
        digest.update(self._identity())
        count = len(self)
        if total > _HASHED_BYTES:
            count = min(max(_HASHED_BYTES * count // total, 2), _HASHED_ENTRIES)
        hashed = spread(len(self), count)
        for first in range(0, len(hashed), _HASHED_ENTRIES):
            progress("fingerprinting", first, len(hashed))
            entries = hashed[first : first + _HASHED_ENTRIES]
            lengths = self.sizes(entries)
            content = np.empty(lengths.sum(), np.uint8)
            self.read(entries, content, np.cumsum(lengths) - lengths)
            digest.update(content.data)
        return {
            "fingerprint": digest.hexdigest()[:32],
            "bytes": total,
            "extremes": [int(sizes.argmin()), int(sizes.argmax())],
        }

    def _identity(self) -> bytes:
        """What the fingerprint covers besides sizes and content."""
        return hashlib.sha256(self.index.whole("keys").data).digest()


class KeyValueSource(IndexedSource):
    """A database whose entries are numbered in the bytewise order of their keys."""

    storage: str  # what a person calls this kind of database

    def find(self, key: bytes) -> int | None:
        """The entry with this key."""
        entry = self._first_from(key)
        return entry if entry < len(self) and self._key(entry) == key else None

    def prefixed(self, prefix: bytes) -> range:
        """The entries whose keys start with `prefix`."""
        first = self._first_from(prefix)
        later = range(first, len(self))
        count = bisect_left(later, True, key=lambda entry: not self._key(entry).startswith(prefix))
        return later[:count]

    def get(self, key: bytes) -> bytes | None:
        """One value, read on the calling thread."""
        entry = self.find(key)
        return None if entry is None else fetch(self, [entry])[0].tobytes()

    def _key(self, entry: int) -> bytes:
        return self.keys(np.array([entry]))[0]

    def _first_from(self, key: bytes) -> int:
        return bisect_left(range(len(self)), key, key=self._key)

    def _empty(self) -> DatasetError:
        return DatasetError(
            f"the {self.storage} {self.path} is empty: it has 0 records. "
            "Check that the program that wrote it found its input and finished"
        )

    def _changed(self) -> DataChangedError:
        return DataChangedError(
            f"the {self.storage} {self.path} was changed, replaced or removed while in use; "
            "wait until nothing writes to it, then open it again"
        )
