"""Measures where a loader's time goes, and says what to do about it."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

STAGES = ("read", "decode", "transform", "send", "copy")
_NEGLIGIBLE_WAIT = 0.05

_ADVICE = {
    "read": 'use a faster disk or shuffle="blocks", pack small files with `dataserver pack`, '
    "or on network storage set `readers`",
    "decode": "add workers, raise `pixel_cache`, or store smaller images with "
    "`dataserver pack --resize`",
    "transform": "add workers, or use fewer or built-in transforms",
    "send": "run the daemon on the trainer's host, or send uint8 and normalize on the device",
    "copy": "send uint8 and let a closing Normalize run on the device",
}
_DOING = {
    "read": "Reading",
    "decode": "Decoding",
    "transform": "Transforming",
    "send": "Sending",
    "copy": "Copying to the device",
}


class Meter:
    """Adds up work and waiting. Time counts from the first batch, and only while running."""

    def __init__(self) -> None:
        self._made = self._batches = self._records = self._untimed_records = 0
        self.busy_s: defaultdict[str, float] = defaultdict(float)
        self.lanes: dict[str, float] = {}  # how many threads or workers each stage has
        self.wait_s = 0.0
        self._elapsed_s = 0.0
        self._running_since: float | None = None

    def made(self, records: int, busy_s: Mapping[str, float], lanes: Mapping[str, float]) -> None:
        self._made += records
        self.lanes.update(lanes)
        for stage in STAGES:
            if stage in busy_s:
                self.busy_s[stage] += busy_s[stage]

    def delivered(self, records: int, waited_s: float) -> None:
        self._batches += 1
        self._records += records
        if self._running_since is None:  # starting up is not the steady state
            self._running_since = time.perf_counter()
            self._untimed_records += records
        else:
            self.wait_s += waited_s

    def pause(self) -> None:
        self._elapsed_s, self._running_since = self.elapsed_s(), None

    def elapsed_s(self) -> float:
        since = self._running_since
        return self._elapsed_s + (0.0 if since is None else time.perf_counter() - since)

    def spent_s(self) -> dict[str, float]:
        """The times that the daemon cannot know."""
        return {"wait": self.wait_s, "send": self.busy_s["send"], "copy": self.busy_s["copy"]}

    def report(self) -> dict[str, Any]:
        elapsed_s = self.elapsed_s()
        delivered = self._records - self._untimed_records
        return {
            "batches": self._batches,
            "records": self._records,
            "elapsed_s": elapsed_s,
            "wait_s": self.wait_s,
            **report(self.busy_s, self.lanes, self._made, delivered, self.wait_s, elapsed_s),
        }


def report(
    busy_s: Mapping[str, float],
    lanes: Mapping[str, float],
    made: float,
    delivered: float,
    wait_s: float,
    elapsed_s: float,
) -> dict[str, Any]:
    """Plain data. A stage's `rate` is the records a second that it alone could handle."""
    elapsed_s = max(elapsed_s, 1e-9)
    stages: dict[str, dict[str, Any]] = {}
    for stage in STAGES:
        own_s = busy_s.get(stage, 0.0)
        lane_s = own_s / max(lanes.get(stage, 1), 1e-6)
        rate = made / lane_s if lane_s else None
        stages[stage] = {"busy_s": own_s, "rate": rate, "load": min(lane_s / elapsed_s, 1.0)}
    wait = min(wait_s / elapsed_s, 1.0)
    bottleneck, verdict = _judge({name: row["load"] for name, row in stages.items()}, wait)
    if not delivered:
        bottleneck, verdict = None, "Too few batches have been served to tell."
    return {
        "rate": delivered / elapsed_s,
        "wait_share": wait,
        "stages": stages,
        "bottleneck": bottleneck,
        "verdict": verdict,
    }


def _judge(loads: Mapping[str, Any], wait: float) -> tuple[str | None, str]:
    if wait < _NEGLIGIBLE_WAIT:
        return "trainer", (
            f"The trainer is the bottleneck: it waits for data {wait:.1%} of its time, so "
            "nothing here needs changing."
        )
    # The same workers decode and transform, so those two fill up together.
    in_workers = "decode" if loads["decode"] >= loads["transform"] else "transform"
    pools = {name: loads[name] for name in ("read", "send", "copy")}
    pools[in_workers] = min(loads["decode"] + loads["transform"], 1.0)
    stage = max(pools, key=lambda name: pools[name])
    advice = _ADVICE[stage]
    if pools[stage] < 0.5:
        advice = "it has time to spare, so raise `prefetch` or `batch_size`, or free some cores"
    return stage, (
        f"{_DOING[stage]} is the bottleneck (the trainer waits {wait:.0%} of its time): {advice}."
    )


def table(report: Mapping[str, Any]) -> str:
    """A report as lines of text."""
    lines = [f"{'stage':<10} {'records/s':>12} {'load':>6}"]
    for name, stage in report["stages"].items():
        rate = "-" if stage["rate"] is None else f"{stage['rate']:,.0f}"
        lines.append(f"{name:<10} {rate:>12} {stage['load']:>6.0%}")
    lines.append(f"{'delivered':<10} {report['rate']:>12,.0f}")
    return "\n".join([*lines, report["verdict"]])
