"""Opens datasets on threads of their own, and keeps them open for the next client."""

import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from dataserver.datasets.base import Dataset
from dataserver.datasets.catalog import open_dataset
from dataserver.engine.calls import Calls
from dataserver.engine.loop import Loop
from dataserver.engine.memory import Counted
from dataserver.engine.pool import WorkerPool
from dataserver.engine.processes import SnapshotFile
from dataserver.engine.recipe import identity_of
from dataserver.sources.base import Source
from dataserver.sources.registry import Opener, Registry
from dataserver_client.errors import DataServerError, DatasetError
from dataserver_client.protocol.messages import Alive
from dataserver_client.spec import DatasetSpec
from dataserver_client.usercode.snapshot import split

log = logging.getLogger("dataserver")

T = TypeVar("T")


class DatasetHandle(Counted):
    """An open dataset. Its sources are closed when the last holder releases it."""

    def __init__(
        self, datasets: "DatasetRegistry", dataset: Dataset, opener: "_ReportingOpener"
    ) -> None:
        self.dataset = dataset
        self.sources = tuple(dict.fromkeys(opener.sources))
        self.remote = any(source.remote for source in self.sources)
        self.identity = identity_of(dataset, self.sources)
        # Workers add warnings here. They are kept for later loaders, which may only hit the cache.
        self.notes: set[str] = set()
        self.holders = 1
        self._datasets = datasets
        self._opener = opener

    def take_snapshot(self) -> SnapshotFile | None:
        """Hand over the opening loader's snapshot, so that a cached dataset does not keep it."""
        snapshot, self._opener.snapshot = self._opener.snapshot, None
        return snapshot

    def _free(self) -> None:
        self._datasets.handles.discard(self)
        self._opener.close()


class DatasetRegistry:
    """Knows every open dataset. Opening runs on a thread, so a slow disk holds up no client."""

    def __init__(self, loop: Loop, pool: WorkerPool, is_cached: Callable[[Source], bool]) -> None:
        self.handles: set[DatasetHandle] = set()
        self.progress: dict[str, Alive] = {}  # The keys name the datasets that are being opened.
        self.calls = Calls(loop, pool)
        self._loop = loop
        self.registry = Registry(is_cached)
        self._kept: dict[str, tuple[DatasetHandle, float]] = {}
        self._unused_since: dict[str, float] = {}

    def open(
        self,
        name: str,
        spec: Callable[[], DatasetSpec],
        then: Callable[[DatasetHandle, DatasetSpec], T],
        on_done: Callable[[DatasetHandle, T], None],
        on_error: Callable[[DataServerError], None],
    ) -> None:
        """Open the dataset again, so that changes on disk show. Unchanged sources are reused.

        `spec` and `then` run on the opening thread. The other callbacks run on the event loop.
        """
        opener = _ReportingOpener(self, name)

        def succeed(handle: DatasetHandle, result: T) -> None:
            same = (x.notes for x in self.handles if x.identity == handle.identity)
            handle.notes = next(same, handle.notes)
            self.handles.add(handle)
            on_done(handle, result)
            handle.release()

        def finish(outcome: Callable[[], None]) -> None:
            self.progress.pop(name, None)
            outcome()

        def run() -> None:
            try:
                settled, snapshot = split(spec())
                opener.snapshot = SnapshotFile(snapshot) if snapshot else None
                handle = DatasetHandle(self, open_dataset(settled, opener), opener)
                outcome = functools.partial(succeed, handle, then(handle, settled))
                handle.sources = tuple(dict.fromkeys(opener.sources))  # `prepare` may open more.
            except Exception as error:
                opener.close()
                outcome = functools.partial(on_error, _as_ours(name, error))
            self._loop.post(functools.partial(finish, outcome))

        threading.Thread(target=run, name="dataserver-opener", daemon=True).start()

    def keep(self, key: str, handle: DatasetHandle, seconds: float) -> None:
        """Hold a dataset, and so its caches, for this long after its last client."""
        before = self._kept.get(key)
        self._kept[key] = handle.hold(), seconds
        self._unused_since.pop(key, None)
        if before:
            before[0].release()

    def sources(self) -> set[Source]:
        return {source for handle in self.handles for source in handle.sources}

    def close(self) -> None:
        for handle in list(self.handles):
            while handle.holders:
                handle.release()

    def tick(self) -> None:
        now = time.monotonic()
        for key, (handle, seconds) in list(self._kept.items()):
            holders = sum(h.holders for h in self.handles if h.identity == handle.identity)
            if holders > 1:
                self._unused_since.pop(key, None)
            elif now - self._unused_since.setdefault(key, now) > seconds:
                del self._kept[key], self._unused_since[key]
                handle.release()


def _as_ours(name: str, error: Exception) -> DataServerError:
    if isinstance(error, DataServerError):
        return type(error)(*error.args)  # The traceback would keep the dataset alive.
    log.error("opening %s failed", name, exc_info=error)
    return DatasetError(f"{name} cannot be opened: {error!r}. The daemon's log has the traceback")


class _ReportingOpener(Opener):
    def __init__(self, datasets: DatasetRegistry, name: str) -> None:
        super().__init__(datasets.registry, self._report)
        self._datasets = datasets
        self._name = name
        self.snapshot: SnapshotFile | None = None

    def _report(self, what: str, done: int, total: int | None) -> None:
        self._datasets.progress[self._name] = Alive(f"{what} {self._name}", done, total)

    def run_in_worker(self, call: Callable[[], T]) -> T:
        self._report("building", 0, None)
        return self._datasets.calls.run(call, self.snapshot)
