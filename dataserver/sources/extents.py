"""Runs of bytes at known places, in files or in memory: what arrays are stored as."""

import hashlib
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dataserver import native
from dataserver.sources.base import Progress, Source, evenly_spaced
from dataserver.sources.changes import (
    FileStamp,
    changed_error,
    opened,
)
from dataserver.sources.readahead import will_need_ranges
from dataserver_client.common.schema import Array, Bytes, Indices

_HASHED_WINDOWS = 256
_CHECKED_FILES = 1000
_COPIED_SINGLY_BYTES = 32 << 10


class ByteStore(ABC):
    """Bytes that can be read at any offset. A read raises once a file in `stamps` has changed."""

    def __init__(self, stamps: Sequence[FileStamp]) -> None:
        self.stamps = tuple(stamps)

    def gather(self, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices) -> None:
        try:
            self._gather(offsets, sizes, into, starts)
        except (EOFError, FileNotFoundError, NotADirectoryError):
            raise changed_error(self.stamps[0].path) from None
        for stamp in self.stamps:
            stamp.require_unchanged()

    def read(self, offsets: Indices, sizes: Indices) -> Bytes:
        """Read these ranges into one new array, end to end."""
        content = np.empty(int(sizes.sum()), np.uint8)
        self.gather(offsets, sizes, content, np.cumsum(sizes) - sizes)
        return content

    @abstractmethod
    def _gather(self, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices) -> None: ...

    def advise(self, offsets: Indices, sizes: Indices) -> None:  # noqa: B027
        """Announce that these ranges will be read soon."""

    def close(self) -> None:  # noqa: B027
        """Most stores hold nothing open."""


class FileStore(ByteStore):
    """Reads the first stamp's file. It opens that for each read, as a list may name thousands."""

    def _gather(self, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices) -> None:
        with opened(self.stamps[0].path) as fd:
            native.gather(fd, offsets, sizes, into, starts)

    def advise(self, offsets: Indices, sizes: Indices) -> None:
        with suppress(OSError), opened(self.stamps[0].path) as fd:
            will_need_ranges(fd, offsets, sizes)


class CopyStore(ByteStore):
    """Reads an unpacked copy. The copy is held open, so its name may be deleted at any time."""

    def __init__(self, fd: int, stamps: Sequence[FileStamp]) -> None:
        super().__init__(stamps)
        self.fd = fd
        self._release = weakref.finalize(self, os.close, fd)

    def _gather(self, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices) -> None:
        native.gather(self.fd, offsets, sizes, into, starts)

    def advise(self, offsets: Indices, sizes: Indices) -> None:
        will_need_ranges(self.fd, offsets, sizes)

    def close(self) -> None:
        self.fd = -1
        self._release()


class MemoryStore(ByteStore):
    def __init__(self, content: Bytes, stamps: Sequence[FileStamp] = ()) -> None:
        super().__init__(stamps)
        self.content = content

    def _gather(self, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices) -> None:
        for size, chosen in grouped(sizes):
            if size >= _COPIED_SINGLY_BYTES:  # indexing would copy twice
                for offset, start in zip(offsets[chosen], starts[chosen], strict=True):
                    into[start : start + size] = self.content[offset : offset + size]
            elif size:
                _runs(into, size)[starts[chosen]] = _runs(self.content, size)[offsets[chosen]]


def _runs(content: Bytes, size: int) -> Array:
    """Every run of `size` bytes as one item."""
    return np.ndarray((len(content) - size + 1,), f"V{size}", content, 0, (1,))


