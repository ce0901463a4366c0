"""Whole objects as entries: those below a folder of an object store."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dataserver.sources.base import Progress
from dataserver.sources.file_set import FileSet
from dataserver.sources.files import Listing
from dataserver.sources.index import Chunk, IndexedSource, Metadata, Strings, load_index
from dataserver.sources.store import Ranges, StoredObject
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DataChangedError

_INDEX_VERSION = 1


class ObjectListing(Listing):
    """Has the identity that the same files have in a local folder."""

    def __init__(self, objects: dict[str, StoredObject]) -> None:
        super().__init__(Path())
        self.objects = objects  # All that is in the folder, by relative name.

    def add(self, name: str, status: object) -> None:
        self.names.append(os.fsencode(name))

    def chunk(self) -> Chunk:
        chosen = [self.objects[os.fsdecode(name)] for name in self.names]
        return {
            "keys": Strings.of(self.names),
            "sizes": np.array([stored.size for stored in chosen], np.int64),
            "versions": Strings.of([stored.version.encode() for stored in chosen]),
            **self.columns,
        }


class ObjectsSource(IndexedSource):
    """It lists the folder at each opening. `fill` runs only if the listing has changed."""

    path: str  # type: ignore[assignment]
    remote = True

    def __init__(
        self,
        files: FileSet,
        fill: Callable[[ObjectListing], None],
        progress: Progress,
        variant: Sequence[object] = (),
    ) -> None:
        assert files.folder is not None
        self._files, self._store, self._folder = files, files.store, files.folder
        self.path, self.readers = files.title, files.store.readers
        self._has_changed = False
        objects = self._list(progress)
        self._stamp = _stamp_of(objects)
        name = "objects", self._folder, *variant
        if (index := load_index(name, self._stamp)) is None:
            self._listing = ObjectListing({x.name[len(self._folder) + 1 :]: x for x in objects})
            fill(self._listing)
            index = self._build(name, self._stamp, lambda: [self._listing.chunk()], progress)
            del self._listing
        self._adopt(index)

    def _list(self, progress: Progress) -> list[StoredObject]:
        objects: list[StoredObject] = []
        for stored in self._files.walk(self._folder):
            if not len(objects) % 1000:
                progress("listing objects", len(objects), None)
            objects.append(stored)
        return sorted(objects)

    def _metadata(self, progress: Progress) -> Metadata:
        return super()._metadata(progress) | self._listing.metadata

    def _identity(self) -> bytes:
        return self._listing.identity()

    def _objects(self, entries: Indices) -> list[StoredObject]:
        columns = (
            self.keys(entries),
            self.sizes(entries).tolist(),
            self.index.strings("versions", entries),
        )
        return [
            StoredObject(f"{self._folder}/{os.fsdecode(key)}", size, version.decode())
            for key, size, version in zip(*columns, strict=True)
        ]

    def _ranges(self, entries: Indices) -> Ranges:
        sizes = self.sizes(entries)
        rows = np.flatnonzero(sizes)
        return Ranges(self._objects(entries), rows, np.zeros_like(rows), sizes[rows])

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        ranges = self._ranges(entries)
        try:
            self._store.read(ranges, into, starts[ranges.numbers])
        except DataChangedError:
            self._has_changed = True
            raise

    def advise(self, entries: Indices) -> None:
        self._store.advise(self._ranges(entries))

    def verify(self, entries: Indices) -> None:
        self._store.verify(self._objects(entries))

    def changed(self) -> bool:
        return self._has_changed or self.index.discarded

    def outdated(self, progress: Progress) -> bool:
        return self.changed() or _stamp_of(self._list(progress)) != self._stamp

    def close(self) -> None:
        """There is nothing to release."""


def _stamp_of(objects: Sequence[StoredObject]) -> tuple[int, str]:
    digest = hashlib.sha256()
    for stored in objects:
        digest.update(ascii(tuple(stored)).encode())
    return _INDEX_VERSION, digest.hexdigest()
