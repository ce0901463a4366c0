import fcntl
import gc
import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from dataserver.sources.remote import disk_cache
from dataserver.sources.remote.disk_cache import PAGE, DiskCache
from support.daemon import Daemon, digests, eventually
from support.remote import noise, opened, read

CONTENT = np.frombuffer(noise(300 * PAGE + 77), np.uint8)
SIZE = len(CONTENT)


def used(folder):
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum(max(status.st_size, status.st_blocks * 512) for status in files)


def pages_held(cache, identity):
    """Fails if any page that the cache gives is wrong."""
    count = 0
    for start in range(0, SIZE, PAGE):
        into = np.zeros(min(PAGE, SIZE - start), np.uint8)
        if cache.read(identity, SIZE, start, into) is None:
            assert into.tobytes() == CONTENT[start : start + PAGE].tobytes()
            count += 1
    return count


def fill(cache, identity):
    cache.in_use.add(identity)
    for start in range(0, SIZE, 7 * PAGE):
        cache.write(identity, SIZE, start, CONTENT[start : start + 7 * PAGE])


def test_later_epochs_and_other_daemons_fetch_nothing(server, bucket, own_cache):
    np.save(bucket / "a.npy", CONTENT[:3_000_000].reshape(100, -1))
    with Daemon("a=s3://data/a.npy", "--disk-cache=1GB") as daemon:
        first = digests(daemon.loader("a", 10, shuffle=True), 2)
        assert sum(server.sent) < 3_200_000
        daemon.kill()
        server.forget()
        daemon.start()
        assert digests(daemon.loader("a", 10, shuffle=True), 2) == first
        assert sum(server.sent) < 10


def test_a_replaced_object_is_not_served_from_the_cache(bucket, own_cache):
    for seed in range(2):
        (bucket / "x.bin").write_bytes(content := noise(100_000, seed))
        store, stored = opened("s3://data/x.bin", disk_cache="1GB")
        for _ in range(2):
            assert (
                read(store, stored, [(40_000, 60_000), (5, 10)]) == content[40_000:] + content[5:15]
            )


def test_the_limit_holds_and_only_other_datasets_make_room(tmp_path):
    cache = DiskCache(tmp_path / "c", 6_000_000)
    fill(cache, "aa")
    assert 5_500_000 < used(cache.folder) <= 6_000_000 and pages_held(cache, "aa") > 170
    del cache
    gc.collect()
    cache = DiskCache(tmp_path / "c", 6_000_000)
    fill(cache, "bb")
    assert used(cache.folder) <= 6_000_000
    assert pages_held(cache, "bb") > 170 and not pages_held(cache, "aa")


@pytest.mark.parametrize("seed", range(6))
def test_damage_is_a_miss_and_is_repaired(seed, tmp_path):
    cache, draws = DiskCache(tmp_path / "c", 1 << 30), random.Random(seed)
    fill(cache, "cc")
    first, second = sorted(cache.folder.glob("cc/*"))
    content = bytearray(first.read_bytes())
    if seed == 0:
        content = second.read_bytes()
    elif seed < 3:
        del content[draws.randrange(1000 if seed == 1 else len(content)) :]
    else:
        content[draws.randrange(2048 if seed == 3 else len(content))] ^= 1
    first.write_bytes(content)
    assert pages_held(cache, "cc") < 301
    fill(cache, "cc")
    assert pages_held(cache, "cc") == 301


def write_for_ever(folder, first):
    for number in range(first, 1 << 30, 2):
        fill(DiskCache(folder, 25_000_000), f"{number % 10}x")


def test_writers_that_are_killed_leave_no_wrong_page_and_keep_the_limit(tmp_path):
    cache = DiskCache(tmp_path / "c", 25_000_000)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    for _ in range(3):
        began = time.time()
        writers = [
            subprocess.Popen([sys.executable, __file__, cache.folder, str(n)], env=environment)
            for n in range(2)
        ]
        try:
            for name in ("2x", "3x"):
                eventually(lambda: changed_since(cache.folder / name, began))  # noqa: B023
            assert sum(pages_held(cache, f"{number}x") for number in range(10))
        finally:
            for writer in writers:
                writer.kill()
                writer.wait(20)
        assert used(cache.folder) <= 25_000_000
        assert sum(pages_held(cache, f"{number}x") for number in range(10))


def changed_since(folder, moment):
    return folder.exists() and folder.stat().st_mtime > moment


def test_a_write_that_fails_halfway_costs_only_the_cache(tmp_path, caplog):
    cache = DiskCache(tmp_path / "c", 1 << 30)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        fill(cache, "dd")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert pages_held(cache, "dd") == 28 and len(caplog.records) == 1
    fill(later := DiskCache(cache.folder, 1 << 30), "dd")
    assert pages_held(later, "dd") == 301


@pytest.mark.parametrize("trouble", ["full", "unwritable", "locked"])
def test_data_is_served_without_a_cache_that_cannot_be_written(
    trouble, bucket, own_cache, monkeypatch, caplog
):
    (bucket / "x.bin").write_bytes(content := noise(100_000))
    own_cache.parent.mkdir()
    own_cache.touch() if trouble == "unwritable" else own_cache.mkdir()
    if trouble == "full":
        monkeypatch.setattr(
            os, "fstatvfs", lambda fd: os.statvfs_result([4096, 4096, 1000] + [0] * 7)
        )
    monkeypatch.setattr(disk_cache, "_LOCK_WAIT_S", 0.05)
    with (own_cache / "used" if trouble == "locked" else bucket / "other").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        store, stored = opened("s3://data/x.bin", disk_cache="1GB")
        assert store.content(stored) == content == store.content(stored)
    assert len(caplog.records) == 1 and not list(own_cache.parent.glob("objects/*/*"))


if __name__ == "__main__":
    write_for_ever(Path(sys.argv[1]), int(sys.argv[2]))
