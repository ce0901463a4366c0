"""The Device for NVIDIA GPUs. No other file calls CuPy."""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from dataserver_client.device import kernels
from dataserver_client.device.base import Device, Event, Stream, out_of_memory
from dataserver_client.device.emulated import EMULATED, EmulatedDevice
from dataserver_client.errors import DeviceError
from dataserver_client.launchers import find_launch
from dataserver_client.output import import_torch
from dataserver_client.ranks import local_rank

# CUDA's numbers, where CuPy has no name for them.
_NO_MEMORY, _NOT_INITIALIZED, _NOT_READY = 2, 3, 600
_REGISTER_PORTABLE = 1
_MOST_LOOK_UP_BLOCKS = 1 << 14

_chose_by_rank = False


def open_device(name: str, output: str) -> Device:
    """Open a device. `name` is "cuda:N", or "cuda" for the current GPU or else the local rank's."""
    if name == EMULATED:
        return EmulatedDevice(output)
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f'device="{name}" needs CuPy, which cannot be imported ({error}). Install the extra '
            "`cuda12` or `cuda13` to match the driver, as in `pip install '.[cuda12]'` in "
            "dataserver's folder, or pass device=None"
        ) from None
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        way_out = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or pass device=None"
        if getattr(error, "status", None) == _NOT_INITIALIZED:
            way_out = 'If this process was forked after CUDA was used, start it with "spawn"'
        raise DeviceError(f'device="{name}" finds no usable GPU ({error}). {way_out}') from None
    torch = import_torch() if output == "torch" else None
    if torch and not torch.cuda.is_available():
        raise DeviceError(
            'this PyTorch cannot use CUDA. Install a CUDA build, or pass output="cupy"'
        )
    # A thread has no context until it sets or uses a device.
    current = cupy.cuda.runtime.getDevice() if cupy.cuda.driver.ctxGetCurrent() else None
    return CudaDevice(choose_gpu(name, count, current), cupy, torch)


def choose_gpu(name: str, count: int, current: int | None = None) -> int:
    """Which of `count` GPUs "cuda:N" or "cuda" means. `current` is the thread's, if it has one."""
    number, origin = _named_gpu(name) if name != "cuda" else _implied_gpu(count, current)
    if number >= count:
        raise DeviceError(
            f"{origin} names GPU {number}, but this process sees {count}, numbered from 0. Name "
            'one of those, as in device="cuda:0", or change CUDA_VISIBLE_DEVICES'
        )
    return number


def _named_gpu(name: str) -> tuple[int, str]:
    number = name.removeprefix("cuda:")
    if number == name or not number.isdecimal():
        raise DeviceError(f'device must be "cuda" or "cuda:N", not {name!r}')
    return int(number), f'device="{name}"'


def _implied_gpu(count: int, current: int | None) -> tuple[int, str]:
    global _chose_by_rank
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        # An earlier loader may have initialised torch, whose current device is then still 0.
        if (number := torch.cuda.current_device()) or not _chose_by_rank:
            return number, "torch's current device"
    elif current is not None:
        return current, "the current device"
    _chose_by_rank = True
    if (rank := local_rank()) is not None:
        return rank, "LOCAL_RANK"
    # A launcher may show each task only its own GPUs, or start more tasks than there are GPUs.
    launch = find_launch()
    return ((launch and launch.local_rank()) or 0) % max(count, 1), 'device="cuda"'


@functools.cache
def _compiled(cupy: Any, number: int, kernel: kernels.Kernel) -> Any:
    """CuPy compiles each module once for each kind of GPU, and keeps it on disk."""
    try:
        source = kernels.source(kernel.module)
        return cupy.RawKernel(source, kernel.name, kernels.NVRTC_OPTIONS).kernel
    except Exception as error:
        raise DeviceError(
            f"the kernel {kernel.name} cannot be compiled for cuda:{number} ({error}). Install "
            "NVRTC, which CuPy's [ctk] extra brings, or pass device=None"
        ) from error


