"""One pinned block, streamed in slices or kept resident."""

import contextlib

import numpy as np
import pytest

from dataserver_client.device.resident import DeviceShardMemory
from dataserver_client.device.transfer import pinned_block
from dataserver_client.errors import DeviceError
from dataserver_client.prefetch.fetcher import HostBatch
from dataserver_client.protocol.messages import Opened
from dataserver_client.sampling.base import SamplerState
from dataserver_client.stats import Meter

RANGES = [range(5), range(5, 9), range(9, 12), range(12, 12)]
VALUES = np.arange(12 * 6, dtype=np.float32).reshape(12, 6)


def stripe(device):
    block = pinned_block(device, VALUES.nbytes)
    frames = block.view(np.float32).reshape(VALUES.shape)
    frames[...] = VALUES
    return block, frames


def resident(device, length=12):
    return contextlib.closing(DeviceShardMemory(length, device, Opened(12, (), ""), Meter()))


def store(memory, block, frames, rows):
    batch = HostBatch({"data": frames[rows.start : rows.stop]}, len(rows), [], (0, block))
    return memory.store(batch, rows)["data"]


@pytest.mark.parametrize("lags", [(0.02, 0), (0, 0.05)], ids=["copy", "caller"])
def test_resident_views(gpu, read, lags):
    gpu.copy_lag_s, gpu.caller_lag_s = lags
    with resident(gpu) as memory:
        for rows in RANGES[1:] + RANGES[:1]:
            view = store(memory, *stripe(gpu), rows)
            np.testing.assert_array_equal(read(view), VALUES[rows], strict=True)


def test_resident_rows_cross_once_and_outlive_a_close(simulated, read):
    simulated.copy_lag_s = 0.01
    with resident(simulated) as memory:
        views = [store(memory, *stripe(simulated), rows) for rows in RANGES]
    np.testing.assert_array_equal(np.concatenate([read(view) for view in views]), VALUES)
    assert [copy[1:] for copy in simulated.copies] == [(120, True), (96, True), (72, True)]


def test_a_stripe_beyond_the_device_is_a_clear_error(simulated):
    simulated.capacity = 1 << 20
    with (
        resident(simulated, 1 << 17) as memory,
        pytest.raises(DeviceError, match=r"simulated:0 has no room for 3\.0 MiB"),
    ):
        store(memory, *stripe(simulated), RANGES[0])


def test_a_real_shortage_is_a_clear_error(gpu):
    gpu.capacity = 1 << 40
    for allocate in (gpu.allocate, lambda size: gpu.empty((size,), "uint8")):
        with pytest.raises(DeviceError, match="no room"), gpu.selected():
            allocate(1 << 44)


def test_slices_of_a_block_stream_with_one_copy_each(simulated, feeding, read):
    class Slices:
        block, frames = stripe(simulated)

        def take(self, state, cancelled=None):
            rows = RANGES[state.offset]
            columns = {"data": self.frames[rows.start : rows.stop]}
            return HostBatch(columns, len(rows), [], (0, self.block)), SamplerState(
                0, state.offset + 1
            )

        def close(self):
            pass

    with feeding(Slices(), simulated) as feed:
        for step, rows in enumerate(RANGES):
            data = feed.take(SamplerState(0, step))[0].columns["data"]
            np.testing.assert_array_equal(read(data), VALUES[rows], strict=True)
    start = Slices.block.ctypes.data
    assert simulated.copies == [(start + 24 * x.start, 24 * len(x), True) for x in RANGES[:3]]
    assert not simulated.pin_calls
    del Slices.block, Slices.frames
