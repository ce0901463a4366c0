"""Indexing a list of ten million lines for the first time. The lines name 100,000 files."""

import os
import tempfile
import time

from benchmarks.daemon import proc_number
from benchmarks.data import _kept
from benchmarks.harness import Row, Trial


@_kept
def long_list(data, path):
    names = [f"n{n // 1000:08d}/n{n:08d}.JPEG" for n in range(data._count(100_000, 1000))]
    for name in names:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(bytes(400))  # Indexing decodes no file.
    lines = "".join(f"{name} {number // 1000}\n" for number, name in enumerate(names))
    with (path / "train.txt").open("w") as file:
        file.writelines([lines] * 100)


def index(seconds, path):
    from dataserver.datasets.catalog import open_dataset
    from dataserver.sources.registry import Opener
    from dataserver_client import DatasetSpec

    with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as cache, Opener() as opener:
        os.environ["DATASERVER_CACHE_DIR"] = cache
        open_dataset(DatasetSpec(f"{path}/train.txt"), opener)
        # getrusage would report the peak of the process that started this one, if that is higher.
        peak = proc_number(os.getpid(), "status", "VmHWM") * 1024
        return {"cpu": time.process_time(), "memory": peak / 1e6}


_first = Trial("10 million lines", index, path=long_list)

ROWS = [
    Row(
        "list-cpu", "CPU time to index a list of ten million lines", "s", _first["cpu"], at_most=60
    ),
    Row("list-memory", "Peak memory of that process", "MB", _first["memory"], at_most=1000),
]
