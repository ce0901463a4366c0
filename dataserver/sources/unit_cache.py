"""Keeps units unpacked for as long as there is room. A unit is data that allows no seeking."""

import io
import itertools
import logging
import os
import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from dataserver import native
from dataserver.sources.extents import MemoryStore
from dataserver.sources.scratch import Scratch
from dataserver_client.common.checks import byte_text
from dataserver_client.common.folders import cache_folder
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DatasetError

log = logging.getLogger("dataserver")

Piece: TypeAlias = bytes | memoryview

_DISK_BYTES = 64 << 30
_MEMORY_BYTES = 128 << 20
_SMALL_BYTES = 1 << 20  # Smaller units stay in memory while there is room.
_OVERHEAD_BYTES = 512
_ALWAYS_ALLOWED_BYTES = 256 << 20
_MOST_EXPANSION = 200
_THREADS = 4


def unpacked_limit(packed_bytes: int) -> int:
    """Return the most bytes that this many packed bytes may unpack to."""
    return max(_ALWAYS_ALLOWED_BYTES, _MOST_EXPANSION * packed_bytes)


class Unit(NamedTuple):
    owner: Hashable
    number: Hashable
    name: str  # for messages
    most_bytes: int
    unpack: Callable[[], Iterable[Piece]]


class UnitCache:
    """It is thread-safe, unpacks a unit once for all readers, and drops the least recently used.

    Large units are files in a scratch folder, so the system decides how many stay in memory.
    """

    def __init__(self, disk_bytes: int = _DISK_BYTES, memory_bytes: int = _MEMORY_BYTES) -> None:
        self.unpacked = 0  # how many times a unit was unpacked
        self._disk_bytes, self._memory_bytes = disk_bytes, memory_bytes
        self._lock = threading.Lock()
        self._kept: OrderedDict[Hashable, tuple[Hashable, bytes | Path, int]] = OrderedDict()
        self._under_way: dict[Hashable, Future[None]] = {}
        self._announced: dict[Hashable, Future[None]] = {}
        self._owners: set[Hashable] = set()
        self._in_memory = self._on_disk = self._disk_limit = 0
        self._was_full = False
        self._scratch: Scratch | None = None
        self._names = itertools.count()
        self._threads = ThreadPoolExecutor(_THREADS, "dataserver-unpacker")

    @property
    def size(self) -> int:
        return self._in_memory + self._on_disk

    def join(self, owner: Hashable) -> None:
        with self._lock:
            self._owners.add(owner)

    def leave(self, owner: Hashable) -> None:
        """Drop the owner's units, and stop unpacking them."""
        with self._lock:
            self._owners.discard(owner)
            for key in [key for key, (own, _, _) in self._kept.items() if own == owner]:
                self._drop(key)
            if self._scratch and not self._owners:
                self._scratch.close()
                self._scratch = None

    def holds(self, unit: Unit) -> bool:
        return unit[:2] in self._kept

    def open(self, unit: Unit) -> BinaryIO:
        """Return the unpacked bytes, which stay readable even if they leave the cache."""
        key = unit[:2]
        while True:
            with self._lock:
                if key in self._kept:
                    with suppress(FileNotFoundError):  # The user may empty the cache folder.
                        return self._open(key)
                    self._drop(key)
                if (other := self._under_way.get(key)) is None:
                    own = self._under_way[key] = Future()
                    break
            other.result()
        try:
            content, size = self._unpack(unit)
            with self._lock:
                self._kept[key] = unit.owner, content, size
                self.unpacked += 1
                self._count(content, size)
                file = self._open(key)
                if unit.owner not in self._owners:
                    self._drop(key)
                self._make_room(0)
                return file
        finally:
            with self._lock:
                del self._under_way[key]
            own.set_result(None)  # After a failure, each waiting thread tries again.

    def gather(
        self, unit: Unit, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices
    ) -> None:
        with self.open(unit) as file:
            if (offsets + sizes).max() > file.seek(0, os.SEEK_END):
                raise DatasetError(f"{unit.name} unpacks to too few bytes; fetch it again")
            if isinstance(file, io.BytesIO):
                content = np.frombuffer(file.getvalue(), np.uint8)
                MemoryStore(content).gather(offsets, sizes, into, starts)
            else:
                native.gather(file.fileno(), offsets, sizes, into, starts)

    def announce(self, unit: Unit) -> None:
        """Unpack a unit in the background. A later read reports any error."""
        key = unit[:2]

        def unpack() -> None:
            with suppress(Exception):
                if unit.owner in self._owners:
                    self.open(unit).close()
            with self._lock:
                del self._announced[key]

        with self._lock, suppress(RuntimeError):  # The system may allow no more threads.
            if key in self._kept:
                self._kept.move_to_end(key)
            elif key not in self._announced and key not in self._under_way:
                self._announced[key] = self._threads.submit(unpack)

    def _unpack(self, unit: Unit) -> tuple[bytes | Path, int]:
        held: list[bytes] = []
        size, path, file = 0, None, None
        small = min(_SMALL_BYTES, self._memory_bytes - self._in_memory)
        with ExitStack() as undo:
            for piece in unit.unpack():
                size += memoryview(piece).nbytes
                if size > unit.most_bytes:
                    raise DatasetError(
                        f"{unit.name} unpacks to more than {byte_text(unit.most_bytes)}, which is "
                        "the limit for a file of its size. If you trust it, store it uncompressed"
                    )
                if unit.owner not in self._owners or not threading.main_thread().is_alive():
                    raise DatasetError(f"{unit.name} was closed while it was being unpacked")
                if file is None and size <= small:
                    held.append(bytes(piece))
                    continue
                try:
                    if file is None:
                        path = self._new_path()
                        undo.callback(path.unlink, missing_ok=True)
                        file = undo.enter_context(path.open("wb", buffering=0))
                        piece = b"".join([*held, piece])
                    self._append(file, piece, size)
                except OSError as error:
                    raise DatasetError(
                        f"{unit.name} must be unpacked to be served, which failed: {error}. Set "
                        "DATASERVER_CACHE_DIR to a folder with room, or store it uncompressed"
                    ) from None
            undo.pop_all()
        if file is None or path is None:
            return b"".join(held), size + _OVERHEAD_BYTES
        file.close()
        return path, size

    def _append(self, file: BinaryIO, piece: Piece, size: int) -> None:
        if size > self._disk_limit:
            raise OSError(f"there is room for only {byte_text(self._disk_limit)}")
        with self._lock:
            self._make_room(size)
        rest = memoryview(piece).cast("B")
        while rest:
            rest = rest[file.write(rest) :]

    def _new_path(self) -> Path:
        with self._lock:
            if self._scratch is None or not self._scratch.path.exists():
                if self._scratch:
                    self._scratch.close()
                try:
                    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                    self._scratch = Scratch(cache_folder())
                except OSError:
                    self._scratch = Scratch(Path(tempfile.gettempdir()))
                free = shutil.disk_usage(self._scratch.path).free
                self._disk_limit = min(self._disk_bytes, free // 2)
            return self._scratch.path / str(next(self._names))

    # The methods below need the lock.

    def _open(self, key: Hashable) -> BinaryIO:
        self._kept.move_to_end(key)
        content = self._kept[key][1]
        return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")

    def _make_room(self, size: int) -> None:
        while self._kept and self._on_disk and self._on_disk + size > self._disk_limit:
            self._drop(next(iter(self._kept)))
            if not self._was_full:
                self._was_full = True
                log.warning(
                    "the unpacked shards fill the %s that is available for them, so some will be "
                    'unpacked again. shuffle=True is then slow; use shuffle="blocks"',
                    byte_text(self._disk_limit),
                )

    def _drop(self, key: Hashable) -> None:
        _, content, size = self._kept.pop(key)
        self._count(content, -size)
        if isinstance(content, Path):
            content.unlink(missing_ok=True)

    def _count(self, content: bytes | Path, size: int) -> None:
        if isinstance(content, Path):
            self._on_disk += size
        else:
            self._in_memory += size


UNITS = UnitCache()  # All the sources of a process share it.
