"""Stops the caches from growing when the host or a cgroup is short of memory.

Each embedded daemon notes the size of its caches in a file that it keeps locked. Together they
fill at most half of any limit that they share, and none takes the last of what is free.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dataserver.engine import machine
from dataserver.engine.memory import Budget
from dataserver_client.connection.endpoints import cache_note_path

_NOTE_BYTES = 1024  # All notes have this size, so one write replaces a note.
_LEAST_PARTS = 4  # Daemons of other users or containers leave no note here.


class _Note(NamedTuple):
    size: int
    limits: list[str]


class CacheLimit:
    """Sets the budget's `cache_limit`. Call `update` at every tick."""

    def __init__(self, budget: Budget, socket_path: str) -> None:
        self._budget = budget
        self._path = Path(cache_note_path(socket_path, os.urandom(4).hex()))
        self._descriptor: int | None = None
        self._written = b""
        self.update()

    def update(self) -> None:
        budget, limits = self._budget, machine.memory_limits()
        own = budget.cached + budget.used["shared"]
        with contextlib.suppress(OSError):  # Without notes, free memory still sets a limit.
            self._write(_Note(own, [limit.name for limit in limits]))
        others = list(self._read_others())
        rooms = []
        for limit in limits:
            held = own + sum(note.size for note in others if limit.name in note.limits)
            for_caches = max(limit.size // 2, budget.total * 3 // 4)
            reserve = max(limit.size // 10, min(limit.size // 4, 1 << 30))
            rooms.append(min(for_caches - held, limit.free - reserve))
        # All daemons may see the same room at once, so each takes only a part until the next tick.
        budget.cache_limit = own + min(rooms) // max(_LEAST_PARTS, 2 * len(others) + 2)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor, self._written = None, b""

    def _write(self, note: _Note) -> None:
        if self._descriptor is not None and not os.fstat(self._descriptor).st_nlink:
            self.close()
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                self.close()
                raise
        content = json.dumps(note).encode().ljust(_NOTE_BYTES)
        if content != self._written:
            os.pwrite(self._descriptor, content, 0)
            self._written = content

    def _read_others(self) -> Iterator[_Note]:
        paths: set[Path] = set()
        with contextlib.suppress(OSError):
            paths = set(self._path.parent.glob(cache_note_path("*", "*"))) - {self._path}
        for path in paths:
            with contextlib.suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield _Note(*json.load(file))
                else:
                    path.unlink()  # Its daemon was killed, or will write it again.
