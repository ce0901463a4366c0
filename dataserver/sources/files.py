"""Whole files as entries: those of a folder, or those that a list names."""

import hashlib
import json
import os
import time
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dataserver import native
from dataserver.native.reading import modified_at
from dataserver.sources.advice import will_need_file
from dataserver.sources.base import Progress
from dataserver.sources.index import Chunk, Index, Notes, Strings, load_index
from dataserver.sources.indexed import IndexedSource, spread
from dataserver_client.errors import DataChangedError
from dataserver_client.schema import Array, Bytes, Indices

CHECKED_AT_OPEN = 100_000
_SAMPLED = 1000
_MISSING = -1
_INDEX_VERSION = 2
_CLOCK_TICK_S = 0.02


class Listing:
    """The files of a source, as they are found. Names start at `base`, or are absolute."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self.names: list[bytes] = []
        self.columns: dict[str, Array] = {}  # such as labels: kept, and in the fingerprint
        self.notes: Notes = {}  # kept, but not in the fingerprint
        self._sizes, self._times = array("q"), array("q")
        # Reads check this alone: a chmod or a new hard link must not end a running epoch.
        self._modified = array("q")
        self._watched: list[bytes] = []
        self._watched_times = array("q")

    def add(self, name: str, status: os.stat_result) -> None:
        self.names.append(os.fsencode(name))
        self._sizes.append(status.st_size)
        self._times.append(_time(status))
        self._modified.append(modified_at(status))

    def watch(self, path: str | Path) -> None:
        """Call before reading a folder or list: any later change to it outdates the listing."""
        name = os.fsencode(path)
        if 0 <= time.time() - _time_of(name) / 1e9 < _CLOCK_TICK_S:
            time.sleep(_CLOCK_TICK_S)  # a second change within one tick would leave no trace
        self._watched.append(name)
        self._watched_times.append(_time_of(name))

    def chunk(self) -> Chunk:
        return {
            "keys": Strings.of(self.names),
            "sizes": np.array(self._sizes, np.int64),
            "times": np.array(self._times, np.int64),
            "modified": np.array(self._modified, np.int64),
            "watched": Strings.of(self._watched),
            "watched_times": np.array(self._watched_times, np.int64),
            **self.columns,
        }

    def identity(self) -> bytes:
        """A hash of the names and columns that is the same wherever the files are put."""
        first, last = min(self.names), max(self.names)
        shared = first.rfind(b"/") + 1
        while not last.startswith(first[:shared]):
            shared = first.rfind(b"/", 0, shared - 1) + 1
        digest = hashlib.sha256(b"\0".join(name[shared:] for name in self.names))
        for name, values in self.columns.items():
            digest.update(json.dumps([name, values.dtype.str, values.shape]).encode())
            digest.update(values.tobytes())
        return digest.digest()


class FilesSource(IndexedSource):
    """Holds no descriptor between reads.

    `fill` lists at least one file. It runs only if there is no current index for `path`, `base`
    and `variant`.
    """

    def __init__(
        self,
        path: Path,
        base: Path,
        fill: Callable[[Listing], None],
        progress: Progress,
        variant: Sequence[object] = (),
    ) -> None:
        self.path, self.base = path, base
        self._base_inode = base.stat().st_ino
        name, stamp = ("files", path, base, *variant), (self._base_inode, _INDEX_VERSION)
        index = load_index(name, stamp)
        if index is None or self._differs(index, thorough=True):
            self._listing = Listing(base)
            fill(self._listing)
            index = self._build(name, stamp, lambda: [self._listing.chunk()], progress)
            del self._listing
        self._adopt(index)

    def _notes(self, progress: Progress) -> Notes:
        return super()._notes(progress) | self._listing.notes

    def _identity(self) -> bytes:
        return self._listing.identity()

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        names, name_starts, _ = self.index.locate("keys", entries)
        try:
            folder = os.open(self.base, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed(self.base) from None
        try:
            if os.fstat(folder).st_ino != self._base_inode:
                raise self._changed(self.base)
            sizes, times = self.sizes(entries), self.index.take("modified", entries)
            wrong = native.read_files(folder, names, name_starts, sizes, into, starts, times)
        finally:
            os.close(folder)
        if wrong >= 0:
            raise self._changed(self.base / os.fsdecode(self.keys(entries[wrong : wrong + 1])[0]))

    def verify(self, entries: Indices) -> None:
        expected = zip(self.sizes(entries), self.index.take("modified", entries), strict=True)
        for name, state in zip(self.keys(entries), expected, strict=True):
            path = self.base / os.fsdecode(name)
            try:
                status = path.stat()
            except (FileNotFoundError, NotADirectoryError):
                raise self._changed(path) from None
            if (status.st_size, modified_at(status)) != state:
                raise self._changed(path)

    def advise(self, entries: Indices) -> None:
        base = os.fsencode(self.base)
        for name, size in zip(self.keys(entries), self.sizes(entries).tolist(), strict=True):
            will_need_file(os.path.join(base, name), size)

    def _changed(self, path: Path) -> DataChangedError:
        self.index.discard()
        return DataChangedError(
            f"{path} was changed, replaced or removed while {self.path} was in use; "
            "open the dataset again"
        )

    def changed(self) -> bool:
        return self._differs(self.index, thorough=False)

    def outdated(self) -> bool:
        return self._differs(self.index, thorough=True)

    def _differs(self, index: Index, thorough: bool) -> bool:
        if index.discarded:
            return True
        files, watched = index.count("sizes"), index.count("watched_times")
        some_files = spread(files, files if thorough and files <= CHECKED_AT_OPEN else _SAMPLED)
        some_watched = spread(watched, watched if thorough else _SAMPLED)
        base = os.fsencode(self.base) + b"/"
        try:
            times = [_time_of(name) for name in index.strings("watched", some_watched)]
            if times != index.take("watched_times", some_watched).tolist():
                return True
            for name, size, modified in zip(
                index.strings("keys", some_files),
                index.take("sizes", some_files).tolist(),
                index.take("times", some_files).tolist(),
                strict=True,
            ):
                status = os.stat(name if name.startswith(b"/") else base + name)
                if status.st_size != size or _time(status) != modified:
                    return True
            return self.base.stat().st_ino != self._base_inode
        except (OSError, DataChangedError):
            return True

    def close(self) -> None:
        """There is nothing to release."""


def _time(status: os.stat_result) -> int:
    """The later of a file's two times: archives and copies put the first one back."""
    return min(max(status.st_mtime_ns, status.st_ctime_ns), 2**63 - 1)


def _time_of(path: bytes) -> int:
    try:
        return _time(os.stat(path))
    except OSError:
        return _MISSING
