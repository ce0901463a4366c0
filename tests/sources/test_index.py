import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dataserver.sources import index
from dataserver_client.errors import DataChangedError
from support.data import write_datums
from support.reading import database, decode, entries_of, load, opened, was_indexed

COUNT = 5000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    images = np.zeros((COUNT, 1, 2, 2), np.uint8)
    return write_datums(tmp_path_factory.mktemp("data") / "db", images, range(COUNT))


def assert_right(columns):
    assert columns["label"].tolist() == list(range(COUNT))
    assert columns["key"] == [f"{n:08d}" for n in range(COUNT)]


def overwrite(file, content, keep_time):
    before = file.stat()
    file.write_bytes(content)
    if keep_time:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def flipped(content, at):
    damaged = bytearray(content)
    damaged[at] ^= 1
    return damaged


def test_index_is_built_once(path, cache):
    assert [was_indexed(path), was_indexed(path)] == [True, False]


@pytest.mark.parametrize("mapped", [False, True])
def test_damaged_index_is_rebuilt(path, cache, monkeypatch, mapped):
    if mapped:
        monkeypatch.setattr(index, "READ_WHOLE_BYTES", 0)
    was_indexed(path)
    (file,) = cache.iterdir()
    sound = file.read_bytes()
    places = [*range(0, len(sound), 15_001), -1, -6, -12, -40, -430]
    for content in [
        b"",
        sound[:5],
        sound[:-1],
        sound[:50_000],
        *(flipped(sound, p) for p in places),
    ]:
        overwrite(file, content, keep_time=not mapped)
        assert was_indexed(path)
        assert_right(load(path))


@pytest.mark.parametrize("column", ["offsets", "sizes", "keys", "keys.bounds"])
def test_silent_rot_in_a_mapped_index_is_caught_before_use(path, cache, monkeypatch, column):
    monkeypatch.setattr(index, "READ_WHOLE_BYTES", 0)
    with database(path) as source:
        expected, whole = entries_of(source), source.index.whole
        at = whole(column)[4200:].ctypes.data - whole("offsets").ctypes.data
    (file,) = cache.iterdir()
    overwrite(file, flipped(file.read_bytes(), at), keep_time=True)
    with database(path) as source:
        with pytest.raises(DataChangedError, match="damaged and has been removed"):
            entries_of(source)
        assert source.changed()
    with database(path) as source:
        assert entries_of(source) == expected


def test_rot_that_opening_meets_costs_only_a_rebuild(path, cache, monkeypatch):
    monkeypatch.setattr(index, "READ_WHOLE_BYTES", 0)
    was_indexed(path)
    (file,) = cache.iterdir()
    overwrite(file, flipped(file.read_bytes(), 0), keep_time=True)
    assert_right(load(path))


def test_unwritable_cache_still_works(path, monkeypatch, caplog):
    monkeypatch.setenv("DATASERVER_CACHE_DIR", os.devnull + "/cache")
    assert_right(load(path))
    assert "DATASERVER_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("room", [1000, 100_000])
def test_full_cache_still_works_and_keeps_no_part(path, cache, room):
    script = (
        "import resource, sys\n"
        "from dataserver.datasets.catalog import DatasetSpec, Opener, open_dataset\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))\n"
        "print(open_dataset(DatasetSpec(sys.argv[1]), Opener()).length)"
    )
    run = subprocess.run([sys.executable, "-c", script, path], capture_output=True, timeout=60)
    assert int(run.stdout) == COUNT
    assert b"cannot keep an index" in run.stderr
    assert not list(cache.iterdir())


def test_concurrent_builders_agree(path, cache):
    with ThreadPoolExecutor(6) as pool:
        for columns in pool.map(load, [path] * 6, timeout=60):
            assert_right(columns)
    assert len(list(cache.iterdir())) == 1
    with opened(path) as dataset:
        assert decode(dataset, [4321])["label"] == [4321]
    assert not was_indexed(path)
