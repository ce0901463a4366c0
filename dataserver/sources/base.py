"""What every kind of database offers: numbered entries of bytes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DatasetError

LARGEST_FETCH = 4 << 30

# Slow work calls this now and then with (what, done, total or None). It may raise to cancel.
Progress: TypeAlias = Callable[[str, int, int | None], None]


class Source(ABC):
    """One open database. It does I/O only, and never writes to the user's files.

    `read` runs on the source's reader thread. `sizes` and `keys` run on the event loop, so they
    answer from the index and never touch the database. Every method is thread-safe.
    """

    path: Path | str  # text for a pattern or a URL
    fingerprint: str  # the same for a copy of the data, different for other data
    remote: bool = False  # whether a read waits for a network, so that many should be under way
    readers: int = 1  # threads that may call `read` at once

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sizes(self, entries: Indices) -> Indices:
        """Each entry's exact length in bytes."""

    def rough_bytes(self, entries: Indices) -> int:
        """Estimate the entries' total size. The source may not have indexed them yet."""
        return int(self.sizes(entries).sum())

    @abstractmethod
    def keys(self, entries: Indices) -> list[bytes]: ...

    @abstractmethod
    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        """Put entry i at `into[starts[i]:]`, in whichever order suits the disk.

        Entries may repeat. Raises OSError if the storage fails, and DataChangedError rather than
        return bytes from anything but the database that was opened.
        """

    def advise(self, entries: Indices) -> None:  # noqa: B027
        """Announce that these entries will be read soon. It runs on a reader thread."""

    def verify(self, entries: Indices) -> None:
        """Raise as `read` would, for entries that a cache is serving. It may check only some."""
        fetch(self, entries[:1])

    @abstractmethod
    def changed(self) -> bool:
        """Check quickly whether the database at `path` is no longer the one that was opened."""

    def outdated(self, progress: Progress) -> bool:
        """Like `changed`, but thorough, and so only for when a dataset is being opened.

        A new loader shares this source's caches unless this is true, so it must cover every entry
        that has been read.
        """
        return self.changed()

    def outdated_if_uncached(self, progress: Progress) -> bool:
        """Like `outdated`, if no cache holds any entry. It may leave entries' checks to `read`."""
        return self.outdated(progress)

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True)
class Read:
    """Some entries of one source that a decoder needs."""

    source: Source
    entries: Indices


@dataclass(frozen=True)
class RecordBytes:
    """The bytes of one Read, in the order of its entries. Valid only during one task."""

    buffer: Bytes
    starts: Indices
    sizes: Indices

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Bytes:
        start = int(self.starts[index])
        return self.buffer[start : start + int(self.sizes[index])]

    def matrix(self) -> Bytes | None:
        """All entries as the rows of one view, if they are evenly spaced.

        A row is as long as the longest entry; what follows a shorter one is arbitrary.
        """
        if not len(self):
            return None
        first, width = int(self.starts[0]), int(self.sizes.max())
        pitch = int(self.starts[1]) - first if len(self) > 1 else width
        if pitch < width or np.count_nonzero(self.starts[1:] - self.starts[:-1] != pitch):
            return None
        if int(self.starts[-1]) + width > len(self.buffer):
            return None
        return np.ndarray((len(self), width), np.uint8, self.buffer, first, (pitch, 1))


def lay_out(sizes: Indices) -> tuple[Indices, int]:
    """Return where entries of these sizes go in a buffer, and the buffer's length.

    Entries of nearly one size are evenly spaced, so that a decoder can treat them as one array.
    """
    if not len(sizes):
        return sizes, 0
    pitch = int(sizes.max())
    total = int(sizes.sum())
    if pitch * len(sizes) <= total + total // 8 + 16 * len(sizes):
        return np.arange(len(sizes), dtype=np.int64) * pitch, pitch * len(sizes)
    return np.cumsum(sizes) - sizes, total


def fetch(source: Source, entries: Indices | Sequence[int]) -> RecordBytes:
    """Read on the calling thread: for opening and inspecting a dataset, not for serving it."""
    wanted = np.asarray(entries, dtype=np.int64)
    sizes = source.sizes(wanted)
    if sizes.max(initial=0) > LARGEST_FETCH:
        key = os.fsdecode(source.keys(wanted[[sizes.argmax()]])[0])
        raise DatasetError(
            f"{key} has {sizes.max():,} bytes, which is too large for a record, since each is "
            "read whole. Cut it into smaller files, or move it out of the dataset"
        )
    starts, length = lay_out(sizes)
    buffer = np.empty(length, np.uint8)
    source.read(wanted, buffer, starts)
    return RecordBytes(buffer, starts, sizes)


def evenly_spaced(length: int, count: int) -> Indices:
    """At most `count` numbers below `length`, evenly spaced, with the first and the last."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(np.int64)
