"""How long a trainer waits. Photographs as in the other rows, with no pixel cache."""

import ctypes
import itertools
import statistics
import time
from collections import deque
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.daemon import PHOTO_RECIPE, Daemon
from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.rows.scale import first_batch_s
from benchmarks.timing import BATCH, endless, rate, waits
from dataserver_client import buffered

_SHORT_EPOCHS = {**PHOTO_RECIPE, "records": range(8 * BATCH)}  # so that many ends are crossed
_STEP_OVER_PREPARATION = 1.5


def _hold_the_gil(seconds):
    """Without spinning, which would take from the workers a core that they were timed with."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def latency(seconds, folder):
    with Daemon(path=folder) as daemon, daemon.loader(**_SHORT_EPOCHS) as loader:
        waited, _ = waits(endless(loader), lambda: time.sleep(0.05), seconds)
    return {"µs": statistics.median(waited) * 1e6}


def waiting(seconds, folder, holds_gil):
    pause = _hold_the_gil if holds_gil else time.sleep
    with Daemon(path=folder) as daemon:
        with daemon.loader(**_SHORT_EPOCHS) as loader:
            step_s = _STEP_OVER_PREPARATION * BATCH / rate(endless(loader), seconds / 3)
        with daemon.loader(seed=1, **_SHORT_EPOCHS) as loader:
            return {"%": waits(endless(loader), lambda: pause(step_s), seconds)[1]}


def waiting_buffered(seconds, folder):
    files, lately_s = itertools.cycle(sorted(Path(folder).glob("*/*"))), deque(maxlen=4)

    def batches():
        while True:
            began = time.perf_counter()
            images = (Image.open(next(files)).convert("RGB") for _ in range(8))
            batch = [np.stack([image.resize((224, 224)) for image in images])]
            lately_s.append(time.perf_counter() - began)
            yield batch

    def step():
        """It follows the producer, since a shared machine's speed drifts by more than 1.5 times."""
        time.sleep(_STEP_OVER_PREPARATION * statistics.fmean(lately_s.copy()))

    return {"%": waits(buffered(batches(), 4), step, seconds)[1]}


def start(seconds, folder):
    with Daemon(path=folder) as indexer, indexer.loader() as loader:
        len(loader)
    return {"s": first_batch_s(folder, BATCH, pixel_cache=0, **PHOTO_RECIPE)}


def _row(name, what, unit, at_most, function, **arguments):
    trial = Trial(name, function, folder=Data.photo_folder, **arguments)
    return Row(name, what, unit, trial[unit], at_most=at_most)


_WAIT = "The wait's share, with a step of 1.5 times a batch's preparation"

ROWS = [
    _row("next", "Median next(loader) after a 50 ms step", "µs", 250, latency),
    _row("wait", f"{_WAIT} that releases the GIL", "%", 1, waiting, holds_gil=False),
    _row("wait-gil", f"{_WAIT} that holds the GIL", "%", 1, waiting, holds_gil=True),
    _row("wait-buffered", f"{_WAIT}: `buffered` over Pillow", "%", 1, waiting_buffered),
    _row("start", "Embedded start to first batch, index cached", "s", 1.5, start),
]
