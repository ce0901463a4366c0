"""Runs trials in interleaved rounds, and compares their measures with targets."""

import contextlib
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import page_cache

CHECKOUT = Path(__file__).resolve().parent.parent
_TRIAL_TIMEOUT_S = 600
# The environment of each peer, as install_peers.sh names it.
_HOMES = {
    **dict.fromkeys(("torchvision", "timm", "nvidia.dali", "datasets", "webdataset"), "torch"),
    "caffe": "caffe",
    "ffcv": "ffcv",
}


def default_cache():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dataserver-bench"


class Trial:
    """`function(seconds=..., **arguments)` in a new process. It returns a dict of measures.

    An argument that is a method of Data stands for its path. `needs` is a peer's module.
    The data is in the page cache unless `cold`.
    """

    def __init__(self, label, function, needs=None, cold=False, **arguments):
        self.cold = cold
        self.label, self.function, self.needs, self.arguments = label, function, needs, arguments

    def __getitem__(self, measure):
        return self, measure


@dataclass(frozen=True)
class Row:
    """The target bounds ours over the peer's, or without a peer our own figure."""

    name: str
    what: str
    unit: str
    ours: tuple[Trial, str]
    peer: tuple[Trial, str] | None = None
    at_least: float | None = None
    at_most: float | None = None

    def trials(self):
        return [side[0] for side in (self.ours, self.peer) if side]

    def target(self):
        suffix = "x" if self.peer else f" {self.unit}"
        if self.at_least is not None:
            return f"at least {self.at_least:g}{suffix}"
        return "none" if self.at_most is None else f"at most {self.at_most:g}{suffix}"


@functools.cache
def interpreter(module):
    """A Python that has this module, or None."""
    if module is None:
        return sys.executable
    home = _HOMES[module]
    peers = Path(os.environ.get("DATASERVER_BENCH_PEERS") or default_cache() / "peers")
    named = os.environ.get(f"DATASERVER_BENCH_{home.upper()}")
    probe = f"import importlib.util as u, sys; sys.exit(not u.find_spec({module!r}))"
    for python in [named] if named else [str(peers / home / "bin" / "python"), sys.executable]:
        with contextlib.suppress(OSError):
            if not subprocess.run([python, "-c", probe], capture_output=True).returncode:
                return python
    return None


def environment(data, scratch):
    return {
        **os.environ,
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
        "PYTHONPATH": os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "client")]),
        "DATASERVER_CACHE_DIR": str(data.folder / "indexes"),
        "DATASERVER_RUNTIME_DIR": scratch,  # so no trial meets another's embedded daemon
        "TMPDIR": scratch,
    }


def run_trial(trial, data, seconds):
    """Its measures, or None after printing why it failed."""
    arguments = {"seconds": seconds, **trial.arguments}
    paths = {name: str(value(data)) for name, value in arguments.items() if callable(value)}
    arguments |= paths
    warm = [] if trial.cold else paths.values()
    with page_cache.held(warm), tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        result = Path(scratch, "result.json")
        call = [trial.function.__module__, trial.function.__name__, json.dumps(arguments), result]
        process = subprocess.Popen(
            [interpreter(trial.needs), "-m", "benchmarks.trial", *call],
            env=environment(data, scratch),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            # Daemons and workers inherit the pipe, so this also waits until all of them are gone.
            output = process.communicate(timeout=_TRIAL_TIMEOUT_S)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            output = f"it had not ended after {_TRIAL_TIMEOUT_S} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.wait() == 0 and result.exists():
            return json.loads(result.read_text())
    print(f"The trial {trial.label!r} failed:\n{output[-4000:]}", file=sys.stderr)
    return None


def measure(rows, data, rounds, seconds):
    """One result a row. A trial that several rows share runs once a round."""
    wanted = [trial for row in rows if interpreter(row.ours[0].needs) for trial in row.trials()]
    taken = {trial: [] for trial in wanted if interpreter(trial.needs)}
    for number in range(rounds):
        for trial in list(taken)[:: -1 if number % 2 else 1]:  # so that drift favours nobody
            if None not in taken[trial]:
                taken[trial].append(run_trial(trial, data, seconds))
    return [_judge(row, taken) for row in rows]


def _judge(row, taken):
    def side(trial, measure):
        values = [(measures or {}).get(measure) for measures in taken.get(trial, [])]
        return {"label": trial.label, **_summary([] if None in values else values)}

    ours, peer = side(*row.ours), row.peer and side(*row.peer)
    ratio = None
    if peer and ours["rounds"] and peer["rounds"]:
        ratio = _summary([a / b for a, b in zip(ours["rounds"], peer["rounds"], strict=True)])
    judged = (ratio if peer else ours) or _summary([])
    absent = [trial.needs for trial in row.trials() if not interpreter(trial.needs)]
    if any(None in taken.get(trial, []) for trial in row.trials()):
        verdict = "FAILED"
    elif absent:
        verdict = f"not run: {absent[0]} is not installed"
    elif row.at_least is None and row.at_most is None:
        verdict = ""
    elif row.at_least is not None:
        verdict = "met" if judged["median"] >= row.at_least else "MISSED"
    else:
        verdict = "met" if judged["median"] <= row.at_most else "MISSED"
    described = {"name": row.name, "what": row.what, "unit": row.unit, "target": row.target()}
    return {**described, "ours": ours, "peer": peer, "ratio": ratio, "verdict": verdict}


def _summary(values):
    return {"median": statistics.median(values) if values else None, "rounds": values}


def describe(result):
    """A result as two lines of text."""
    ours, peer, ratio, unit = (result[key] for key in ("ours", "peer", "ratio", "unit"))
    if peer:
        parts = [f"{side['label']} {_number(side['median'])} {unit}" for side in (ours, peer)]
        parts += [f"{_number(ratio['median'])}x{_spread(ratio)}"] if ratio else []
    else:
        parts = [f"{_number(ours['median'])} {unit}{_spread(ours)}"]
    parts += [f"target {result['target']}"] if result["target"] != "none" else []
    parts += [result["verdict"]] if result["verdict"] else []
    return f"{result['name']:<20}{result['what']}\n{'':<20}{' | '.join(parts)}"


def _spread(summary):
    values = summary["rounds"]
    return f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""


def _number(value):
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
