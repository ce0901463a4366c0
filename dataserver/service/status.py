"""What `dataserver status` shows, as plain data."""

import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

from dataserver import native
from dataserver.engine.engine import Engine
from dataserver.engine.session_stats import SessionStats, combined
from dataserver.service.connection import Connection
from dataserver.sources.remote.fetcher import FETCHER

_TOGETHER_S = 2.0  # Sessions that were last active within this of each other ran together.


class ServerStats:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started = time.monotonic()
        self._retired: Counter[str] = Counter()
        self._lately_retired: deque[SessionStats] = deque(maxlen=64)

    def retire(self, stats: SessionStats) -> None:
        self._retired.update(stats.totals)
        if stats.totals["batches"]:
            self._lately_retired.append(stats)

    def status(
        self,
        endpoints: list[str],
        datasets: Mapping[str, Mapping[str, object]],
        connections: Iterable[Connection],
    ) -> dict[str, Any]:
        engine, shared = self._engine, self._engine.shared
        live = [session.stats for session in self._engine.sessions]
        all_stats = [*live, *self._lately_retired]
        active_at = max((stats.active_at for stats in all_stats), default=0.0)
        lately = [stats for stats in all_stats if stats.active_at > active_at - _TOGETHER_S]
        totals = self._retired.copy()
        for stats in live:
            totals.update(stats.totals)
        idle_s = time.monotonic() - max(active_at, self._started)
        return {
            "pid": os.getpid(),
            "endpoints": endpoints,
            "uptime_s": time.monotonic() - self._started,
            "idle_s": idle_s,
            "native": native.MODE,
            "datasets": datasets,
            "sources": self._sources(),
            "clients": [_client(connection) for connection in connections],
            "workers": {
                "limit": engine.settings.workers,
                "pids": [worker.process.pid for worker in engine.pool.workers],
                "running": len(engine.pool.workers),
                "replaced": engine.pool.replaced,
                "failure": engine.pool.failure,
            },
            "memory": {"budget": engine.budget.total, **engine.budget.used},
            "caches": {
                **engine.cache.report(),
                "shared": {
                    "bytes": engine.budget.used["shared"],
                    "hits": shared["hits"],
                    "hit_rate": shared["hits"] / shared["lookups"] if shared["lookups"] else None,
                },
            },
            "remote": {
                "bytes_fetched": FETCHER.fetched,
                "bytes_ahead": FETCHER.ahead,
                "held": FETCHER.held,
                "window": FETCHER.window,
            },
            "totals": dict(totals),
            **combined(lately),
        }

    def _sources(self) -> list[dict[str, Any]]:
        engine = self._engine
        return [
            {
                "path": str(source.path),
                "reader_threads": reader.threads if reader else 0,
                "bytes_read": reader.bytes_read if reader else 0,
            }
            for source in sorted(engine.datasets.sources(), key=lambda source: str(source.path))
            for reader in [engine.readers.get(source)]
        ]


def for_guest(status: Mapping[str, Any], user: str, endpoint: str) -> dict[str, Any]:
    """Return the status for another user: the same keys, but no path, process or other user."""
    workers = status["workers"]
    return {
        **status,
        "pid": None,
        "endpoints": [endpoint],
        "datasets": {
            name: {key: row[key] for key in ("state", "format", "records") if key in row}
            for name, row in status["datasets"].items()
        },
        "sources": [],
        "clients": [row for row in status["clients"] if row["user"] == user],
        "workers": {**workers, "pids": [], "failure": workers["failure"] and "see its log"},
    }


def _client(connection: Connection) -> dict[str, Any]:
    session = connection.session
    return {
        "dataset": connection.opening.dataset,
        "user": connection.user,
        "pid": connection.peer.pid if connection.peer else None,
        "transport": "shared memory" if connection.peer else "frames",
        "memory": session.slots.size if session else 0,
        **combined([session.stats] if session else []),
    }