class CudaDevice:
    """A Device that calls CUDA through CuPy. With `torch`, its results are tensors."""

    def __init__(self, number: int, cupy: Any, torch: Any = None) -> None:
        self.name = f"cuda:{number}"
        self.output = "torch" if torch else "cupy"
        self._number = number
        self._cupy, self._torch = cupy, torch
        self._runtime, self._driver = cupy.cuda.runtime, cupy.cuda.driver
        self._context: int | None = None

    def description(self) -> str:
        card = self._runtime.getDeviceProperties(self._number)["name"].decode()
        major, minor = divmod(self._runtime.driverGetVersion() // 10, 100)
        return f"{self.name} ({card}, with a driver for CUDA {major}.{minor})"

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        try:
            before = self._driver.ctxGetCurrent()
            if before != self._context:
                self._runtime.setDevice(self._number)
                self._context = self._driver.ctxGetCurrent() or None
            try:
                yield
            finally:
                # Going back by setDevice would make a context on GPU 0 in every rank.
                if before != self._context:
                    self._driver.ctxSetCurrent(before)
                    # CuPy binds a context only before a thread's first kernel on each GPU. So a
                    # thread that is on this GPU must keep ours, or its next kernel finds none.
                    if not before and self._runtime.getDevice() == self._number:
                        self._driver.ctxSetCurrent(self._context or 0)
        except (self._runtime.CUDARuntimeError, self._driver.CUDADriverError) as error:
            raise DeviceError(
                f"{self.name} failed: {error}. The cause may be any earlier kernel of this "
                "process; CUDA_LAUNCH_BLOCKING=1 shows which"
            ) from error

    def relax_capture(self) -> None:
        # CuPy does not wrap this call.
        mode = ctypes.c_int(self._runtime.streamCaptureModeRelaxed)
        status = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        self._driver.check_status(status)

    def current_stream(self) -> Stream:
        if self._torch:
            return Stream(self._torch.cuda.current_stream(self._number).cuda_stream)
        return Stream(self._cupy.cuda.get_current_stream(self._number).ptr)

    def new_stream(self) -> Stream:
        return Stream(self._runtime.streamCreateWithFlags(self._runtime.streamNonBlocking))

    def free_stream(self, stream: Stream) -> None:
        self._runtime.streamDestroy(stream)

    def new_event(self) -> Event:
        return Event(self._runtime.eventCreateWithFlags(self._runtime.eventDefault))

    def free_event(self, event: Event) -> None:
        self._runtime.eventDestroy(event)

    def record(self, event: Event, stream: Stream) -> None:
        self._runtime.eventRecord(event, stream)

    def wait(self, stream: Stream, event: Event) -> None:
        self._runtime.streamWaitEvent(stream, event)

    def done(self, event: Event) -> bool:
        status = self._runtime.eventQuery(event)  # returns a failure rather than raising it
        if status not in (0, _NOT_READY):
            raise self._runtime.CUDARuntimeError(status)
        return not status

    def elapsed_s(self, start: Event, end: Event) -> float:
        return float(self._runtime.eventElapsedTime(start, end)) / 1000

    def pin(self, address: int, size: int) -> bool:
        try:
            self._runtime.hostRegister(address, size, _REGISTER_PORTABLE)
        except self._runtime.CUDARuntimeError:
            return False
        return True

    def unpin(self, address: int) -> None:
        self._runtime.hostUnregister(address)

    def allocate_pinned(self, size: int) -> int:
        try:
            return int(self._runtime.hostAlloc(size, self._runtime.hostAllocPortable))
        except self._runtime.CUDARuntimeError as error:
            if error.status != _NO_MEMORY:
                raise
            raise DeviceError(
                f"the host cannot pin {size / 2**20:,.1f} MiB more. Use smaller batches, or free "
                "some memory"
            ) from None

    def free_pinned(self, address: int) -> None:
        self._runtime.freeHost(address)

    def allocate(self, size: int) -> int:
        try:
            return int(self._runtime.malloc(size))
        except self._runtime.CUDARuntimeError as error:
            if error.status != _NO_MEMORY:
                raise
            raise out_of_memory(self.name, size) from None

    def free(self, address: int) -> None:
        self._runtime.free(address)

    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        torch = self._torch
        shortage = torch.cuda.OutOfMemoryError if torch else MemoryError
        try:
            if torch:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self.name)
                return tensor, tensor.data_ptr()
            array = self._cupy.empty(shape, dtype)
            return array, array.data.ptr
        except shortage as error:
            itemsize = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
            raise out_of_memory(self.name, math.prod(shape) * itemsize) from error

    def copy_in(self, target: int, host: int, size: int, stream: Stream) -> None:
        self._runtime.memcpyAsync(target, host, size, self._runtime.memcpyHostToDevice, stream)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDeviceToDevice, stream)

    def copy_out(self, host: int, source: int, size: int, stream: Stream) -> None:
        self._runtime.memcpyAsync(host, source, size, self._runtime.memcpyDeviceToHost, stream)

    def launch(
        self, kernel: kernels.Kernel, blocks: int, arguments: Sequence[int], stream: Stream
    ) -> None:
        # The stream is passed by hand, since `with stream` would undo the caller's `Stream.use()`.
        _compiled(self._cupy, self._number, kernel)(
            (blocks,),
            (kernel.threads,),
            tuple(map(np.uint64, arguments)),
            0,
            SimpleNamespace(ptr=stream),
        )

    def look_up(
        self,
        target: int,
        source: int,
        table: int,
        shape: tuple[int, int, int],
        itemsize: int,
        stream: Stream,
    ) -> None:
        kernel, count = kernels.LOOK_UP[itemsize], math.prod(shape)
        blocks = min(-(-count // kernel.threads), _MOST_LOOK_UP_BLOCKS)
        self.launch(kernel, blocks, (target, source, table, count, *shape[1:]), stream)
