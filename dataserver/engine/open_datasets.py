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
from dataserver.engine.groups import SnapshotFile
from dataserver.engine.loop import Loop
from dataserver.engine.pool import WorkerPool
from dataserver.engine.recipe import identity_of
from dataserver.sources.base import Source
from dataserver.sources.registry import Opener, Registry
from dataserver_client.errors import DataServerError, DatasetError
from dataserver_client.protocol.messages import Alive
from dataserver_client.spec import DatasetSpec
from dataserver_client.usercode.snapshot import split

log = logging.getLogger("dataserver")

T = TypeVar("T")


class DatasetHandle:
    """An open dataset. Its sources close when the last holder lets go."""

    def __init__(self, library: "DatasetRegistry", dataset: Dataset, opener: "_Opener") -> None:
        self.dataset = dataset
        self.sources = tuple(dict.fromkeys(opener.sources))
        self.identity = identity_of(dataset, self.sources)
        self.holders = 1
        self._library = library
        self._opener = opener

    def take_snapshot(self) -> SnapshotFile | None:
        """That of the loader which opened it. A dataset that is kept for its cache needs none."""
        snapshot, self._opener.snapshot = self._opener.snapshot, None
        return snapshot

    def hold(self) -> "DatasetHandle":
        self.holders += 1
        return self

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._library.holdings.discard(self)
            self._opener.close()


class DatasetRegistry:
    def __init__(self, loop: Loop, pool: WorkerPool, is_cached: Callable[[Source], bool]) -> None:
        self.holdings: set[DatasetHandle] = set()
        self.progress: dict[str, Alive] = {}  # of the datasets that are being opened
        self.calls = Calls(loop, pool)
        self._loop = loop
        self.registry = Registry(is_cached)
        self._kept: dict[str, tuple[DatasetHandle, float]] = {}
        self._unused_since: dict[str, float] = {}
        loop.ticks.append(self._expire)

    def open(
        self,
        name: str,
        spec: Callable[[], DatasetSpec],
        then: Callable[[DatasetHandle, DatasetSpec], T],
        on_done: Callable[[DatasetHandle, T], None],
        on_error: Callable[[DataServerError], None],
    ) -> None:
        """Open it afresh, so that a change on disk shows. Sources that are unchanged are reused.

        `spec` and `then` run on the opening thread, and the others on the loop.
        """
        opener = _Opener(self, name)

        def succeed(holding: DatasetHandle, result: T) -> None:
            self.holdings.add(holding)
            on_done(holding, result)
            holding.release()

        def finish(outcome: Callable[[], None]) -> None:
            self.progress.pop(name, None)
            outcome()

        def run() -> None:
            try:
                settled, snapshot = split(spec())
                opener.snapshot = SnapshotFile(snapshot) if snapshot else None
                holding = DatasetHandle(self, open_dataset(settled, opener), opener)
                outcome = functools.partial(succeed, holding, then(holding, settled))
            except Exception as error:
                opener.close()
                outcome = functools.partial(on_error, _as_ours(name, error))
            self._loop.post(functools.partial(finish, outcome))

        threading.Thread(target=run, name="dataserver-opener", daemon=True).start()

    def keep(self, key: str, holding: DatasetHandle, seconds: float) -> None:
        """Hold it, and so its caches, for this long after its last client."""
        before = self._kept.get(key)
        self._kept[key] = holding.hold(), seconds
        self._unused_since.pop(key, None)
        if before:
            before[0].release()

    def sources(self) -> set[Source]:
        return {source for holding in self.holdings for source in holding.sources}

    def close(self) -> None:
        for holding in list(self.holdings):
            while holding.holders:
                holding.release()

    def _expire(self) -> None:
        now = time.monotonic()
        for key, (holding, seconds) in list(self._kept.items()):
            holders = sum(h.holders for h in self.holdings if h.identity == holding.identity)
            if holders > 1:
                self._unused_since.pop(key, None)
            elif now - self._unused_since.setdefault(key, now) > seconds:
                del self._kept[key], self._unused_since[key]
                holding.release()


def _as_ours(name: str, error: Exception) -> DataServerError:
    if isinstance(error, DataServerError):
        return type(error)(*error.args)  # without the traceback, whose frames hold the dataset
    log.error("opening %s failed", name, exc_info=error)
    return DatasetError(f"{name} cannot be opened: {error!r}. The daemon's log has the traceback")


class _Opener(Opener):
    def __init__(self, library: DatasetRegistry, name: str) -> None:
        super().__init__(library.registry, self._report)
        self._library = library
        self._name = name
        self.snapshot: SnapshotFile | None = None

    def _report(self, what: str, done: int, total: int | None) -> None:
        self._library.progress[self._name] = Alive(f"{what} {self._name}", done, total)

    def run_in_worker(self, call: Callable[[], T]) -> T:
        self._report("building", 0, None)
        return self._library.calls.run(call, self.snapshot)
