"""Reads an LMDB as a plain file, with no lock, no memory map and no library."""

import os
from collections.abc import Iterator
from pathlib import Path

from dataserver import native
from dataserver.sources.base import Progress
from dataserver.sources.changes import change_times, file_state
from dataserver.sources.index import Chunk, load_index
from dataserver.sources.key_value import KeyValueSource
from dataserver.sources.lmdb_tree import LmdbTree, has_magic
from dataserver.sources.readahead import will_need_ranges
from dataserver.sources.registry import Opener
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DatasetError


def open_lmdb(path: Path, opener: Opener) -> "LmdbSource | None":
    """The source for an LMDB's folder or data file, or None if `path` is neither."""
    file = path / "data.mdb" if path.is_dir() else path
    if not file.is_file():
        if file != path and (os.path.lexists(file) or (path / "lock.mdb").exists()):
            raise DatasetError(f"the LMDB {path} is missing its data.mdb; copy it again")
        return None
    if file.suffix not in (".mdb", ".lmdb"):
        with file.open("rb") as content:
            if not has_magic(content.read(32)):
                return None
    return opener.open(file, lambda: LmdbSource(file.resolve(), opener.progress), "lmdb")


class LmdbSource(KeyValueSource):
    """Reads values at the offsets in its index, and raises if the file has had a commit since."""

    storage = "LMDB"

    def __init__(self, file: Path, progress: Progress) -> None:
        self.path = file.parent if file.name == "data.mdb" else file
        self._file = os.fspath(file)
        self._fd = os.open(file, os.O_RDONLY)
        try:
            status = os.fstat(self._fd)
            self._tree = LmdbTree(self._fd, self.path)
            self._state = file_state(status), self._tree.opened_state
            self._change_time = status.st_ctime_ns
            if not self._tree.entries:
                raise self._empty()
            name, stamp = ("lmdb", file), (self._state, status.st_ctime_ns)
            index = load_index(name, stamp)
            self._adopt(index or self._build(name, stamp, lambda: self._scan(progress), progress))
        except BaseException:
            self.close()
            raise

    def _scan(self, progress: Progress) -> Iterator[Chunk]:
        done = 0
        try:
            for count, chunk in self._tree.scan():
                done += count
                progress("indexing", done, self._tree.entries)
                yield chunk
        except DatasetError:
            self._require_unchanged()  # a write in progress looks like damage
            raise

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        offsets = self.index.take("offsets", entries)
        try:
            native.gather(self._fd, offsets, self.sizes(entries), into, starts)
        except EOFError:
            raise self._changed() from None
        self._require_unchanged()

    def advise(self, entries: Indices) -> None:
        will_need_ranges(self._fd, self.index.take("offsets", entries), self.sizes(entries))

    def changed(self) -> bool:
        try:
            self._require_unchanged()
        except (DatasetError, OSError):
            return True
        return self.index.discarded

    def outdated(self, progress: Progress) -> bool:
        return self.changed() or change_times([self._file]) != [self._change_time]

    def _require_unchanged(self) -> None:
        try:
            status = os.stat(self._file)
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed() from None
        # A writer that maps the file need not change its mtime, but it does commit.
        if (file_state(status), self._tree.state()) != self._state:
            raise self._changed()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
