"""Raw 3x256x256 Datums on simulated hard disks."""

import contextlib
import threading
import time

import numpy as np

from benchmarks.daemon import Daemon
from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.timing import BATCH, endless, rate, touch, waits

_HARD_DISK = {"seek_s": 0.008, "bytes_per_s": 150e6, "cache_bytes": 128 << 20}
# The same disk with time running four times as fast, so that a whole epoch of 4 GB fits in a trial.
_SPED_UP = {"seek_s": 0.002, "bytes_per_s": 600e6, "cache_bytes": 3 << 30}
_SMALL_BATCH = 16
_STALL_S, _STEP_S = 2.0, 0.05


def disks(seconds, first, second=None, stalled=False):
    settings = {"sources": [first, second], "mix": "ready"} if second else {"path": first}
    with Daemon(disk=_HARD_DISK, **settings) as daemon, daemon.loader(_SMALL_BATCH) as loader:
        batches = endless(loader)
        if stalled:
            next(batches)
            daemon.stall_flag(second).touch()
        measures = {"rate": rate(batches, seconds)}
        daemon.stall_flag(second or first).unlink(missing_ok=True)
        return {**measures, "blamed": int(loader.stats()["bottleneck"] == "read")}


def _classes_in_a_batch(labels):
    return np.mean([len(set(batch)) for batch in labels.reshape(-1, BATCH).tolist()])


def blocks(seconds, path):
    """A whole epoch, timed from before the first request, since this order reads far ahead."""
    with Daemon(path=path, disk=_SPED_UP) as daemon:
        daemon.start_workers()
        with daemon.loader(shuffle="blocks") as loader:
            len(loader)
            began = time.perf_counter()
            labels = np.concatenate([batch[1].copy() for batch in loader if touch(batch)])
            elapsed_s = time.perf_counter() - began
    return {"rate": len(labels) / elapsed_s, "classes": _classes_in_a_batch(labels)}


def sequential(seconds, path):
    with Daemon(path=path, disk=_SPED_UP) as daemon, daemon.loader() as loader:
        return {"rate": rate(loader, seconds)}


def shuffled(seconds, path):
    with Daemon(path=path) as daemon, daemon.loader(shuffle=True, fields=["label"]) as loader:
        return {"classes": _classes_in_a_batch(np.concatenate([b[0].copy() for b in loader]))}


def stall(seconds, path, prefetch):
    with (
        Daemon(path=path, disk=_HARD_DISK) as daemon,
        daemon.loader(_SMALL_BATCH, prefetch=prefetch) as loader,
    ):
        batches, flag = endless(loader), daemon.stall_flag(path)
        waits(batches, lambda: time.sleep(_STEP_S), prefetch * _STEP_S)  # the queue fills
        flag.touch()
        threading.Timer(_STALL_S, flag.unlink).start()
        # Long enough to use up all that was prefetched before the stall.
        watched_s = max(prefetch * _STEP_S, _STALL_S) + 0.5
        return {"%": waits(batches, lambda: time.sleep(_STEP_S), watched_s)[1]}


def daemons(seconds, path, count):
    disk = {**_SPED_UP, "cache_bytes": 256 << 20}
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(Daemon(path=path, disk=disk)) for _ in range(count)]
        servers = [daemon.endpoint for daemon in running]
        with running[0].loader(4, server=servers, shuffle=True, prefetch=12) as loader:
            batches = endless(loader)
            rate(batches, seconds / 3)  # until every daemon has its workers
            return {"rate": rate(batches, seconds)}


_one = Trial("one disk", disks, first=Data.first_disk)
_pair = {"first": Data.first_disk, "second": Data.second_disk}
_blocks = Trial("blocks", blocks, path=Data.raw_256)
_RECORDS = "records/s"

ROWS = [
    Row(
        "two-disks",
        'mix="ready" on disks of 150 MB/s',
        _RECORDS,
        Trial("two disks", disks, **_pair)["rate"],
        _one["rate"],
        at_least=1.8,
    ),
    Row(
        "stalled-disk",
        'mix="ready" while one of its disks does not answer',
        _RECORDS,
        Trial("the other disk", disks, **_pair, stalled=True)["rate"],
        _one["rate"],
        at_least=0.9,
    ),
    Row("verdict", "stats() blames reading (1) or not (0)", "", _one["blamed"], at_least=1),
    Row(
        "blocks",
        'A cold epoch with shuffle="blocks"; a seek takes as long as reading 1.2 MB',
        _RECORDS,
        _blocks["rate"],
        Trial("sequential", sequential, path=Data.raw_256)["rate"],
        at_least=0.8,
    ),
    Row(
        "blocks-mixing",
        "Distinct labels in a batch of 64, from a database sorted into 100 classes",
        "classes",
        _blocks["classes"],
        Trial("full shuffle", shuffled, path=Data.raw_256)["classes"],
        at_least=0.9,
    ),
    Row(
        "stall",
        "The wait's share around a two-second stall, with prefetch=64 and 50 ms steps",
        "%",
        Trial("deep prefetch", stall, path=Data.first_disk, prefetch=64)["%"],
        at_most=1,
    ),
    Row(
        "stall-shallow",
        "The same with prefetch=4",
        "%",
        Trial("shallow prefetch", stall, path=Data.first_disk, prefetch=4)["%"],
    ),
    Row(
        "three-daemons",
        "Shuffled, each daemon with the same data on a slow disk of its own",
        _RECORDS,
        Trial("three daemons", daemons, path=Data.raw_256, count=3)["rate"],
        Trial("one daemon", daemons, path=Data.raw_256, count=1)["rate"],
        at_least=2.5,
    ),
]
