"""Measures where a loader's time goes, and says what to do about it."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

STAGES = ("read", "decode", "transform", "send", "copy")
_NEGLIGIBLE_WAIT = 0.05
_MANY_RECORDS = 256

_DOING = {
    "read": "Reading",
    "decode": "Decoding",
    "transform": "Transforming",
    "send": "Sending",
    "copy": "Copying to the device",
    "kernels": "Decoding on the device",
}


class LoaderSetup(NamedTuple):
    """The facts that decide which settings a loader has, and so what a verdict may advise."""

    is_drop_in: bool = False
    is_remote: bool = False  # a standalone daemon serves it, whose config holds the settings
    has_python_dataset: bool = False
    has_python_steps: bool = False
    has_images: bool = True  # as files that the daemon decodes
    plans_batches: bool = False  # `batches` takes the place of `batch_size` and "blocks"
    has_workers: bool = True  # The drop-in with num_workers=0 has no `prefetch_factor`.
    decodes_on_device: bool = False


def _advice(stage: str, setup: LoaderSetup) -> list[str]:
    """List what would speed up a stage. "idle" stands for a stage that has time to spare."""
    drop_in, python = setup.is_drop_in, setup.has_python_dataset
    in_config = " in the daemon's config" if setup.is_remote else ""
    is_local_drop_in = drop_in and not setup.is_remote
    workers = "raise `num_workers`" if is_local_drop_in else f"raise `workers`{in_config}"
    has_files = setup.has_images and not python
    remedies = {
        "read": {
            "use a faster disk": True,
            'use shuffle="blocks"': not (drop_in or setup.plans_batches),
            "pack small files with `dataserver pack`": not drop_in,
            f"on network storage set `readers`{in_config}": not is_local_drop_in,
        },
        "decode": {
            workers: True,
            f"raise `pixel_cache`{in_config}": has_files and not setup.decodes_on_device,
            "store smaller images": has_files and drop_in,
            "store smaller images with `dataserver pack --resize`": has_files and not drop_in,
            "make the dataset's own code faster": python,
        },
        "transform": {
            workers: True,
            "make `collate_fn` faster": drop_in and python,
            "use built-in transforms in place of Python": setup.has_python_steps and not drop_in,
            "use fewer transforms": not (drop_in and python),
        },
        "send": {
            "run the daemon on the trainer's host": setup.is_remote,
            "send uint8 and normalize on the device": True,
        },
        "copy": {
            "end the transform in uint8 and normalize on the device": drop_in,
            "send uint8 and let a final Normalize run on the device": not drop_in,
        },
        "kernels": {"store smaller images": True, 'pass decode="cpu" if cores are idle': True},
        "idle": {
            "set `num_workers`, so that batches are made ahead": not setup.has_workers,
            "raise `prefetch_factor`": drop_in and setup.has_workers,
            "raise `prefetch`": not drop_in,
            "raise `batch_size`": not setup.plans_batches,
            "free some cores": True,
        },
    }
    return [remedy for remedy, applies in remedies[stage].items() if applies]


_STANDALONE = LoaderSetup(is_remote=True)


class DecodeCounts:
    """Where the records that the trainer has taken were decoded."""

    def __init__(self) -> None:
        self.device: str | None = None  # This device decodes the images.
        self.cpu_reason = ""  # This says why no device does.
        self.has_warned = False
        self._on_device = 0
        self._on_cpu: Counter[str] = Counter()

    def count(self, cpu_reason: str | None, records: int) -> None:
        if cpu_reason:
            self._on_cpu[cpu_reason] += records
        else:
            self._on_device += records

    def main_cpu_reason(self) -> str | None:
        """Return the commonest reason, once it is clear that the CPU decodes most records."""
        on_cpu = self._on_cpu.total()
        is_most = on_cpu > max(self._on_device, _MANY_RECORDS)
        return self._on_cpu.most_common(1)[0][0] if is_most else None

    def report(self) -> dict[str, Any]:
        if self.device is None:
            return {"route": "cpu", "reason": self.cpu_reason}
        return {
            "route": "gpu",
            "device": self.device,
            "gpu_records": self._on_device,
            "cpu_records": self._on_cpu.total(),
            "cpu_reasons": dict(self._on_cpu.most_common()),
        }


class Meter:
    """Adds up work and waiting. Time counts from the first batch, and only while running."""

    def __init__(self) -> None:
        self._made = self._batches = self._records = self._untimed_records = 0
        self.busy_s: defaultdict[str, float] = defaultdict(float)
        self.lanes: dict[str, float] = {}  # how many threads or workers each stage has
        self.decode = DecodeCounts()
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

    def report(self, setup: LoaderSetup = _STANDALONE) -> dict[str, Any]:
        elapsed_s = self.elapsed_s()
        delivered = self._records - self._untimed_records
        setup = setup._replace(decodes_on_device=self.decode.device is not None)
        return {
            "batches": self._batches,
            "records": self._records,
            "elapsed_s": elapsed_s,
            "wait_s": self.wait_s,
            "decode": self.decode.report(),
            **report(self.busy_s, self.lanes, self._made, delivered, self.wait_s, elapsed_s, setup),
        }


def report(
    busy_s: Mapping[str, float],
    lanes: Mapping[str, float],
    made: float,
    delivered: float,
    wait_s: float,
    elapsed_s: float,
    setup: LoaderSetup = _STANDALONE,
) -> dict[str, Any]:
    """Return plain data. A stage's `rate` is the records per second that it alone could handle."""
    elapsed_s = max(elapsed_s, 1e-9)
    stages: dict[str, dict[str, Any]] = {}
    for stage in (*STAGES, "kernels") if "kernels" in busy_s else STAGES:
        own_s = busy_s.get(stage, 0.0)
        lane_s = own_s / max(lanes.get(stage, 1), 1e-6)
        rate = made / lane_s if lane_s else None
        stages[stage] = {"busy_s": own_s, "rate": rate, "load": min(lane_s / elapsed_s, 1.0)}
    wait = min(wait_s / elapsed_s, 1.0)
    bottleneck, verdict = _judge({name: row["load"] for name, row in stages.items()}, wait, setup)
    if not delivered:
        bottleneck, verdict = None, "Too few batches have been served to tell."
    return {
        "rate": delivered / elapsed_s,
        "wait_share": wait,
        "stages": stages,
        "bottleneck": bottleneck,
        "verdict": verdict,
    }


def _judge(loads: Mapping[str, Any], wait: float, setup: LoaderSetup) -> tuple[str | None, str]:
    if wait < _NEGLIGIBLE_WAIT:
        return "trainer", (
            f"The trainer is the bottleneck: it waits for data {wait:.1%} of its time, so "
            "nothing here needs changing."
        )
    # The same workers decode and transform, so those two fill up together.
    in_workers = "decode" if loads["decode"] >= loads["transform"] else "transform"
    pools = {name: loads[name] for name in ("read", "send", "copy", "kernels") if name in loads}
    pools[in_workers] = min(loads["decode"] + loads["transform"], 1.0)
    stage = max(pools, key=lambda name: pools[name])
    is_idle = pools[stage] < 0.5
    *others, last = _advice("idle" if is_idle else stage, setup)
    advice = f"{', '.join(others)}, or {last}" if others else last
    advice = f"it has time to spare, so {advice}" if is_idle else advice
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
