"""Ten million 8x8 Datums against one million: shuffled, batch 256, with the index cached."""

import os
import time
from pathlib import Path

import lmdb

from benchmarks.daemon import Daemon, proc_number
from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.timing import WORKERS, endless, rate, touch
from dataserver_client import Loader


def first_batch_s(path, batch_size, **options):
    """From making a Loader, which starts its embedded daemon, to holding a batch."""
    began = time.perf_counter()
    with Loader(path, batch_size, workers=WORKERS, **options) as loader:
        touch(next(iter(loader)))
        return time.perf_counter() - began


def serve(seconds, path):
    indexes = Path(os.environ["DATASERVER_CACHE_DIR"], Path(path).name)  # to hold this one alone
    os.environ["DATASERVER_CACHE_DIR"] = str(indexes)
    with lmdb.open(path, readonly=True, lock=False) as database:
        records = database.stat()["entries"]
    with Daemon(path=path) as indexer, indexer.loader() as loader:
        len(loader)
    with Daemon(path=path) as daemon, daemon.loader(256, shuffle=True) as loader:
        measures = {"rate": rate(endless(loader), seconds)}
        processes = [os.getpid(), daemon.pid, *daemon.status()["workers"]["pids"]]
        measures["heap"] = sum(proc_number(pid, "status", "RssAnon") for pid in processes) / 1024
    measures["index"] = sum(file.stat().st_size for file in indexes.glob("*.index*")) / records
    return {**measures, "start": first_batch_s(path, 256, shuffle=True)}


_large = Trial("10 million", serve, path=Data.ten_million)
_small = Trial("1 million", serve, path=Data.million)


def _row(measure, what, unit, **target):
    return Row(f"scale-{measure}", what, unit, _large[measure], _small[measure], **target)


ROWS = [
    _row("rate", "8x8 Datums, shuffled, batch 256", "records/s", at_least=0.8),
    _row("start", "Embedded start to first batch, index cached", "s", at_most=1.25),
    _row("index", "The mapped index, for each record", "bytes", at_most=1.1),
    _row("heap", "Private memory of trainer, daemon and workers together", "MiB", at_most=1.25),
]
