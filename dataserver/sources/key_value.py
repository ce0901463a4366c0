"""What LMDB and LevelDB sources share: finding an entry by its key, and serving the keys."""

from bisect import bisect_left

import numpy as np

from dataserver.sources.base import Progress, Source, fetch
from dataserver.sources.changes import changed_error
from dataserver.sources.index import IndexedSource
from dataserver.sources.registry import Opener
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DataChangedError, DatasetError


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
        return changed_error(f"the {self.storage} {self.path}")


def open_keys(database: KeyValueSource, opener: Opener) -> Source:
    """Serve a database's keys as entries, for a decoder. `opener` must hold `database` open."""
    return opener.open(database.path, lambda: _KeysSource(database), "keys")


class _KeysSource(Source):
    def __init__(self, database: KeyValueSource) -> None:
        self._database = database
        self.path, self.fingerprint = database.path, database.fingerprint

    def __len__(self) -> int:
        return len(self._database)

    def sizes(self, entries: Indices) -> Indices:
        _, starts, stops = self._database.index.locate("keys", entries)
        return stops - starts

    def keys(self, entries: Indices) -> list[bytes]:
        return self._database.keys(entries)

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        for key, start in zip(self.keys(entries), starts.tolist(), strict=True):
            into[start : start + len(key)] = np.frombuffer(key, np.uint8)

    def changed(self) -> bool:
        return self._database.changed()

    def outdated(self, progress: Progress) -> bool:
        return self._database.outdated(progress)

    def close(self) -> None:
        """The database is closed by those who opened it."""
