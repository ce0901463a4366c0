"""Whole files as entries: those of a folder, or those that a list names."""

import hashlib
import json
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dataserver import native
from dataserver.native.reads import modified_at, state_of
from dataserver.sources.base import Progress, evenly_spaced
from dataserver.sources.changes import outlast_tick
from dataserver.sources.index import Chunk, Index, IndexedSource, Metadata, Strings, load_index
from dataserver.sources.readahead import will_need_file
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.errors import DataChangedError

CHECKED_AT_OPEN = 100_000
_SAMPLED = 1000
_CHECKED_AT_ONCE = 8192
_CHECKING_THREADS = 8  # on a network file system, each file costs a round trip
_MISSING = -1
_INDEX_VERSION = 2


class Listing:
    """Collects a source's files as they are found. Names are relative to `base`, or absolute."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self.names: list[bytes] = []
        self.columns: dict[str, Array] = {}  # such as labels; stored and fingerprinted
        self.metadata: Metadata = {}  # stored, but not fingerprinted
        self._sizes, self._times = array("q"), array("q")
        # Reads check only the modification time, so a chmod or a new link does not end an epoch.
        self._modified = array("q")
        self._watched: list[bytes] = []
        self._watched_times = array("q")
        self._scan: Callable[[], Iterable[Chunk]] = list
        self.streamed: Sequence[str] | None = None

    def stream(self, scan: Callable[[], Iterable[Chunk]], columns: Sequence[str]) -> None:
        """Take the files from `scan` while the index is written, so that memory need not hold all.

        Its chunks have `keys`, `sizes`, `times` and `modified`. `columns` are fingerprinted too.
        """
        self._scan, self.streamed = scan, columns

    def chunks(self) -> Iterator[Chunk]:
        yield from self._scan()
        yield self.chunk()

    def add(self, name: str, status: os.stat_result) -> None:
        self.names.append(os.fsencode(name))
        size, modified, changed = state_of(status)
        self._sizes.append(size)
        self._modified.append(modified)
        self._times.append(changed)

    def watch(self, path: str | Path) -> None:
        """Call before reading a folder or list: any later change to it outdates the listing."""
        name = os.fsencode(path)
        outlast_tick(_time_of(name))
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
        names = [b"\0".join([b"", *self.names])]
        return _identity_of(lambda: names, [(x, y, [y]) for x, y in self.columns.items()])


def _identity_of(
    names: Callable[[], Iterable[bytes]], columns: Iterable[tuple[str, Array, Iterable[Array]]]
) -> bytes:
    """`names` gives blocks in which a NUL leads each name. A column comes whole and in blocks."""
    shared = None  # the NUL, and the folder that all the names start with
    for block in names():
        if shared is None:
            shared = b"\0" + block[1:].partition(b"\0")[0] + b"/"
        while block.count(shared) < block.count(b"\0"):
            shared = shared[: shared.rfind(b"/", 0, -1) + 1] or b"\0"
    digest = hashlib.sha256()
    for number, block in enumerate(names()):
        digest.update(block.replace(shared or b"\0", b"\0")[not number :])
    for name, values, blocks in columns:
        digest.update(json.dumps([name, values.dtype.str, values.shape]).encode())
        for part in blocks:
            digest.update(part.tobytes())
    return digest.digest()


class FilesSource(IndexedSource):
    """A source with one file for each entry. It holds no descriptor between reads.

    Every read checks the file's size and modification time against the index. `fill` must list at
    least one file, and runs only if there is no current index for `path`, `base` and `variant`.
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
        if index is None or self._differs(index, _checked_at_open(index.count("sizes")), None):
            self._listing = Listing(base)
            fill(self._listing)
            index = self._build(name, stamp, self._listing.chunks, progress)
            del self._listing
        self._adopt(index)
        self._were_read = np.zeros(len(self), bool)

    def _metadata(self, progress: Progress) -> Metadata:
        self._were_read = np.zeros(len(self), bool)
        return super()._metadata(progress) | self._listing.metadata

    def _identity(self) -> bytes:
        if (streamed := self._listing.streamed) is None:
            return self._listing.identity()
        columns = [(x, self.index.whole(x), self.index.blocks(x)) for x in streamed]
        return _identity_of(self._name_blocks, columns)

    def _name_blocks(self) -> Iterator[bytes]:
        rest = b"\0"
        for block in self.index.blocks("keys"):
            whole, _, last = (rest + block.tobytes()).rpartition(b"\0")
            rest = b"\0" + last
            if whole:
                yield whole

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        names, name_starts, _ = self.index.locate("keys", entries)
        self._were_read[entries] = True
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
        return self._differs(self.index, evenly_spaced(len(self), _SAMPLED), _SAMPLED)

    def outdated(self, progress: Progress) -> bool:
        # Reading a file checks it, but a cache can serve any file that has been read before.
        files = self._were_read.copy()
        files[_checked_at_open(len(files))] = True
        return self._check(np.flatnonzero(files), progress)

    def outdated_if_uncached(self, progress: Progress) -> bool:
        return self._check(_checked_at_open(len(self)), progress)

    def _check(self, files: Indices, progress: Progress) -> bool:
        if differs := self._differs(self.index, files, None, progress):
            self.index.discard()  # the next source checks fewer files, and might accept it
        return differs

    def _differs(
        self,
        index: Index,
        files: Indices,
        most_watched: int | None,
        progress: Progress | None = None,
    ) -> bool:
        if index.discarded:
            return True
        watched = index.count("watched_times")
        some_watched = evenly_spaced(watched, most_watched or watched)
        try:
            times = [_time_of(name) for name in index.strings("watched", some_watched)]
            if times != index.take("watched_times", some_watched).tolist():
                return True
            folder = os.open(self.base, os.O_RDONLY | os.O_DIRECTORY)
            try:
                replaced = os.fstat(folder).st_ino != self._base_inode
                return replaced or _any_changed(folder, index, files, progress)
            finally:
                os.close(folder)
        except (OSError, DataChangedError):
            return True

    def close(self) -> None:
        """There is nothing to release."""


def _checked_at_open(count: int) -> Indices:
    return evenly_spaced(count, count if count <= CHECKED_AT_OPEN else _SAMPLED)


def _any_changed(folder: int, index: Index, files: Indices, progress: Progress | None) -> bool:
    def differs(first: int) -> bool:
        some = files[first : first + _CHECKED_AT_ONCE]
        names, name_starts, _ = index.locate("keys", some)
        expected = [index.take(column, some) for column in ("sizes", "modified", "times")]
        return not np.array_equal(native.stat_files(folder, names, name_starts).T, expected)

    if len(files) <= _CHECKED_AT_ONCE:
        return differs(0)
    firsts = range(0, len(files), _CHECKED_AT_ONCE)
    threads = ThreadPoolExecutor(_CHECKING_THREADS, "dataserver-checker")
    try:
        for first, found in zip(firsts, threads.map(differs, firsts), strict=True):
            if found:
                return True
            if progress:
                progress("checking files", first, len(files))
    finally:
        threads.shutdown(cancel_futures=True)
    return False


def _time(status: os.stat_result) -> int:
    """Return the later of mtime and ctime, since archives and copies restore the mtime."""
    return min(max(status.st_mtime_ns, status.st_ctime_ns), 2**63 - 1)


def _time_of(path: bytes) -> int:
    try:
        return _time(os.stat(path))
    except OSError:
        return _MISSING
