"""No byte may depend on how late either stream runs."""

import os
import zlib

import numpy as np
import pytest

from dataserver_client.sampling.base import SamplerState
from support.simulated_device import SimulatedDevice
from support.slot_feed import SlotFeed, numbered

pytestmark = pytest.mark.slow

LAGS = {"copy": (0.002, 0.0), "caller": (0.0, 0.002), "both": (0.001, 0.001)}


def take(feed, steps):
    """Nothing is read meanwhile: that would bring the streams back into step."""
    return [feed.take(SamplerState(0, step))[0].columns for step in steps]


def checksum(columns, read=np.asarray):
    return {name: (x.shape, zlib.crc32(read(x).tobytes())) for name, x in columns.items()}


def wrong(batches, steps, read, make=numbered):
    pairs = zip(steps, batches, strict=True)
    return [step for step, batch in pairs if checksum(batch, read) != checksum(make(step))]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("shared", [True, False], ids=["slots", "staged"])
@pytest.mark.parametrize("late", LAGS)
def test_checksummed_batches(gpu, feeding, read, late, shared):
    gpu.copy_lag_s, gpu.caller_lag_s = LAGS[late]
    usual = 100 if isinstance(gpu, SimulatedDevice) else 10_000
    count = int(os.environ.get("DATASERVER_TEST_BATCHES", usual))
    with feeding(SlotFeed(shared=shared), gpu) as feed:
        for start in range(0, count, 250):
            steps = range(start, min(start + 250, count))
            assert not wrong(take(feed, steps), steps, read)


@pytest.mark.parametrize("depth", [1, 2, 6])
@pytest.mark.parametrize("late", LAGS)
def test_jumps_drop_what_was_prefetched(gpu, feeding, read, late, depth):
    gpu.copy_lag_s, gpu.caller_lag_s = LAGS[late]
    steps = [0, 1, 2, 0, 0, 1, 50, 51, 53, 52, 53, 54, 7, 9, 11, 12] * 2
    with feeding(SlotFeed(), gpu, depth=depth) as feed:
        assert not wrong(take(feed, steps), steps, read)


@pytest.mark.parametrize("shared", [True, False], ids=["slots", "staged"])
@pytest.mark.parametrize("late", LAGS)
def test_buffers_and_slots_grow_under_late_streams(gpu, feeding, read, late, shared):
    def make(step):
        return numbered(step, (2 ** (step // 2), 3, 4, 4))

    gpu.copy_lag_s, gpu.caller_lag_s = (5 * lag for lag in LAGS[late])
    with feeding(SlotFeed(make, shared), gpu) as feed:
        assert not wrong(take(feed, range(14)), range(14), read, make)


@pytest.mark.parametrize("late", LAGS)
def test_batches_outlive_a_close_that_overtakes_the_streams(gpu, feeding, read, late):
    gpu.copy_lag_s, gpu.caller_lag_s = (20 * lag for lag in LAGS[late])
    with feeding(SlotFeed(), gpu) as feed:
        batches = take(feed, range(3))
    assert not wrong(batches, range(3), read)


def test_a_batch_is_ordered_on_the_stream_that_is_current(gpu, feeding, read):
    gpu.copy_lag_s = gpu.caller_lag_s = 0.005
    with feeding(SlotFeed(), gpu) as feed:
        for step in range(0, 12, 3):
            first = take(feed, [step])
            with gpu.other_stream():
                steps = [step + 1, step + 2]
                assert not wrong(take(feed, steps), steps, read)
            assert not wrong(first, [step], read)


def test_taking_does_not_wait_for_the_device(simulated, feeding, read):
    with feeding(SlotFeed(), simulated) as feed:
        with simulated.stalled():
            batches = take(feed, range(4))
        assert not wrong(batches, range(4), read)
