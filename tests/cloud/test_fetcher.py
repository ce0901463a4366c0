"""Merging, reading ahead and the window."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from dataserver.sources.remote import store as remote_store
from dataserver.sources.remote.fetcher import RangeFetcher
from dataserver_client import DataChangedError
from support.daemon import eventually
from support.remote import noise, opened, ranges_of, read

CONTENT = noise(12_000_000)
RECORDS = [(offset, 99_000) for offset in range(0, len(CONTENT), 100_000)]


@pytest.fixture(autouse=True)
def fetcher(monkeypatch, bucket):
    (bucket / "x.bin").write_bytes(CONTENT)
    monkeypatch.setattr(remote_store, "FETCHER", fetcher := RangeFetcher())
    return fetcher


def expected(pairs):
    return b"".join(CONTENT[offset : offset + size] for offset, size in pairs)


def test_neighbours_share_a_request_and_the_others_run_at_once(server):
    store, stored = opened("s3://data/x.bin")
    server.forget()
    assert read(store, stored, RECORDS[9::-1]) == expected(RECORDS[9::-1])
    assert len(server.requests) == 1
    server.latency_s = 0.5
    assert read(store, stored, RECORDS[::4]) == expected(RECORDS[::4])
    assert server.most_active >= 15 and sum(server.sent) == 999_000 + 30 * 99_000


def test_reading_ahead_stops_at_the_window_and_fetches_each_byte_once(server, fetcher):
    fetcher.window = 5 << 20
    store, stored = opened("s3://data/x.bin")
    for _ in range(2):  # Each rank announces the same.
        store.advise(ranges_of(stored, RECORDS))
    eventually(lambda: fetcher.fetched == 4 << 20)
    assert read(store, stored, RECORDS[100:101]) == expected(RECORDS[100:101])
    assert fetcher.fetched < (4 << 20) + 120_000
    for record in RECORDS[:100] + RECORDS[101:]:
        assert read(store, stored, [record]) == expected([record])
        assert fetcher.held <= fetcher.window
    assert sum(server.sent) < 1.02 * len(CONTENT) and len(server.requests) < 40


def test_bytes_in_memory_serve_again_only_if_the_object_is_the_same(server, bucket):
    store, stored = opened("s3://data/x.bin")
    store.advise(ranges_of(stored, RECORDS[:10]))
    for _ in range(2):
        assert read(store, stored, RECORDS[:10]) == expected(RECORDS[:10])
    assert sum(server.sent) < 1_000_000
    (bucket / "x.bin").write_bytes(CONTENT[::-1])
    with pytest.raises(DataChangedError):
        read(store, stored, RECORDS[:10])


def test_a_closed_dataset_frees_the_window(fetcher):
    store, stored = opened("s3://data/x.bin")
    store.advise(ranges_of(stored, RECORDS))
    eventually(lambda: fetcher.held)
    del store
    eventually(lambda: not fetcher.held)


@pytest.mark.parametrize("disk_cache", [None, "5MB"])
def test_any_reads_and_hints_on_many_threads_give_the_right_bytes(
    disk_cache, server, fetcher, own_cache
):
    fetcher.window = 3 << 20
    store, stored = opened("s3://data/x.bin", disk_cache=disk_cache)
    faults = random.Random(0)
    server.fault = lambda request: faults.choice([503, "cut", *[None] * 30])

    def work(seed):
        draws = random.Random(seed)

        def pairs():
            sizes = [int(10 ** draws.uniform(0, 6.5)) for _ in range(draws.randint(1, 5))]
            return [(draws.randint(0, len(CONTENT) - size), size) for size in sizes]

        with store.open(stored) as file:
            for _ in range(15):
                store.advise(ranges_of(stored, pairs()))
                wanted = pairs()
                assert read(store, stored, wanted) == expected(wanted)
                file.seek(wanted[0][0] - len(CONTENT), os.SEEK_END)
                assert file.read(wanted[0][1]) == expected(wanted[:1])
            file.seek(-70_000, os.SEEK_END)
            assert file.read() == CONTENT[-70_000:] and not file.read(1)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert 0 < fetcher.held <= fetcher.window
