"""What a session has cost and delivered, in total and recently."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

from dataserver_client.stats import report

_SNAPSHOTS, _SNAPSHOT_S = 10, 1.0
_CLIENT_STAGES = ("wait", "send", "copy")


class SessionStats:
    def __init__(self) -> None:
        # It counts batches, records and bad records, and seconds for each stage and "wait".
        self.totals: Counter[str] = Counter()
        self.lanes: Mapping[str, float] = {}
        self.active_at = -math.inf
        self._snapshots: deque[tuple[float, Counter[str]]] = deque(maxlen=_SNAPSHOTS)

    def note_spent(self, spent_s: Mapping[str, float]) -> None:
        """Add the times that only the client can measure."""
        for stage in _CLIENT_STAGES:
            if 0 < spent_s.get(stage, 0) < 1e6:
                self.totals[stage] += spent_s[stage]  # type: ignore[assignment]

    def note_made(
        self, records: int, busy_s: Mapping[str, float], lanes: Mapping[str, float], bad: int
    ) -> None:
        totals: dict[str, Any] = self.totals
        for name, amount in (("batches", 1), ("records", records), ("bad", bad), *busy_s.items()):
            totals[name] += amount
        self.lanes, self.active_at = lanes, time.monotonic()
        if not self._snapshots or self.active_at - self._snapshots[-1][0] > _SNAPSHOT_S:
            self._snapshots.append((self.active_at, self.totals.copy()))

    def per_second(self) -> dict[str, float]:
        """Return the rates over the last ten seconds or so in which the session was active."""
        if not self._snapshots or self.active_at <= self._snapshots[0][0]:
            return {}
        since, before = self._snapshots[0]
        return {k: (v - before[k]) / (self.active_at - since) for k, v in self.totals.items()}


def combined(sessions: Iterable[SessionStats]) -> dict[str, Any]:
    """Return a report like a loader's, for these sessions together."""
    rates: dict[str, float] = {}
    lanes: dict[str, float] = {}
    counts: Counter[str] = Counter()
    trainers = 0
    for stats in sessions:
        counts.update(stats.totals)
        if own := stats.per_second():
            trainers += 1
            for name, rate in own.items():
                rates[name] = rates.get(name, 0.0) + rate
            for stage, count in {"send": 1.0, "copy": 1.0, **stats.lanes}.items():
                lanes[stage] = lanes.get(stage, 0.0) + count
    records, wait_s = rates.get("records", 0.0), rates.get("wait", 0.0) / max(trainers, 1)
    summary = report(rates, lanes, made=records, delivered=records, wait_s=wait_s, elapsed_s=1.0)
    for stage, row in summary["stages"].items():
        row["busy_s"] = counts[stage]
    return {"batches": counts["batches"], "records": counts["records"], **summary}
