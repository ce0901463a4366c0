"""The workers that may run a program: a loader's own if it brings Python, or the common ones."""

import os
import time
import weakref
from typing import TYPE_CHECKING

from dataserver_client.common import shm_pickle
from dataserver_client.usercode.modules import is_library_folder
from dataserver_client.usercode.snapshot import Snapshot

if TYPE_CHECKING:
    from dataserver.engine.pool import Worker

_LINGER_S = 1.0  # a loader connects afresh after an error, and to change its seed or rank


class SnapshotFile:
    """A trainer's snapshot as workers get it, and what it takes to start those."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.token = f"{snapshot.token} {snapshot.libraries.process_group}"
        self.environment = snapshot.environment
        self.library_path = tuple(filter(is_library_folder, snapshot.search))
        self.preload = snapshot.libraries.preload
        self.descriptor = shm_pickle.dump(snapshot)
        weakref.finalize(self, os.close, self.descriptor)


class WorkerGroup:
    def __init__(self, snapshot: SnapshotFile | None) -> None:
        self.snapshot = snapshot
        self.workers: list[Worker] = []
        self.failure: str | None = None  # why none can be started
        self.failed_starts = 0.0
        self.started_at = time.monotonic()
        self.short_since: float | None = None
        self._holders = 0
        self._released_at = 0.0

    def hold(self) -> "WorkerGroup":
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        self._released_at = time.monotonic()

    @property
    def abandoned(self) -> bool:
        unused = not self._holders and time.monotonic() - self._released_at > _LINGER_S
        return unused and self.snapshot is not None
