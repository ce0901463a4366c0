"""A shuffled quarter of an LMDB of photographs that is not in the page cache. No decoding."""

import os
import time

import lmdb
import numpy as np

from benchmarks import page_cache
from benchmarks.daemon import Daemon, proc_number
from benchmarks.data import Data, key
from benchmarks.harness import Row, Trial


def _quarter(path):
    with lmdb.open(path, readonly=True, lock=False) as database:
        count = database.stat()["entries"]
    return np.random.default_rng(0).permutation(count)[: count // 4]


def _read(path, values, pid):
    page_cache.evict(os.path.join(path, "data.mdb"))
    before, began = proc_number(pid, "io", "read_bytes"), time.perf_counter()
    sizes = [len(value) for value in values()]
    rate = len(sizes) / (time.perf_counter() - began)
    return {"rate": rate, "fetched": (proc_number(pid, "io", "read_bytes") - before) / sum(sizes)}


def served(seconds, path):
    records = np.sort(_quarter(path))
    with Daemon(path=path, format="raw") as daemon:
        daemon.start_workers()
        with daemon.loader(shuffle=True, records=records, fields=["value"]) as loader:
            len(loader)  # opening may sample the database
            figures = _read(
                path, lambda: (value for batch in loader for value in batch[0]), daemon.pid
            )
            return {**figures, "read": loader.stats()["stages"]["read"]["rate"]}


def gets(seconds, path, readahead):
    records = _quarter(path).tolist()

    def values():
        deadline = time.perf_counter() + 2 * seconds
        with lmdb.open(path, readonly=True, lock=False, readahead=readahead) as database:
            transaction = database.begin()
            for record in records:
                yield transaction.get(key(record))
                if time.perf_counter() > deadline:
                    return

    return _read(path, values, os.getpid())


def _gets(label, readahead):
    return Trial(label, gets, cold=True, path=Data.photo_lmdb, readahead=readahead)["rate"]


_ours = Trial("dataserver", served, cold=True, path=Data.photo_lmdb)
_one_by_one = _gets("get after get", False)
_WHAT, _RECORDS = "Shuffled photographs from a cold LMDB", "records/s"

ROWS = [
    Row("cold-reads", _WHAT, _RECORDS, _ours["rate"], _one_by_one, at_least=6),
    Row("cold-read-stage", f"{_WHAT}: the read stage alone", _RECORDS, _ours["read"], _one_by_one),
    Row("cold-readahead", _WHAT, _RECORDS, _ours["rate"], _gets("gets with readahead", True)),
    Row("cold-bytes", "Bytes fetched for each one served", "bytes", _ours["fetched"], at_most=1.5),
]
