"""What is fetched from the disk when the page cache holds none of the data."""

import os
from pathlib import Path

import numpy as np
import pytest

from dataserver.sources.base import fetch
from support.data import write_values
from support.reading import opened

COUNT = 256


def fetched():
    """The bytes that this thread has asked of the storage so far."""
    return int(Path("/proc/thread-self/io").read_text().split("read_bytes:")[1].split()[0])


def evict(files):
    for file in files:
        with file.open("rb") as content:
            os.fsync(content.fileno())
            os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture(params=["lmdb", "folder"])
def cold(request, tmp_path):
    """A source of values as large as photographs."""
    if not os.path.exists("/proc/thread-self/io"):
        pytest.skip("this system does not count a thread's reads")
    random = np.random.default_rng(0)
    values = [random.bytes(size) for size in random.integers(20_000, 200_000, COUNT)]
    if request.param == "lmdb":
        write_values(tmp_path, values)
    else:
        for number, value in enumerate(values):
            (tmp_path / f"{number:03d}.jpg").write_bytes(value)
    with opened(tmp_path, format="raw" if request.param == "lmdb" else None) as dataset:
        source = dataset.reads(np.arange(1))[-1].source
        evict(tmp_path.iterdir())
        before = fetched()
        fetch(source, [COUNT // 2])
        if fetched() == before:
            pytest.skip("the temporary folder is not on a disk")
        evict(tmp_path.iterdir())
        yield source


@pytest.mark.parametrize("batch", [1, 16])
def test_shuffled_reads_fetch_little_more_than_they_serve(cold, batch):
    entries, before = np.random.default_rng(1).permutation(COUNT)[:32], fetched()
    for some in entries.reshape(-1, batch):
        fetch(cold, some)
    assert 0.9 <= (fetched() - before) / cold.sizes(entries).sum() <= 1.5


def test_advice_fetches_what_it_names_and_no_more(cold):
    entries = np.array([*range(100, 140), 7, *range(40, 20, -1), 7])
    wanted, before = cold.sizes(np.unique(entries)).sum(), fetched()
    cold.advise(entries[:0])
    cold.advise(entries)
    assert 0.9 <= (fetched() - before) / wanted <= 1.2
