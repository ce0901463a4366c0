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

_TOGETHER_S = 2.0  # sessions that were last active within this of each other ran together


class ServerStats:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started = time.monotonic()
        self._retired: Counter[str] = Counter()
        self._lately_retired: deque[SessionStats] = deque(maxlen=64)

    def retire(self, gauge: SessionStats) -> None:
        self._retired.update(gauge.totals)
        if gauge.totals["batches"]:
            self._lately_retired.append(gauge)

    def status(
        self,
        endpoints: list[str],
        datasets: Mapping[str, Mapping[str, object]],
        connections: Iterable[Connection],
    ) -> dict[str, Any]:
        resources, shared = self._engine.resources, self._engine.shared
        live = [session.gauge for session in self._engine.turns.sessions()]
        gauges = [*live, *self._lately_retired]
        active_at = max((gauge.active_at for gauge in gauges), default=0.0)
        lately = [gauge for gauge in gauges if gauge.active_at > active_at - _TOGETHER_S]
        totals = self._retired.copy()
        for gauge in live:
            totals.update(gauge.totals)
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
                "limit": resources.settings.workers,
                "pids": [worker.process.pid for worker in resources.pool.workers],
                "running": len(resources.pool.workers),
                "replaced": resources.pool.replaced,
                "failure": resources.pool.failure,
            },
            "memory": {"budget": resources.budget.total, **resources.budget.used},
            "caches": {
                **resources.store.report(),
                "shared": {
                    "bytes": resources.budget.used["shared"],
                    "hits": shared["hits"],
                    "hit_rate": shared["hits"] / shared["lookups"] if shared["lookups"] else None,
                },
            },
            "totals": dict(totals),
            **combined(lately),
        }

    def _sources(self) -> list[dict[str, Any]]:
        resources = self._engine.resources
        return [
            {
                "path": str(source.path),
                "reader_threads": reader.threads if reader else 0,
                "bytes_read": reader.bytes_read if reader else 0,
            }
            for source in sorted(resources.library.sources(), key=lambda source: str(source.path))
            for reader in [resources.readers.get(source)]
        ]


def for_guest(status: Mapping[str, Any], user: str, endpoint: str) -> dict[str, Any]:
    """The same keys, but no path, process or other user."""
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
        **combined([session.gauge] if session else []),
    }
