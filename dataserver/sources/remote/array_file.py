"""Gives the readers of array files the same interfaces to a remote object as to a local file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

import numpy as np

from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import ByteStore, FileStore
from dataserver.sources.store import Ranges, Store, StoredObject
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DataChangedError


class RemotePath:
    """The part of Path that those readers use. The system's own calls refuse it."""

    def __init__(self, store: Store, stored: StoredObject) -> None:
        self.store, self.stored = store, stored
        self.suffixes = PurePosixPath(stored.name).suffixes

    def __str__(self) -> str:
        return self.stored.name

    def as_path(self) -> Path:
        return cast(Path, self)

    def resolve(self) -> "RemotePath":
        return self

    def is_file(self) -> bool:
        return True

    def open(self, mode: str) -> BinaryIO:
        return self.store.open(self.stored)


def is_remote(path: object) -> bool:
    return isinstance(path, RemotePath)


class _RemoteStamp(FileStamp):
    def __init__(self, remote: RemotePath) -> None:
        self.remote, self.path = remote, remote.as_path()
        self.size, self.version = remote.stored.size, tuple(remote.stored)

    def changed(self, thorough: bool = False) -> bool:
        """Requests are conditional and a source is keyed by version, so one check is enough."""
        with suppress(DataChangedError):
            self.remote.store.verify([self.remote.stored])
            return False
        return True


class _RemoteBytes(ByteStore):
    def __init__(self, remote: RemotePath, stamps: Sequence[FileStamp]) -> None:
        super().__init__(stamps)
        self._store, self._objects = remote.store, [remote.stored]

    def _ranges(self, offsets: Indices, sizes: Indices) -> Ranges:
        if (offsets + sizes > self._objects[0].size).any():
            raise EOFError
        return Ranges(self._objects, np.zeros_like(offsets), offsets, sizes)

    def _gather(self, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices) -> None:
        rows = sizes > 0
        self._store.read(self._ranges(offsets[rows], sizes[rows]), into, starts[rows])

    def advise(self, offsets: Indices, sizes: Indices) -> None:
        self._store.advise(self._ranges(offsets[sizes > 0], sizes[sizes > 0]))


def stamp_of(path: Path | RemotePath) -> FileStamp:
    return _RemoteStamp(path) if isinstance(path, RemotePath) else FileStamp(path)


def bytes_of(stamps: Sequence[FileStamp]) -> ByteStore:
    """Return the bytes of the first stamp's file."""
    first = stamps[0]
    return (
        _RemoteBytes(first.remote, stamps) if isinstance(first, _RemoteStamp) else FileStore(stamps)
    )
