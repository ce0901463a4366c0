"""A database's keys as the entries of a source, so that they can reach a decoder."""

import numpy as np

from dataserver.sources.base import Progress, Source
from dataserver.sources.indexed_source import KeyValueSource
from dataserver.sources.registry import Opener
from dataserver_client.common.schema import Bytes, Indices


def open_keys(database: KeyValueSource, opener: Opener) -> Source:
    """`opener` must be the one that holds `database` open."""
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
