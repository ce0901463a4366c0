"""What the daemon's event loop costs with many workers, and whether it keeps them all busy."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.daemon import PHOTO_RECIPE, Daemon
from benchmarks.data import Data
from benchmarks.harness import CHECKOUT, Row, Trial
from benchmarks.timing import BATCH, endless
from dataserver_client import Loader
from dataserver_client import transforms as T

_BATCH, _RANKS = 256, 8
_START_S = 300
_SLEEP_S, _SLEEPERS = 0.25, 12


def _measure(daemon, workers, seconds, ranks, **options):
    """The ranks take their batches in turn, in this process, with the default prefetch."""
    with contextlib.ExitStack() as stack:
        loaders = [
            stack.enter_context(
                daemon.loader(_BATCH, shuffle=True, rank=rank, world_size=ranks, **options)
            )
            for rank in range(ranks)
        ]
        steps = zip(*map(endless, loaders), strict=True)

        def run(duration_s):
            cpu_s, began = daemon.loop_cpu_s(), time.perf_counter()
            records = 0
            while (elapsed_s := time.perf_counter() - began) < duration_s:
                records += len(next(steps)) * _BATCH
            cpu_s = daemon.loop_cpu_s() - cpu_s
            return {"rate": records / elapsed_s, "µs": 1e6 * cpu_s / records}

        deadline = time.monotonic() + _START_S
        while daemon.status()["workers"]["running"] < workers:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the daemon never had {workers} workers")
            run(0.5)
        run(max(2 * seconds, workers / 4 * (ranks == 1)))  # Real workers are slow to start.
        return run(seconds)


def stand_ins(seconds, path, fields=None, **settings):
    with Daemon(workers=128, launcher=["benchmarks.stand_in"], path=path, **settings) as daemon:
        return _measure(daemon, 128, seconds, _RANKS, fields=fields)


def real_workers(seconds, path):
    steps = [T.RandomResizedCrop(32), T.RandomHorizontalFlip()]
    with Daemon(workers=48, path=path) as daemon:
        return _measure(daemon, 48, seconds, 1, transforms=steps)


def _sleep(sample):
    began = time.monotonic()
    time.sleep(_SLEEP_S)
    return {"span": np.array([began, time.monotonic()])}


def idle_workers(seconds, folder):
    """How many of the workers are missing from the usual number that run at once."""
    step = T.Python(_sleep, input="sample")
    with Loader(Path(folder, "records.npy"), 8, transforms=[step], workers=_SLEEPERS) as loader:
        spans = (batch.span for batch in endless(loader))
        for duration_s in (max(2 * seconds, 8), seconds):  # The first round starts the workers.
            deadline = time.monotonic() + duration_s
            taken = [next(spans) for _ in range(4)]
            taken += itertools.takewhile(lambda _, end=deadline: time.monotonic() < end, spans)
    begins, ends = np.concatenate(taken).T
    at_once = [((begins <= moment) & (moment < ends)).sum() for moment in begins]
    return {"workers": float(_SLEEPERS - np.percentile(at_once, 75, method="higher"))}


def trip(seconds, folder):
    with tempfile.TemporaryDirectory() as traces:
        Path(traces, "on").write_bytes(b"\0")
        paths = [CHECKOUT / "benchmarks" / "tracer", CHECKOUT / "tests", os.environ["PYTHONPATH"]]
        environment = os.environ | {"TRIP": traces, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        subprocess.run([sys.executable, "-m", __name__, folder], env=environment, check=True)
        lines = sorted(set(Path(traces, "files").read_text().splitlines()))
    print(*lines, sep="\n")
    with_timers = {line.partition(" ")[2] for line in lines}
    return {"files": sum(line.startswith("trip") for line in lines), "all": len(with_timers)}


def _traced_trip(folder):
    from dataserver_client import device
    from support.simulated_device import SimulatedDevice

    device.open_device = lambda *_: SimulatedDevice()
    steps = [*PHOTO_RECIPE["transforms"], T.Normalize(0.5, 0.25)]
    options = {"shuffle": True, "transforms": steps, "device": "cuda"}
    with Daemon(path=folder) as daemon, daemon.loader(BATCH // 8, **options) as loader:
        batches = iter(loader)
        for count, tracing in ((60, b"\1"), (40, b"\0")):
            for _ in range(count):
                next(batches)
            with open(Path(os.environ["TRIP"], "on"), "r+b") as switch:
                switch.write(tracing)


_fixed = Trial("dataserver", stand_ins, path=Data.digits)
_ragged = Trial("dataserver", stand_ins, path=Data.values, format="raw", fields=["value"])
_real = Trial("dataserver", real_workers, path=Data.small_jpegs)
_idle = Trial("dataserver", idle_workers, folder=Data.large_records)
_trip = Trial("dataserver", trip, folder=Data.photo_folder)
_LOOP, _MANY = "Event loop time a record", "128 stand-in workers and 8 ranks"

ROWS = [
    Row("loop-fixed", f"{_LOOP}, with {_MANY}: 28x28 Datums", "µs", _fixed["µs"], at_most=4),
    Row("loop-ragged", f"{_LOOP}, with {_MANY}: 20 to 60 kB", "µs", _ragged["µs"], at_most=4),
    Row("loop-real", f"{_LOOP}, with 48 workers on small JPEGs", "µs", _real["µs"], at_most=5),
    Row("hand-out", f"Records handed to {_MANY}", "records/s", _fixed["rate"], at_least=150_000),
    Row("idle-workers", "Idle of 12, on 8 MB records", "workers", _idle["workers"], at_most=0),
    Row("trip", "Source files that one JPEG's trip runs", "files", _trip["files"], at_most=45),
    Row("trip-timers", "The same, with the files that only timers run", "files", _trip["all"]),
]

if __name__ == "__main__":
    _traced_trip(sys.argv[1])
