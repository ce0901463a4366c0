"""`gpu` is the simulated device, and then a real one under CuPy and under torch if there is one."""

import contextlib
import functools
import os
import random

import numpy as np
import pytest

from dataserver_client.common.schema import Field
from dataserver_client.device import open_device
from dataserver_client.device.cuda import CudaDevice
from dataserver_client.device.stage import BackgroundStage, UploadWork
from dataserver_client.errors import DeviceError
from dataserver_client.protocol.messages import Opened
from dataserver_client.stats import Meter
from dataserver_client.transforms import to_dict
from support.simulated_device import SimulatedDevice

_SCHEMA = (Field("image", "image", "uint8"), Field("label", "array", "int64"))
_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long began = clock64(); clock64() - began < cycles;) {}
}"""


class LaggingCuda(CudaDevice):
    """A real GPU whose streams can be made as late as the simulated ones."""

    copy_lag_s = caller_lag_s = kernel_lag_s = 0.0

    def __init__(self, plain):
        super().__init__(plain._number, plain._cupy, plain._torch)
        self._random = random.Random(0)
        with self.selected():
            self._spin = self._cupy.RawKernel(_SPIN, "spin").kernel

    def copy_in(self, target, host, size, stream):
        self._lag(stream, self.copy_lag_s)
        super().copy_in(target, host, size, stream)

    def launch(self, kernel, blocks, arguments, stream):
        self._lag(stream, self.kernel_lag_s)
        super().launch(kernel, blocks, arguments, stream)

    def empty(self, shape, dtype):
        self._lag(self.current_stream(), self.caller_lag_s)
        return super().empty(shape, dtype)

    @contextlib.contextmanager
    def other_stream(self):
        torch, cupy = self._torch, self._cupy
        stream = torch.cuda.Stream() if torch else cupy.cuda.Stream(non_blocking=True)
        with torch.cuda.stream(stream) if torch else stream:
            yield
        stream.synchronize()

    def _lag(self, stream, most_s):
        if most_s:
            cycles = np.int64(self._random.uniform(0, most_s) * 1.5e9)
            self._spin((1,), (1,), (cycles,), 0, type("Stream", (), {"ptr": stream}))


@functools.cache
def _why_no_gpu():
    try:
        open_device("cuda", "cupy")
    except DeviceError as error:
        return str(error)
    return None


@pytest.fixture
def simulated():
    device = SimulatedDevice(output="torch")
    yield device
    leaks = device.leaks()
    device.shut_down()
    assert not device.faults
    assert device.failure or not leaks


@pytest.fixture(params=["simulated", "cupy", "torch"])
def gpu(request):
    if request.param == "simulated":
        return request.getfixturevalue("simulated")
    if reason := _why_no_gpu():
        (pytest.fail if os.environ.get("DATASERVER_TEST_GPU") else pytest.skip)(reason)
    pytest.importorskip(request.param)
    return LaggingCuda(open_device("cuda", request.param))


@pytest.fixture
def read():
    """Brings a device array to the host, after the work of the current stream."""

    def read(array):
        assert not isinstance(array, np.ndarray)
        if hasattr(array, "get"):
            return array.get()
        import torch

        assert array.is_cuda
        return (array.view(torch.uint16) if array.dtype == torch.bfloat16 else array).cpu().numpy()

    return read


@pytest.fixture
def feeding():
    """Makes a device stage for a `with` block."""

    def feeding(host, device, closing=None, layout="NCHW", schema=_SCHEMA, meter=None, depth=2):
        opened = Opened(1000, schema, "", closing=closing and to_dict(closing))
        work = UploadWork(device, opened, layout, meter or Meter())
        return contextlib.closing(BackgroundStage(host, work, depth))

    return feeding
