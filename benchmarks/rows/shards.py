"""Photographs in tar shards, and ten million samples in a thousand shards."""

import os
import tempfile
import time
from pathlib import Path

from benchmarks import peers
from benchmarks.daemon import PHOTO_RECIPE, Daemon, proc_number
from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.timing import endless, rate

_KEY_BYTES = 9


def photos(seconds, path):
    """Fully shuffled, which neither peer can do, and without a pixel cache."""
    with Daemon(path=path) as daemon, daemon.loader(**PHOTO_RECIPE) as loader:
        return {"first": rate(loader), "later": rate(endless(loader), seconds)}


def many_shards(seconds, shard, count):
    """The shards are links to one file, so they need little disk, but each is indexed anew."""
    folder, indexes = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    os.environ["DATASERVER_CACHE_DIR"] = str(indexes)
    for number in range(count):
        (folder / f"{number:04}.tar").symlink_to(Path(shard, "shard.tar"))
    began = time.perf_counter()
    with Daemon(path=str(folder)) as daemon, daemon.loader(256, shuffle=True) as loader:
        records = loader.num_records
        measures = {"index_s": time.perf_counter() - began, "rate": rate(endless(loader), seconds)}
        measures["memory"] = proc_number(daemon.pid, "status", "VmHWM") / 1024
    size = sum(file.stat().st_size for file in indexes.glob("*.index*"))
    return {**measures, "bytes": size / records - _KEY_BYTES}


_ours = Trial("dataserver", photos, path=Data.photo_shards)
_folder = Trial("dataserver, a folder", photos, path=Data.photo_folder)
_webdataset = Trial("webdataset", peers.webdataset, "webdataset", folder=Data.photo_shards)["rate"]
_dali = Trial("DALI CPU", peers.dali, "nvidia.dali", folder=Data.photo_shards, shards=True)["rate"]
_large = Trial("10 million in 1,000", many_shards, shard=Data.small_shard, count=1000)
_small = Trial("1 million in 100", many_shards, shard=Data.small_shard, count=100)
_FIRST, _LATER = (f"Tar shards, {x}, no pixel cache" for x in ("first epoch", "later epochs"))
_IMAGES = "images/s"

ROWS = [
    Row("tar-webdataset", _LATER, _IMAGES, _ours["later"], _webdataset, at_least=2.5),
    Row("tar-dali", _LATER, _IMAGES, _ours["later"], _dali, at_least=1.7),
    Row("tar-folder", _LATER, _IMAGES, _ours["later"], _folder["later"], at_least=0.95),
    Row("tar-first-wds", _FIRST, _IMAGES, _ours["first"], _webdataset),
    Row("tar-first-dali", _FIRST, _IMAGES, _ours["first"], _dali),
    Row("tar-first-folder", _FIRST, _IMAGES, _ours["first"], _folder["first"], at_least=0.95),
    Row(
        "shards-time",
        "Starting and indexing",
        "s",
        _large["index_s"],
        _small["index_s"],
        at_most=10,
    ),
    Row(
        "shards-memory",
        "The daemon's peak memory",
        "MiB",
        _large["memory"],
        _small["memory"],
        at_most=10,
    ),
    Row(
        "shards-index", "The index of a sample, less its key", "bytes", _large["bytes"], at_most=40
    ),
    Row("shards-rate", "Labels, shuffled, batch 256", "records/s", _large["rate"], _small["rate"]),
]
