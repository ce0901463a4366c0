"""Keeps one open source for each database, whatever its names and however many read it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVar, cast

from dataserver.sources.base import Progress, Source

S = TypeVar("S", bound=Source)
T = TypeVar("T")


class Registry:
    """The open sources of one process. Each closes when its last Opener does."""

    def __init__(self, is_cached: Callable[[Source], bool] = lambda source: True) -> None:
        self._is_cached = is_cached  # whether a cache may serve its entries without a read
        self._lock = threading.Lock()
        self._opening: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._current: dict[Hashable, Source] = {}
        self._users: Counter[Source] = Counter()
        self._checked_at: dict[Source, float] = {}

    def sources(self) -> list[Source]:
        with self._lock:
            return list(self._users)

    def acquire(self, key: Hashable, build: Callable[[], S], progress: Progress) -> S:
        """Return the open source for `key` if it is current, or else build one."""
        asked_at = time.monotonic()
        with self._lock:
            opening = self._opening[key]
        with opening:
            with self._lock:
                source = self._current.get(key)
                if source is not None:
                    self._users[source] += 1
            if source is not None:
                # Ranks open together, so reuse a check that began after this call did.
                if self._checked_at.get(source, asked_at) > asked_at:
                    return cast(S, source)
                began = time.monotonic()
                try:
                    cached = self._is_cached(source)
                    if not (source.outdated if cached else source.outdated_if_uncached)(progress):
                        self._checked_at[source] = began
                        return cast(S, source)
                except BaseException:
                    self.release(source)
                    raise
                self._checked_at.pop(source, None)
                self.release(source)
            built = build()
            with self._lock:
                self._current[key] = built
                self._users[built] += 1
            return built

    def release(self, source: Source) -> None:
        with self._lock:
            self._users[source] -= 1
            if self._users[source]:
                return
            del self._users[source]
            self._checked_at.pop(source, None)
            self._current = {k: s for k, s in self._current.items() if s is not source}
        source.close()


class Opener:
    """Opens the sources of one dataset, and closes them together."""

    def __init__(self, registry: Registry | None = None, progress: Progress | None = None) -> None:
        self._registry = registry or Registry()
        self.progress: Progress = progress or (lambda what, done, total: None)
        self.sources: list[Source] = []

    def open(self, path: Path, build: Callable[[], S], *variant: Hashable) -> S:
        """The source for the file or folder at `path`, built only if none is open yet.

        `variant` tells apart sources that read one file in different ways.
        """
        status = path.stat()
        return self.open_keyed((status.st_dev, status.st_ino, *variant), build)

    def open_keyed(self, key: Hashable, build: Callable[[], S]) -> S:
        """The source that `key` stands for, built only if none is open yet."""
        source = self._registry.acquire(key, build, self.progress)
        self.sources.append(source)
        return source

    def run_in_worker(self, call: Callable[[], T]) -> T:
        """Run a picklable call that involves a user's Python. A daemon runs it in a worker."""
        return call()

    def close(self) -> None:
        while self.sources:
            self._registry.release(self.sources.pop())

    def __enter__(self) -> "Opener":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