def grouped(numbers: Indices) -> Iterator[tuple[int, Indices | slice]]:
    """Each distinct number, smallest first, and where it occurs, in order."""
    if not len(numbers):
        return
    if not np.count_nonzero(numbers != numbers[0]):
        yield int(numbers[0]), slice(None)
        return
    order = np.argsort(numbers, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        yield int(numbers[places[0]]), places


def split_runs(starts: Indices, numbers: Indices) -> Iterator[tuple[int, Indices | slice, Indices]]:
    """For each run that holds some of `numbers`, yield its index, their rows and their offsets."""
    for run, rows in grouped(np.searchsorted(starts, numbers, side="right") - 1):
        yield run, rows, numbers[rows] - starts[run]


@dataclass(frozen=True)
class Extents:
    """`count` entries in blocks: block b holds `per_block` of `sizes[b]` bytes at `offsets[b]`."""

    store: ByteStore
    offsets: Indices
    sizes: Indices
    per_block: int
    count: int

    @classmethod
    def even(cls, store: ByteStore, offset: int, size: int, count: int) -> "Extents":
        return cls(store, np.array([offset]), np.array([size]), max(count, 1), count)

    def locate(self, entries: Indices) -> tuple[Indices, Indices]:
        blocks, within = np.divmod(entries, self.per_block)
        sizes = self.sizes[blocks]
        return np.asarray(self.offsets[blocks] + within * sizes, np.int64), sizes

    def digest(self, most_bytes: int) -> str:
        """Hash the sizes and the content. Of a large file, hash only evenly spaced windows."""
        digest = hashlib.sha256(self.sizes.tobytes())
        if isinstance(self.store, MemoryStore):
            digest.update(self.store.content.data)
            return digest.hexdigest()
        firsts = np.arange(len(self.sizes)) * self.per_block
        offsets, lengths = (
            self.offsets,
            self.sizes * np.minimum(self.per_block, self.count - firsts),
        )
        ends = np.cumsum(lengths)
        if ends[-1] > most_bytes:
            window = most_bytes // _HASHED_WINDOWS
            places = evenly_spaced(int(ends[-1]) - window + 1, _HASHED_WINDOWS)
            blocks = np.searchsorted(ends, places, side="right")
            left = ends[blocks] - places
            offsets, lengths = offsets[blocks] + lengths[blocks] - left, np.minimum(left, window)
        digest.update(self.store.read(offsets, lengths).data)
        return digest.hexdigest()


class ExtentSource(Source):
    """The entries of several Extents, numbered one after another."""

    def __init__(
        self,
        path: Path | str,
        extents: Sequence[Extents],
        fingerprint: str,
        stamps: Sequence[FileStamp],
    ) -> None:
        self.path, self.fingerprint = path, fingerprint
        self._extents = extents
        self.firsts = np.cumsum([0, *(each.count for each in extents)])
        all_stamps = [*stamps, *(stamp for each in extents for stamp in each.store.stamps)]
        self._stamps = list({stamp.path: stamp for stamp in reversed(all_stamps)}.values())

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def _split(self, entries: Indices) -> Iterator[tuple[Extents, Indices | slice, Indices]]:
        return ((self._extents[n], rows, own) for n, rows, own in split_runs(self.firsts, entries))

    def sizes(self, entries: Indices) -> Indices:
        sizes = np.empty(len(entries), np.int64)
        for extents, chosen, own in self._split(entries):
            sizes[chosen] = extents.sizes[own // extents.per_block]
        return sizes

    def keys(self, entries: Indices) -> list[bytes]:
        return [b"%d" % entry for entry in entries.tolist()]

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        for extents, chosen, own in self._split(entries):
            extents.store.gather(*extents.locate(own), into, starts[chosen])

    def advise(self, entries: Indices) -> None:
        for extents, _, own in self._split(entries):
            extents.store.advise(*extents.locate(own))

    def changed(self) -> bool:
        some = evenly_spaced(len(self._stamps), _CHECKED_FILES).tolist()
        try:
            return any(self._stamps[number].changed() for number in some)
        except OSError:
            return True

    def outdated(self, progress: Progress) -> bool:
        return any(stamp.changed(thorough=True) for stamp in self._stamps)

    def close(self) -> None:
        for extents in self._extents:
            extents.store.close()
