"""Pinning, errors, interruption and the end of a feed. `simulated` fails a test that leaks."""

import os
import signal
import threading

import numpy as np
import pytest

from dataserver_client.connection.server_pool import Cancelled
from dataserver_client.device import stage
from dataserver_client.device.transfer import pinned_block
from dataserver_client.errors import DatasetError, DeviceError, UnavailableError, UsageError
from dataserver_client.sampling.base import SamplerState
from dataserver_client.stats import Meter
from support.slot_feed import SlotFeed, numbered, until


def copy_threads():
    return [thread for thread in threading.enumerate() if thread.name == "dataserver-copy"]


def label(feed, step):
    return feed.take(SamplerState(0, step))[0].columns["label"].get()[0] // 100


def failing(step, error, times=1000):
    failures = [error] * times

    def make(asked):
        if asked == step and failures:
            raise failures.pop()
        return numbered(asked)

    return make


def test_one_thread_runs_ahead_and_allocates_only_at_its_start(simulated, feeding):
    host, meter = SlotFeed(), Meter()
    with feeding(host, simulated, meter=meter, depth=3) as feed:
        assert feed.take(SamplerState(0))[1] == SamplerState(0, 1)
        until(lambda: len(simulated.copies) == 2 * 4)
        allocations = simulated.allocations
        assert [label(feed, step) for step in range(1, 50)] == list(range(1, 50))
        until(lambda: len(host.asked) == 53)
        slots = [memory.ctypes.data for memory in host.memories.values()]
    assert host.asked == list(range(53))
    assert host.threads == simulated.relaxed == {"dataserver-copy"}
    assert simulated.allocations == allocations
    assert sorted(simulated.pin_calls) == sorted(slots)
    assert all(copy.pinned for copy in simulated.copies)
    assert sum(copy.address - 64 in slots for copy in simulated.copies) >= 50
    assert host.closed and not copy_threads()


def test_the_time_of_copies_is_metered(simulated, feeding):
    simulated.copy_lag_s, meter = 0.004, Meter()
    with feeding(SlotFeed(), simulated, meter=meter) as feed:
        for step in range(20):
            label(feed, step)
    assert meter.busy_s["copy"] > 0.02


def test_replaced_slots_are_unpinned_and_unmapped(simulated, feeding):
    with feeding(SlotFeed(lambda step: numbered(step, (4, 3, 8, 8 + step))), simulated) as feed:
        for step in range(40):
            label(feed, step)
        assert len(simulated.pin_calls) >= 40
        assert len(simulated.pinned) <= 8
    with open("/proc/self/maps") as maps:
        assert "test-slot" not in maps.read()


def test_slots_that_cannot_be_pinned_are_staged(simulated, feeding, caplog):
    simulated.can_pin, simulated.copy_lag_s = False, 0.002
    with feeding(SlotFeed(), simulated) as feed:
        images = [feed.take(SamplerState(0, step))[0].columns["image"] for step in range(10)]
    for step, image in enumerate(images):
        np.testing.assert_array_equal(image.get(), numbered(step)["image"])
    assert all(copy.pinned for copy in simulated.copies)
    assert len(simulated.pin_calls) == len(caplog.records) == 1


def test_an_error_comes_in_its_turn(simulated, feeding):
    host = SlotFeed(failing(2, DatasetError("gone")))
    with feeding(host, simulated, depth=4) as feed:
        assert label(feed, 0) == 0
        until(lambda: 2 in host.asked)
        assert label(feed, 1) == 1
        for _ in range(2):
            with pytest.raises(DatasetError, match="gone"):
                label(feed, 2)
    assert host.asked == [0, 1, 2, 2]


def test_an_error_for_a_step_never_taken_is_harmless(simulated, feeding):
    host = SlotFeed(failing(1, UsageError("cannot be split")))
    with feeding(host, simulated) as feed:
        for _ in range(5):
            assert label(feed, 0) == 0
            until(lambda: host.asked[-1] == 1)
        assert [label(feed, step) for step in (5, 6, 7)] == [5, 6, 7]


def test_a_daemon_that_was_away_only_during_prefetch_is_asked_again(simulated, feeding):
    with feeding(SlotFeed(failing(1, UnavailableError("away"), times=1)), simulated) as feed:
        assert label(feed, 0) == 0
        until(lambda: feed._queue._outcomes)
        assert label(feed, 1) == 1
    with (
        feeding(SlotFeed(failing(0, UnavailableError("away"))), simulated) as feed,
        pytest.raises(UnavailableError),
    ):
        label(feed, 0)


def test_a_shortage_of_device_memory_is_named(simulated, feeding):
    simulated.capacity = 100
    with feeding(SlotFeed(), simulated) as feed, pytest.raises(DeviceError, match="no room for"):
        label(feed, 0)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_failed_device_is_an_error_and_no_hang(simulated, feeding, steps_before):
    host = SlotFeed()
    simulated.failure = None if steps_before else "fell off the bus"
    with feeding(host, simulated) as feed:
        for step in range(steps_before):
            label(feed, step)
        simulated.failure = "fell off the bus"
        with pytest.raises(DeviceError, match="fell off"):
            label(feed, steps_before)
    assert host.closed and not copy_threads()


def test_a_wait_can_be_called_off_interrupted_or_closed(simulated, feeding):
    host = SlotFeed()
    host.endless = {1, 6}
    with feeding(host, simulated) as feed:
        with pytest.raises(Cancelled):
            feed.take(SamplerState(0, 1), lambda: 1 in host.asked)
        main = threading.main_thread().ident
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT)).start()
            feed.take(SamplerState(0, 1))
        assert label(feed, 5) == 5
        until(lambda: 6 in host.asked)
    assert not copy_threads()
    with pytest.raises(UsageError, match="closed"):
        label(feed, 6)


def test_close_gives_up_on_a_stuck_device_and_frees_later(simulated, feeding, monkeypatch, caplog):
    monkeypatch.setattr(stage, "_CLOSE_S", 0.05)
    host = SlotFeed()
    with simulated.stalled():
        with feeding(host, simulated) as feed:
            image = feed.take(SamplerState(0))[0].columns["image"]
        until(lambda: host.closed)
        assert "still busy" in caplog.text and simulated.leaks()
    until(lambda: not copy_threads())
    np.testing.assert_array_equal(image.get(), numbered(0)["image"])


def test_a_dropped_feed_ends_its_thread(simulated, feeding):
    host = SlotFeed()
    feed = feeding(host, simulated).thing
    label(feed, 0)
    del feed
    assert host.closed and not copy_threads()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_device_alone(simulated, feeding):
    with feeding(SlotFeed(), simulated) as feed:
        label(feed, 0)
        blocks = [pinned_block(simulated, 16)]
        child = os.fork()
        if not child:
            status = 1
            try:
                signal.alarm(10)
                with pytest.raises(DeviceError, match="spawn"):
                    feed.take(SamplerState(0, 1))
                blocks.clear()
                feed.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert [label(feed, step) for step in range(1, 8)] == list(range(1, 8))
