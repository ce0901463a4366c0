"""Photographs through RandomResizedCrop(224) and a flip: uint8, NCHW, batch 64."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks import peers
from benchmarks.daemon import PHOTO_RECIPE, Daemon
from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.timing import BATCH, endless, rate, touch
from dataserver_client import Loader

_JOB_EPOCHS = 2
_JOBS_APART_S = 0.5


def epochs(seconds, folder, cached):
    with Daemon(path=folder, cached=cached) as daemon, daemon.loader(**PHOTO_RECIPE) as loader:
        first = rate(loader)
        second = rate(loader) if cached else None  # This is the epoch that fills the pixel cache.
        return {"first": first, "second": second, "later": rate(endless(loader), seconds)}


def daemon_cpu(seconds, path):
    with Daemon(path=path) as daemon, daemon.loader(**PHOTO_RECIPE) as loader:
        batches = endless(loader)
        rate(batches, 0)
        cpu_s, records = daemon.cpu_s(), loader.stats()["records"]
        rate(batches, seconds)
        return {"µs": 1e6 * (daemon.cpu_s() - cpu_s) / (loader.stats()["records"] - records)}


def _job(endpoint, start_at):
    time.sleep(max(start_at - time.monotonic(), 0))
    with Loader("data", BATCH, server=endpoint, seed=1, **PHOTO_RECIPE) as loader:
        return sum(touch(batch) for _ in range(_JOB_EPOCHS) for batch in loader), time.monotonic()


def jobs(seconds, folder, count):
    """All jobs' records, over the time from the first one's start to the last one's end."""
    with ProcessPoolExecutor(count, get_context("fork")) as trainers:
        trainers.submit(int).result()  # forks them all
        with Daemon(path=folder) as daemon:
            daemon.start_workers(**PHOTO_RECIPE)
            began = time.monotonic()
            starts = [began + number * _JOBS_APART_S for number in range(count)]
            records, ends = zip(*trainers.map(_job, [daemon.endpoint] * count, starts), strict=True)
    return {"rate": sum(records) / (max(ends) - began)}


def _trial(label, function, needs=None, **arguments):
    return Trial(label, function, needs, folder=Data.photo_folder, **arguments)


_uncached = _trial("dataserver", epochs, cached=False)
_cached = _trial("dataserver", epochs, cached=True)
_dali = _trial("DALI CPU", peers.dali, "nvidia.dali")["rate"]
_pillow = _trial("DataLoader with Pillow", peers.pillow, "torchvision")["rate"]
_decoder = _trial("DataLoader with torchvision.io", peers.torchvision_decoder, "torchvision")[
    "rate"
]
_ffcv = _trial("FFCV", peers.ffcv, "ffcv")["rate"]
_FIRST, _IMAGES = "First epoch, no pixel cache", "images/s"

ROWS = [
    Row("first-epoch", _FIRST, _IMAGES, _uncached["first"], _dali, at_least=1.25),
    Row("later-epochs", "Later epochs, no pixel cache", _IMAGES, _uncached["later"], _dali, 2.2),
    Row("default", "First epoch, default settings", _IMAGES, _cached["first"], _dali, 1.6),
    Row("filling", "Second epoch, filling the pixel cache", _IMAGES, _cached["second"], _dali),
    Row("cached", "Later epochs, from the pixel cache", _IMAGES, _cached["later"], _dali, 9),
    Row("pillow", _FIRST, _IMAGES, _uncached["first"], _pillow, at_least=1.7),
    Row("torchvision", _FIRST, _IMAGES, _uncached["first"], _decoder),
    Row("ffcv", _FIRST, _IMAGES, _uncached["first"], _ffcv),
    Row(
        "four-jobs",
        "Same recipe and seed, started 0.5 s apart, two epochs, no pixel cache",
        _IMAGES,
        _trial("four jobs", jobs, count=4)["rate"],
        _trial("one job", jobs, count=1)["rate"],
        at_least=3.3,
    ),
    Row(
        "daemon-cpu",
        "The daemon's own CPU time for a photograph in an LMDB, first epoch",
        "µs",
        Trial("dataserver", daemon_cpu, path=Data.photo_lmdb)["µs"],
        at_most=30,
    ),
]
