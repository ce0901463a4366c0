"""The bounded cache of unpacked units."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dataserver.sources.unit_cache import Unit, UnitCache
from dataserver_client import DatasetError
from support.daemon import eventually


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASERVER_CACHE_DIR", str(tmp_path))
    cache = UnitCache(disk_bytes=3000, memory_bytes=0)
    cache.join("owner")
    yield cache
    cache.leave("owner")
    assert not cache.size and not os.listdir(tmp_path)


def unit(number, size=1000, unpack=None):
    return Unit("owner", number, "a.tgz", 1 << 20, unpack or (lambda: [bytes([number]) * size]))


def content(cache, unit):
    with cache.open(unit) as file:
        return file.read()


def test_the_least_recently_used_unit_goes(cache, tmp_path):
    with cache.open(unit(1)) as evicted:
        for number in (0, 2, 0, 3, 4):
            assert content(cache, unit(number)) == bytes([number]) * 1000
            assert sum(x.stat().st_size for x in tmp_path.glob("*/*")) == cache.size <= 3000
        assert evicted.read() == b"\1" * 1000
    assert [n for n in range(5) if cache.holds(unit(n))] == [0, 3, 4] and cache.unpacked == 5


def test_a_unit_is_unpacked_once_however_many_ask(cache):
    go = threading.Event()
    slow = unit(0, unpack=lambda: [b"abc" * go.wait(20)])
    cache.announce(slow)
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(content, cache, slow) for _ in range(4)]
        go.set()
        assert [answer.result(20) for answer in answers] == [b"abc"] * 4
    assert cache.unpacked == 1
    cache.announce(unit(1))
    eventually(lambda: cache.holds(unit(1)))


def test_a_unit_without_room_says_what_to_do_and_leaves_nothing(cache, tmp_path):
    with pytest.raises(DatasetError, match=r"a\.tgz must be unpacked.*DATASERVER_CACHE_DIR"):
        content(cache, unit(0, unpack=lambda: [bytes(2000)] * 2))
    assert not list(tmp_path.glob("*/*"))


def test_a_removed_copy_is_unpacked_again(cache, tmp_path):
    content(cache, unit(1))
    next(tmp_path.glob("*/*")).unlink()
    assert content(cache, unit(1)) == b"\1" * 1000
