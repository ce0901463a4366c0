"""The file system as a store. It holds no descriptor between reads."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from dataserver import native
from dataserver.native.reads import identity_of
from dataserver.sources.changes import changed_error, opened, outlast_tick
from dataserver.sources.extents import grouped
from dataserver.sources.index import Strings
from dataserver.sources.readahead import will_need_ranges
from dataserver.sources.store import Ranges, Store, StoredObject
from dataserver_client.common.schema import Bytes, Indices

# Without O_NONBLOCK, a FIFO put in a file's place would wait for a writer.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_MOST_TABLES = 256
_MISSING = (FileNotFoundError, NotADirectoryError)


class LocalStore(Store):
    def __init__(self) -> None:
        self._tables: dict[int, tuple[Sequence[StoredObject], Bytes, Indices]] = {}

    def find(self, names: Sequence[str]) -> list[StoredObject | None]:
        found: list[StoredObject | None] = []
        for name in names:
            try:
                status = os.stat(name)
            except _MISSING:
                found.append(None)
            else:
                found.append(_object(name, status) if stat.S_ISREG(status.st_mode) else None)
        return found

    def walk(self, folder: str, depth: int | None = None) -> Iterator[StoredObject]:
        pending: list[tuple[str, frozenset[tuple[int, int]]]] = [(folder, frozenset())]
        while pending:
            path, ancestors = pending.pop()
            try:
                own = os.stat(path or "/")
                if (own.st_dev, own.st_ino) in ancestors:
                    continue
                entries = os.scandir(path or "/")
            except _MISSING:
                continue
            ancestors |= {(own.st_dev, own.st_ino)}
            with entries:
                for entry in entries:
                    if entry.name.startswith(".") or entry.name == "lost+found":
                        continue
                    try:
                        status = entry.stat()
                    except OSError:
                        if not entry.is_symlink():
                            raise
                        # A shard behind a broken link must fail, not be left out.
                        yield StoredObject(f"{path}/{entry.name}", 0, "")
                        continue
                    if stat.S_ISREG(status.st_mode):
                        yield _object(f"{path}/{entry.name}", status)
                    elif stat.S_ISDIR(status.st_mode) and len(ancestors) != depth:
                        pending.append((f"{path}/{entry.name}", ancestors))

    def open(self, stored: StoredObject) -> BinaryIO:
        file = open(stored.name, "rb", opener=lambda name, _: os.open(name, _FLAGS))  # noqa: SIM115
        if not _is_same(stored, os.fstat(file.fileno())):
            file.close()
            raise changed_error(stored.name)
        return file

    def read(self, ranges: Ranges, into: Bytes, starts: Indices) -> None:
        names, files = self._table(ranges.objects)
        wrong = native.gather_files(
            names, files[ranges.numbers], ranges.offsets, ranges.sizes, into, starts
        )
        if wrong >= 0:
            raise changed_error(ranges.objects[ranges.numbers[wrong]].name)

    def _table(self, objects: Sequence[StoredObject]) -> tuple[Bytes, Indices]:
        """Describe the files to `gather_files`. A source passes the same sequence at every read."""
        if (known := self._tables.get(id(objects))) is None:
            names = Strings.of([os.fsencode(stored.name) for stored in objects])
            identities = np.array(list(map(_identity, objects)), np.int64).reshape(-1, 3)
            files = np.column_stack([np.cumsum(names.lengths) - names.lengths, identities])
            # Holding the sequence keeps its id from being reused.
            known = (objects, names.text, files)
            if len(objects) > 1:
                kept = self._tables if len(self._tables) < _MOST_TABLES else {}
                self._tables = kept | {id(objects): known}
        return known[1:]

    def advise(self, ranges: Ranges) -> None:
        for number, rows in grouped(ranges.numbers):
            with suppress(OSError), opened(os.fsencode(ranges.objects[number].name)) as fd:
                will_need_ranges(fd, ranges.offsets[rows], ranges.sizes[rows])

    def verify(self, objects: Sequence[StoredObject]) -> None:
        for stored in objects:
            with suppress(*_MISSING):
                if _is_same(stored, os.stat(stored.name)):
                    continue
            raise changed_error(stored.name)


def _object(name: str, status: os.stat_result) -> StoredObject:
    outlast_tick(status.st_mtime_ns)
    # The ctime shows an edit that restored the mtime.
    version = " ".join(map(str, (*identity_of(status), status.st_ctime_ns)))
    return StoredObject(name, status.st_size, version)


def _identity(stored: StoredObject) -> tuple[int, ...]:
    """Reads leave out the ctime, so that a chmod or a new link does not end an epoch."""
    return tuple(map(int, stored.version.split()[:3])) or (0, 0, 0)


def _is_same(stored: StoredObject, status: os.stat_result) -> bool:
    return _identity(stored) == identity_of(status)
