"""Notices that a file has changed since it was opened.

Its size and times show most changes, but a write through a memory map moves the modification time
only at the first write to a clean page. So a file's dirty pages are flushed before it is read,
after which any write shows. A file system in memory has no clean pages, and others may behave in
any way, so on those a sample of the content is compared as well.
"""

import functools
import hashlib
import itertools
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from dataserver import native
from dataserver.sources.base import evenly_spaced
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DataChangedError

_CLOCK_TICK_S = 0.02
_FLUSH_IS_ENOUGH = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "nfs", "nfs4", "xfs"}
_IN_MEMORY = {"hugetlbfs", "ramfs", "tmpfs"}
_WINDOW_BYTES = 64
_WINDOWS = 256
_PARTS = 32  # each read compares one of this many parts of the windows
# Older files are not flushed: the kernel has done so, and asking costs 2 ms even for a clean file.
_CLEAN_AFTER_S = 3600.0
_SEARCH_S = 1.0


def file_state(status: os.stat_result) -> tuple[int, int, int]:
    """What differs once a file has been written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def opened(path: Path | bytes) -> Iterator[int]:
    # Without O_NONBLOCK, a FIFO put in the file's place would wait for a writer.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        yield fd
    finally:
        os.close(fd)


def outlast_tick(time_ns: int) -> None:
    """Wait if a file changed within this clock tick, since a second change would not show."""
    if 0 <= time.time() - time_ns / 1e9 < _CLOCK_TICK_S:
        time.sleep(_CLOCK_TICK_S)


def change_times(files: Iterable[str | Path]) -> list[int] | None:
    """Return ctimes, which show an edit that restored size and mtime, or None if one is gone."""
    try:
        return [os.stat(file).st_ctime_ns for file in files]
    except OSError:
        return None


class FileStamp:
    """A file as it was at one moment. Make it before reading the file.

    Watching for writes through a memory map costs too much for each of thousands of files.
    """

    def __init__(self, path: Path, watch_maps: bool = True) -> None:
        self.path = path
        status = path.stat()
        self.size = status.st_size
        self._state = file_state(status)
        self._change_time = status.st_ctime_ns  # a copy can restore the mtime, but not this
        self._sample = guard_against_maps(path, status) if watch_maps else None
        self.version: tuple[object, ...] = (*self._state, self._change_time)
        if self._sample:
            self.version += (self._sample.digest(),)

    def changed(self, thorough: bool = False) -> bool:
        try:
            status = self.path.stat()
            if file_state(status) != self._state:
                return True
            if thorough and status.st_ctime_ns != self._change_time:
                return True
            return self._sample is not None and self._sample.differs(thorough)
        except (EOFError, FileNotFoundError, NotADirectoryError):
            return True

    def require_unchanged(self) -> None:
        if self.changed():
            raise changed_error(self.path)


class ContentSample:
    """Small windows, spread evenly over a file."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._width = min(size, _WINDOW_BYTES)
        self._offsets = evenly_spaced(size - self._width + 1, _WINDOWS)
        self._content = self._read(self._offsets)
        self._calls = itertools.count()

    def digest(self) -> str:
        return hashlib.sha256(self._content.data).hexdigest()

    def differs(self, thorough: bool) -> bool:
        """Compare all windows if `thorough`, and otherwise a different part at each call."""
        part = slice(None) if thorough else slice(next(self._calls) % _PARTS, None, _PARTS)
        return self._read(self._offsets[part]).tobytes() != self._content[part].tobytes()

    def _read(self, offsets: Indices) -> Bytes:
        content = np.empty((len(offsets), self._width), np.uint8)
        sizes, starts = np.full(len(offsets), self._width), np.arange(len(offsets)) * self._width
        with opened(self._path) as fd:
            native.gather(fd, offsets, sizes, content.reshape(-1), starts)
        return content


def guard_against_maps(path: Path, status: os.stat_result) -> ContentSample | None:
    """Flush the file so that later writes move its mtime. If unsure of that, return a sample."""
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        return None
    outlast_tick(status.st_mtime_ns)
    with suppress(OSError):
        if time.time() - status.st_ctime < _CLEAN_AFTER_S:
            with opened(path) as fd:
                getattr(os, "fdatasync", os.fsync)(fd)  # it needs no write access
        if _file_system(status.st_dev) in _FLUSH_IS_ENOUGH:
            return None
    try:
        return ContentSample(path, status.st_size)
    except EOFError:  # it has shrunk, which its size shows
        return None


def unwatched_writers(paths: Iterable[Path]) -> dict[Path, int]:
    """Find the files in memory that a process has mapped for writing, with that process's id."""
    wanted = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            if _file_system(device := status.st_dev) in _IN_MEMORY:
                wanted[b"%02x:%02x %d" % (os.major(device), os.minor(device), status.st_ino)] = path
    found, deadline = {}, time.monotonic() + _SEARCH_S
    for process in reversed(_processes()) if wanted else ():
        with suppress(OSError):
            for line in Path(f"/proc/{process}/maps").read_bytes().split(b"\n"):
                if b" rw-s " in line and (file := b" ".join(line.split()[3:5])) in wanted:
                    found[wanted[file]] = process
        if time.monotonic() > deadline:
            break
    return found


def _processes() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())


@functools.cache
def _file_system(device: int) -> str | None:
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        for line in mounts:
            if line.split()[2] == number:
                return os.fsdecode(line.partition(b" - ")[2].split()[0])
    return None


def changed_error(what: object) -> DataChangedError:
    return DataChangedError(
        f"{what} was changed, replaced or removed while in use; "
        "wait until nothing writes to it, then open it again"
    )
