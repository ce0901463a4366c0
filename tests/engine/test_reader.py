"""Read buffers and reading threads grow with the work, within the budget."""

import contextlib
import random
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dataserver.engine.memory import Budget
from dataserver.engine.reader import ReadBuffer, Reader, ReadRequest
from dataserver.engine.settings import Settings
from dataserver_client import LimitError
from support.stepping import SteppedLoop

MB = 1_000_000


def reader_of(read=None, workers=12, memory=8 << 30, threads=1):
    source = SimpleNamespace(path=Path("data"), readers=threads, read=read)
    loop, budget = SteppedLoop(), Budget(memory, 1000)
    reader = Reader(source, loop, budget, Settings(workers=workers, memory=memory))
    return reader, loop, budget


def reserve_all(reader, size):
    return list(iter(lambda: reader.reserve(size), None))


def test_every_worker_can_have_tasks_of_large_records():
    reader, _, budget = reader_of()
    extents = reserve_all(reader, 8 * MB)
    assert 3 * 12 <= len(extents) <= 5 * 12
    for buffer, start, size in extents:
        buffer.free(start, size)
    assert budget.files["input"] == 1
    reader.close()
    assert budget.used["input"] == budget.files["input"] == 0


def test_buffers_keep_to_their_part_of_the_budget():
    reader, _, budget = reader_of(workers=128, memory=1 << 30)
    assert len(reserve_all(reader, 8 * MB)) > 8
    assert budget.used["input"] <= budget.total // 3


def test_small_reads_make_way_for_one_that_is_larger_than_the_buffer():
    reader, _, _ = reader_of(memory=64 << 20)
    buffer, start, size = reader.reserve(1000)
    assert (reader.reserve(30 * MB), reader.reserve(1000)) == (None, None)
    buffer.free(start, size)
    assert reader.reserve(1000) and reader.reserve(30 * MB)


def test_places_never_overlap_and_free_space_is_joined():
    draw, buffer, held = random.Random(0), ReadBuffer(Budget(1 << 30, 100), 1000), {}
    for _ in range(3000):
        if held and draw.random() < 0.5:
            start = draw.choice(list(held))
            buffer.free(start, held.pop(start))
        elif (start := buffer.reserve(size := draw.randint(1, 120))) is not None:
            assert 0 <= start <= 1000 - size
            assert all(start + size <= at or at + length <= start for at, length in held.items())
            held[start] = size
    for start, size in held.items():
        buffer.free(start, size)
    assert buffer.reserve(1000) == 0


def keep_busy(reader):
    into = np.empty(1, np.uint8)

    def submit(_=None):
        reader.submit([ReadRequest(np.arange(1), submit, into, np.zeros(1, np.int64), 64 << 20)])

    for _ in range(8):
        submit()


def test_threads_are_added_only_while_they_are_short_of_cpu_time(monkeypatch):
    """The threads' clock is replaced, so that a busy machine cannot change the outcome."""
    clock = SimpleNamespace(cpu_s=0.0, share=0.02)

    def read(entries, into, starts):
        began = time.monotonic()
        time.sleep(0.005)
        clock.cpu_s += clock.share * (time.monotonic() - began)

    monkeypatch.setattr(time, "thread_time", lambda: clock.cpu_s)
    reader, loop, _ = reader_of(read, workers=6)
    with contextlib.closing(reader):
        loop.ticks.append(reader.adjust_threads)
        keep_busy(reader)
        end = time.monotonic() + 0.7
        loop.until(lambda: reader.threads > 1 or time.monotonic() > end)
        assert reader.threads == 1
        clock.share = 4
        loop.until(lambda: reader.threads == 3)
        clock.share = 0.02
        loop.until(lambda: reader.threads == 1)


@pytest.mark.parametrize("threads", [1, 4])
def test_slow_reads_are_merged_and_spread_over_the_threads(threads):
    calls, done, into = [], [], np.empty(1, np.uint8)

    def read(entries, into, starts):
        calls.append(len(entries))
        time.sleep(0.02)

    reader, loop, _ = reader_of(read, threads=threads)
    with contextlib.closing(reader):
        starts = np.zeros(1, np.int64)
        reader.submit([ReadRequest(starts, done.append, into, starts, 2 << 20) for _ in range(16)])
        loop.until(lambda: len(done) == 16)
    assert (sum(calls), max(calls)) == (16, 16 // threads)


def test_a_system_that_allows_no_more_threads(monkeypatch):
    start, allowed = threading.Thread.start, [True]

    def start_if_allowed(thread):
        if not allowed:
            raise RuntimeError("can't start new thread")
        allowed.pop()
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    reader, loop, _ = reader_of(lambda *_: None, threads=4)
    done, nothing = [], np.zeros(1, np.int64)
    reader.submit([ReadRequest(nothing, done.append, np.empty(1, np.uint8), nothing)])
    loop.until(lambda: done)
    assert (reader.threads, reader.idle, done[0].error) == (1, True, None)
    reader.close()
    with pytest.raises(LimitError, match="cannot start a thread"):
        reader_of()
