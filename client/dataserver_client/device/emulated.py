"""The Device that runs the kernels as host code, for checking a pipeline without a GPU."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import platform
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dataserver_client.common.folders import cache_folder
from dataserver_client.common.schema import Bytes
from dataserver_client.device import kernels
from dataserver_client.device.base import Event, Stream
from dataserver_client.errors import DeviceError
from dataserver_client.output import import_torch

EMULATED = "emulated"

# A fused multiply-add would round differently from the CPU route.
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC")
_COMPILE_TIMEOUT_S = 600
_seeds = itertools.count()


def host_source() -> str:
    entries = "".join(f"EMULATE({kernel.name})\n" for kernel in kernels.KERNELS)
    files = dict.fromkeys(name for names in kernels.MODULES.values() for name in names)
    return "".join(map(kernels.read, ("emulator.h", *files))) + entries


def compile_for_host(source: str) -> ctypes.CDLL:
    """The library is cached. CXX and CXXFLAGS choose the compiler and add to its flags."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", "")), "-xc++", "-"]
    host = (platform.machine(), platform.libc_ver())  # Different hosts may share a home folder.
    digest = hashlib.sha256(repr((command, host, source)).encode()).hexdigest()[:24]
    cached = cache_folder() / "kernels" / f"{digest}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(cached))
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
    is_writable = os.access(cached.parent, os.W_OK)
    with tempfile.TemporaryDirectory(dir=cached.parent if is_writable else None) as folder:
        built = Path(folder, cached.name)
        try:
            subprocess.run(
                [*command, "-o", built],
                input=source,
                text=True,
                capture_output=True,
                check=True,
                timeout=_COMPILE_TIMEOUT_S,
            )
            return ctypes.CDLL(str(built.replace(cached) if is_writable else built))
        except (OSError, subprocess.SubprocessError) as error:
            cause = str(getattr(error, "stderr", None) or error).strip()[-2000:]
            raise DeviceError(
                f'device="emulated" needs a C++17 compiler, but {compiler[0]} failed: {cause}. '
                "Install g++ or clang++, or name one in CXX"
            ) from None


@functools.cache
def _library() -> ctypes.CDLL:
    return compile_for_host(host_source())


def emulate(
    kernel: kernels.Kernel, blocks: int, arguments: Sequence[int], library: Any = None
) -> None:
    """Run a kernel now. Each launch takes its threads in a different order."""
    given = (ctypes.c_uint64 * len(arguments))(*arguments)
    entry = (library or _library())[f"emulate_{kernel.name}"]
    if block := entry(blocks, kernel.threads, given, next(_seeds) % (1 << 30)):
        raise DeviceError(
            f"the threads of {kernel.name}'s block {block - 1} wait at different barriers"
        )


class EmulatedDevice:
    """Its memory is the host's, and all its work is done by the time that a call returns."""

    name = EMULATED

    def __init__(self, output: str) -> None:
        self.output = output
        self._torch = import_torch() if output == "torch" else None
        self._memory: dict[int, Bytes] = {}
        self._events: dict[Event, float] = {}
        self._numbers = itertools.count(1)
        _library()

    def description(self) -> str:
        return "the emulated device"

    def selected(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def relax_capture(self) -> None:
        pass

    def current_stream(self) -> Stream:
        return Stream(0)

    def new_stream(self) -> Stream:
        return Stream(0)

    def free_stream(self, stream: Stream) -> None:
        pass

    def new_event(self) -> Event:
        self.record(event := Event(next(self._numbers)), Stream(0))
        return event

    def free_event(self, event: Event) -> None:
        del self._events[event]

    def record(self, event: Event, stream: Stream) -> None:
        self._events[event] = time.perf_counter()

    def wait(self, stream: Stream, event: Event) -> None:
        pass

    def done(self, event: Event) -> bool:
        return True

    def elapsed_s(self, start: Event, end: Event) -> float:
        return self._events[end] - self._events[start]

    def pin(self, address: int, size: int) -> bool:
        return True

    def unpin(self, address: int) -> None:
        pass

    def allocate(self, size: int) -> int:
        memory = np.empty(size, np.uint8)
        self._memory[memory.ctypes.data] = memory
        return memory.ctypes.data

    def free(self, address: int) -> None:
        del self._memory[address]

    allocate_pinned, free_pinned = allocate, free

    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        if self._torch:
            tensor = self._torch.empty(shape, dtype=getattr(self._torch, dtype), device="cpu")
            return tensor, tensor.data_ptr()
        array = np.empty(shape, dtype)
        return array, array.ctypes.data

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        ctypes.memmove(target, source, size)

    copy_in = copy_out = copy

    def launch(
        self, kernel: kernels.Kernel, blocks: int, arguments: Sequence[int], stream: Stream
    ) -> None:
        emulate(kernel, blocks, arguments)

    def look_up(
        self,
        target: int,
        source: int,
        table: int,
        shape: tuple[int, int, int],
        itemsize: int,
        stream: Stream,
    ) -> None:
        arguments = (target, source, table, shape[0] * shape[1] * shape[2], *shape[1:])
        emulate(kernels.LOOK_UP[itemsize], 2, arguments)  # Each block costs many context switches.
