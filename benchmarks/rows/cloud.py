"""Tar shards in a bucket that answers after 50 ms. Its server shares this machine's cores."""

import contextlib
import itertools
import os
import runpy
import tarfile
import tempfile
import time
from pathlib import Path

from benchmarks.daemon import PHOTO_RECIPE, Daemon
from benchmarks.data import Data
from benchmarks.harness import CHECKOUT, Row, Trial
from benchmarks.timing import WORKERS, endless, rate, touch
from dataserver_client import Loader

_LATENCY_S = 0.05
_RECIPE = {**PHOTO_RECIPE, "shuffle": "blocks"}
# So many links to each shard make more data than the daemon keeps in memory after its use.
_COPIES = 2
_SHARDS, _PHOTOS_IN_EACH = 1000, 16


@contextlib.contextmanager
def _bucket():
    """Yield the server and the folder that is s3://data. Each trial has an index of its own."""
    root = Path(tempfile.mkdtemp())
    (root / "data").mkdir()
    os.environ["DATASERVER_CACHE_DIR"] = tempfile.mkdtemp()
    mock = runpy.run_path(str(CHECKOUT / "tests/support/object_server.py"))
    with mock["ObjectServer"](root) as server:
        mock["isolate"](os.environ, tempfile.mkdtemp(), server.url)
        yield server, root / "data"


def epoch(seconds, shards, remote):
    """A first epoch with the index cached. Bytes are counted before it reads for the next."""
    with _bucket() as (server, folder):
        for copy, file in itertools.product(range(_COPIES), Path(shards).iterdir()):
            (folder / f"{copy}-{file.name}").symlink_to(file)
        path = "s3://data/*.tar" if remote else f"{folder}/*.tar"
        with Daemon(path=path) as daemon, daemon.loader() as loader:
            len(loader)
        server.latency_s = _LATENCY_S
        server.forget()
        with Daemon(path=path) as daemon, daemon.loader(**_RECIPE) as loader:
            measures = {}

            def batches():
                for number, batch in enumerate(loader):
                    if number == len(loader) * 3 // 5:
                        status = daemon.status()
                        served = status["sources"][0]["bytes_read"]
                        measures["fetched"] = sum(server.sent) / (
                            served + status["remote"]["bytes_ahead"]
                        )
                    yield batch

            return {"rate": rate(batches()), "cpu_s": daemon.cpu_s(), **measures}


def resume(seconds, shards):
    """From before the Loader is made, so the start of its daemon and workers counts."""
    path = f"s3://data/train-{{0000..{_SHARDS - 1:04}}}.tar"
    options = {"workers": WORKERS, **_RECIPE}
    with _bucket() as (server, folder):
        shard = folder.parent / "shard.tar"
        with tarfile.open(Path(shards, "0.tar")) as whole, tarfile.open(shard, "w") as part:
            for member in itertools.islice(whole, 2 * _PHOTOS_IN_EACH):
                part.addfile(member, whole.extractfile(member))
        for number in range(_SHARDS):
            (folder / f"train-{number:04}.tar").symlink_to(shard)
        with Daemon(path=path) as daemon, daemon.loader(**_RECIPE) as loader:
            state = {**loader.state_dict(), "offset": loader.num_records // 2}
        server.latency_s = _LATENCY_S
        began = time.perf_counter()
        with Loader(path, 64, **options) as loader:
            loader.load_state_dict(state)
            touch(next(endless(loader)))
            return {"s": time.perf_counter() - began}


_remote = Trial("behind 50 ms", epoch, shards=Data.photo_shards, remote=True)
_local = Trial("local disk", epoch, shards=Data.photo_shards, remote=False)

ROWS = [
    Row(
        "remote-rate",
        'Photographs in tar shards, shuffle="blocks", first epoch',
        "images/s",
        _remote["rate"],
        _local["rate"],
        at_least=0.85,
    ),
    Row("remote-bytes", "Bytes fetched for each served", "", _remote["fetched"], at_most=1.1),
    Row(
        "remote-resume",
        "The first batch in the middle of 1,000 remote shards, index cached",
        "s",
        Trial("resume", resume, shards=Data.photo_shards)["s"],
        at_most=3,
    ),
]
