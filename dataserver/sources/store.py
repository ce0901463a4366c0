"""The interface of a file system or an object store. A store knows nothing of formats."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from dataserver_client.common.schema import Bytes, Indices


class StoredObject(NamedTuple):
    """A file or an object, as it was when it was listed."""

    name: str  # an absolute path, or a URL without credentials
    size: int
    version: str  # differs once the object has been written to or replaced


class Ranges(NamedTuple):
    """Range i is `sizes[i]` bytes at `offsets[i]` of `objects[numbers[i]]`.

    Ranges may repeat and come in any order. None is empty or goes past its object's end.
    """

    objects: Sequence[StoredObject]
    numbers: Indices
    offsets: Indices
    sizes: Indices


class Store(ABC):
    """Every method is thread-safe and may block, so none runs on the event loop.

    Reading raises DataChangedError rather than return bytes of another version, and OSError for a
    temporary failure. A store needs no closing, since several sources may share it.
    """

    remote = False
    identity: Hashable = None  # Datasets share a source only if their stores agree in this.
    scanners = 8  # how many objects are worth indexing at once
    readers = 1  # threads that should call `read` at once

    @abstractmethod
    def find(self, names: Sequence[str]) -> list[StoredObject | None]:
        """Return each object, or None for a name that is missing or a folder."""

    @abstractmethod
    def walk(self, folder: str, depth: int | None = None) -> Iterator[StoredObject]:
        """Yield the objects below a folder, lazily and in any order. A missing folder has none.

        Their names are `folder`, a slash and the rest. The caller has no use for those that lie
        more than `depth` levels down, where the folder's own are at level 1.
        """

    @abstractmethod
    def open(self, stored: StoredObject) -> BinaryIO:
        """Return a seekable file for a parser, whose `read` comes back short only at the end."""

    @abstractmethod
    def read(self, ranges: Ranges, into: Bytes, starts: Indices) -> None:
        """Put range i at `into[starts[i]:]`."""

    def advise(self, ranges: Ranges) -> None:  # noqa: B027
        """Announce that these ranges will be read soon, about in this order."""

    def verify(self, objects: Sequence[StoredObject]) -> None:  # noqa: B027
        """Raise DataChangedError if an object has changed, where that is cheap to tell."""

    def content(self, stored: StoredObject, offset: int = 0, size: int | None = None) -> bytes:
        """Read one range, or as much of it as there is."""
        size = max(min(stored.size - offset, stored.size if size is None else size), 0)
        into, zero = np.empty(size, np.uint8), np.zeros(1, np.int64)
        if size:
            self.read(Ranges([stored], zero, zero + offset, zero + size), into, zero)
        return into.tobytes()
