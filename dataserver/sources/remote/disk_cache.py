"""Keeps pages of remote objects on disk, for later epochs and for other jobs.

A file holds some pages of one segment of one version of an object: a table with each page's place
and CRC, and then the pages in the order in which they came. No page is used unless its CRC is
right, and the CRC covers the file's name and the page's number. So readers need no lock, nothing
is synced, and a kill or a power cut loses only the pages that were being written. Writers take
turns by locking the file that counts the bytes in use.
"""

import fcntl
import logging
import os
import struct
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from dataserver_client.common.schema import Bytes

log = logging.getLogger("dataserver")

_VERSION = 1  # It is part of each name, so files of another layout are never read.
PAGE = 32 << 10
_SEGMENT_PAGES = 256
_ENTRY = struct.Struct("<II")  # A page's offset in the file, or 0, and its CRC.
_COUNT = struct.Struct("<qq")  # The bytes in use, and their complement as a check.
_DISK_BLOCK = 4096
# This leaves room for a checkpoint. A small disk keeps a twentieth of its size free.
_LEFT_FREE = 1 << 30
_LOCK_WAIT_S = 2.0
_PAUSE_S = 30.0  # Nothing is written for this long after the cache or the disk was full.


class DiskCache:
    """The cache is thread-safe, and never raises an error: any failure counts as a miss.

    To make room it removes the files that were used longest ago, but never those of objects that
    this process has open. An epoch reads each page once, so replacing one by another gains nothing.
    """

    _all: ClassVar["weakref.WeakSet[DiskCache]"] = weakref.WeakSet()
    _writing: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.in_use: set[str] = set()  # These are the identities of the dataset's objects.
        self._paused_until = 0.0
        self._warned = False
        with self._writing:
            self._all.add(self)

    @property
    def accepts(self) -> bool:
        return time.monotonic() >= self._paused_until

    def read(self, identity: str, size: int, start: int, into: Bytes) -> tuple[int, int] | None:
        """Fill `into` from `start` of an object. Return the range that spans what is missing."""
        stop, missing = start + len(into), []
        for name, pages in _segments(identity, start, stop):
            found: set[int] = set()
            with suppress(OSError), _descriptor(self._path(name), os.O_RDONLY) as fd:
                for page, content in self._pages(fd, name, pages, size):
                    low, high = max(start, page * PAGE), min(stop, (page + 1) * PAGE)
                    into.data[low - start : high - start] = content[low % PAGE :][: high - low]
                    found.add(page)
                os.utime(fd)
            missing += [page for page in pages if page not in found]
        return (
            (max(start, missing[0] * PAGE), min(stop, (missing[-1] + 1) * PAGE))
            if missing
            else None
        )

    def _pages(
        self, fd: int, name: str, pages: range, size: int
    ) -> Iterator[tuple[int, memoryview]]:
        for page, (place, crc) in zip(pages, _entries(fd, pages), strict=False):
            if place:
                content = memoryview(os.pread(fd, min(PAGE, size - page * PAGE), place))
                if _crc(name, page, content) != crc:
                    os.unlink(self._path(name))  # The count stays too high until the next scan.
                    return
                yield page, content

    def write(self, identity: str, size: int, start: int, content: Bytes) -> None:
        """Keep whole pages. `start` begins a page, and the content ends one or the object."""
        try:
            for name, pages in _segments(identity, start, start + len(content)):
                parts = {page: content.data[page * PAGE - start :][:PAGE] for page in pages}
                crcs = {page: _crc(name, page, part) for page, part in parts.items()}
                with self._locked() as counter:
                    if counter is not None:
                        self._append(counter, name, pages, size, parts, crcs)
        except OSError as error:
            self._pause(
                f"cannot be written ({error.strerror}); set DATASERVER_CACHE_DIR to move it"
            )

    def _append(
        self,
        counter: int,
        name: str,
        pages: range,
        size: int,
        parts: dict[int, memoryview],
        crcs: dict[int, int],
    ) -> None:
        first = pages[0] - pages[0] % _SEGMENT_PAGES
        table = min(-(-size // PAGE) - first, _SEGMENT_PAGES) * _ENTRY.size
        most = _on_disk(table + sum(map(len, parts.values())))
        used = self._make_room(counter, most)
        if used is None:
            return
        # A kill from here on leaves the count too high, and never too low.
        _write_count(counter, used + most)
        path = self._path(name)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with _descriptor(path, os.O_RDWR | os.O_CREAT) as fd:
            before = os.fstat(fd).st_size
            try:
                end, entries = max(before, table), _entries(fd, pages) if before >= table else []
                entries += [(0, 0)] * (len(pages) - len(entries))
                place, new = end, []
                for number, page in enumerate(pages):
                    if not entries[number][0]:
                        entries[number] = place, crcs[page]
                        new.append(parts[page])
                        place += len(parts[page])
                if new and os.pwritev(fd, new, end) < place - end:
                    os.ftruncate(fd, before)
                    raise OSError(0, "the disk is full")
                packed = b"".join(_ENTRY.pack(*entry) for entry in entries)
                os.pwrite(fd, packed, (pages[0] - first) * _ENTRY.size)
            finally:
                _write_count(counter, used + _on_disk(os.fstat(fd).st_size) - _on_disk(before))

    def _make_room(self, counter: int, needed: int) -> int | None:
        """Return the bytes in use once `needed` more fit, or None if they cannot."""
        disk = os.fstatvfs(counter)
        spare = disk.f_bavail * disk.f_frsize - min(_LEFT_FREE, disk.f_blocks * disk.f_frsize // 20)
        used = _read_count(counter)
        if used is not None and needed <= min(self.limit - used, spare):
            return used
        files = sorted(self._scan())
        used = _DISK_BLOCK + sum(size for _, size, _ in files)
        most = min(self.limit, used + spare)
        if used + needed > most:
            kept = set().union(*(cache.in_use for cache in self._all))
            for _, size, path in files:
                if used + needed <= most * 0.9:  # Each scan makes room for many writes.
                    break
                if os.path.basename(path).partition("-")[0] not in kept or used > self.limit:
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                    used -= size
        _write_count(counter, used)
        if used + needed <= most:
            return used
        self._pause("is at its limit" if most == self.limit else "has filled its disk")
        return None

    def _scan(self) -> Iterator[tuple[int, int, str]]:
        for folder in self.folder.glob("??/"):
            for entry in list(os.scandir(folder)):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    yield status.st_mtime_ns, _on_disk(status.st_size), entry.path

    @contextmanager
    def _locked(self) -> Iterator[int | None]:
        """Yield the counter's descriptor, or None while nothing is to be written."""
        with self._writing:
            if not self.accepts:
                yield None
                return
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _descriptor(self.folder / "used", os.O_RDWR | os.O_CREAT) as fd:
                deadline = time.monotonic() + _LOCK_WAIT_S
                while not _try_lock(fd):
                    if time.monotonic() > deadline:
                        self._pause("is locked by another process")
                        break
                    time.sleep(0.001)
                yield fd if self.accepts else None

    def _pause(self, why: str) -> None:
        self._paused_until = time.monotonic() + _PAUSE_S
        if not self._warned:
            self._warned = True
            log.warning(
                "the disk cache in %s %s. Data that is not cached is downloaded each time",
                self.folder,
                why,
            )

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.{_VERSION}"


def _segments(identity: str, start: int, stop: int) -> Iterator[tuple[str, range]]:
    first, end = start // PAGE, -(-stop // PAGE)
    for segment in range(first // _SEGMENT_PAGES, -(-end // _SEGMENT_PAGES)):
        base = segment * _SEGMENT_PAGES
        yield f"{identity}-{segment}", range(max(first, base), min(end, base + _SEGMENT_PAGES))


def _entries(fd: int, pages: range) -> list[tuple[int, int]]:
    table = os.pread(fd, len(pages) * _ENTRY.size, pages[0] % _SEGMENT_PAGES * _ENTRY.size)
    return list(_ENTRY.iter_unpack(table[: len(table) - len(table) % _ENTRY.size]))


def _crc(name: str, page: int, content: memoryview) -> int:
    return zlib.crc32(content, zlib.crc32(f"{name} {page} {len(content)}".encode()))


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK


def _read_count(fd: int) -> int | None:
    used, check = _COUNT.unpack(os.pread(fd, _COUNT.size, 0).ljust(_COUNT.size, b"\0"))
    return used if used == ~check else None


def _write_count(fd: int, used: int) -> None:
    os.pwrite(fd, _COUNT.pack(used, ~used), 0)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)
