"""A Device whose streams run late and out of step on threads, so a missing wait is wrong data.

What would be undefined on a GPU (freeing under a copy, say) is noted in `faults`.
"""

import contextlib
import ctypes
import itertools
import math
import mmap
import os
import queue
import random
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np

from dataserver_client.device.base import out_of_memory
from dataserver_client.device.emulated import emulate
from dataserver_client.errors import DeviceError

POISON = 0xEE
_DEADLINE_S = 20
_libc = ctypes.CDLL(None)


class Copy(NamedTuple):
    """One copy from the host."""

    address: int
    size: int
    pinned: bool


class _Stream:
    def __init__(self, faults):
        self._work = queue.SimpleQueue()
        self._faults = faults
        self.put = self._work.put
        self._thread = threading.Thread(target=self._run, name="simulated-stream", daemon=True)
        self._thread.start()

    def _run(self):
        while work := self._work.get():
            try:
                work()
            except Exception as error:
                self._faults.append(repr(error))
            del work

    def synchronize(self):
        reached = threading.Event()
        self.put(reached.set)
        assert reached.wait(_DEADLINE_S), "a simulated stream is stuck"

    def end(self):
        self.put(None)
        self._thread.join(_DEADLINE_S)


class _Mark(threading.Event):
    """One recording of an event."""

    def reach(self):
        self.at = time.perf_counter()
        self.set()


class DeviceArray:
    """Not a NumPy array. As on a GPU, reading it takes its turn on the current stream."""

    def __init__(self, device, values, dtype):
        self._device, self._values = device, values
        self.shape, self.dtype = values.shape, dtype

    def __len__(self):
        return len(self._values)

    def __getitem__(self, rows):
        return DeviceArray(self._device, self._values[rows], self.dtype)

    def reshape(self, shape):
        return DeviceArray(self._device, self._values.reshape(shape), self.dtype)

    def get(self):
        """On the host; bfloat16 comes as its bits."""
        seen = []
        stream = self._device.streams[self._device.current_stream()]
        stream.put(lambda: seen.append(self._values.copy()))
        stream.synchronize()
        return seen[0]


class SimulatedDevice:
    """Each copy or kernel starts up to `copy_lag_s` or `caller_lag_s` late."""

    name = "simulated:0"

    def __init__(self, output="cupy", copy_lag_s=0.0, caller_lag_s=0.0):
        self.output = output
        self.copy_lag_s, self.caller_lag_s = copy_lag_s, caller_lag_s
        self.kernel_lag_s, self.launches = 0.0, []
        self._description = f"simulated device {os.urandom(4).hex()}"
        self.can_pin = True
        self.capacity = math.inf
        self.failure = None  # set it, and every call fails
        self.faults, self.copies, self.pin_calls = [], [], []
        self.allocations = self.kernels = 0
        self.relaxed = set()
        self.pinned, self.events, self.streams = {}, {}, {0: _Stream(self.faults)}
        self._private, self._blocks = {}, {}
        self._arrays = weakref.WeakValueDictionary()
        self._numbers = itertools.count(1)
        self._local = threading.local()
        self._random = random.Random(0)
        self._process = os.getpid()

    def held_bytes(self):
        return sum(memory.size for memory in list(self._private.values()))

    def leaks(self):
        held = {
            "pinned": len(self.pinned),
            "events": len(self.events),
            "streams": len(self.streams) - 1,
            "buffers": len(self._private),
        }
        return {name: count for name, count in held.items() if count}

    def shut_down(self):
        for stream in list(self.streams.values()):
            stream.end()

    @contextlib.contextmanager
    def stalled(self):
        """The caller's stream does nothing until the block ends."""
        gate = threading.Event()
        self.streams[self.current_stream()].put(lambda: gate.wait(_DEADLINE_S))
        try:
            yield
        finally:
            gate.set()

    @contextlib.contextmanager
    def other_stream(self):
        with self.selected():
            self._local.stream = stream = self.new_stream()
        try:
            yield
        finally:
            self._local.stream = 0
            self.streams.pop(stream).end()

    @contextlib.contextmanager
    def selected(self):
        if os.getpid() != self._process:
            os._exit(70)  # CUDA in a forked child
        before, self._local.selected = getattr(self._local, "selected", False), True
        try:
            yield
        finally:
            self._local.selected = before

    def relax_capture(self):
        self._enter()
        self.relaxed.add(threading.current_thread().name)

    def current_stream(self):
        return getattr(self._local, "stream", 0)

    def new_stream(self):
        self._enter()
        self.streams[number := next(self._numbers)] = _Stream(self.faults)
        return number

    def free_stream(self, stream):
        self._enter()
        self.streams.pop(stream).end()

    def new_event(self):
        self._enter()
        self.events[number := next(self._numbers)] = mark = _Mark()
        mark.reach()
        return number

    def free_event(self, event):
        self._enter()
        del self.events[event]

    def record(self, event, stream):
        self._enter()
        assert event in self.events
        self.events[event] = mark = _Mark()
        self.streams[stream].put(mark.reach)

    def wait(self, stream, event):
        self._enter()
        mark = self.events[event]
        self.streams[stream].put(lambda: self._expect(mark.wait(_DEADLINE_S), "an endless wait"))

    def done(self, event):
        self._enter()
        return self.events[event].is_set()

    def elapsed_s(self, start, end):
        return self.events[end].at - self.events[start].at if self.done(end) else 0.0

    def pin(self, address, size):
        self._enter()
        self.pin_calls.append(address)
        self._expect(not self._is_pinned(address, 1), "pinned twice")
        if self.can_pin:
            self.pinned[address] = size
        return self.can_pin

    def unpin(self, address):
        self._enter()
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        unmapped = _libc.msync(start, ctypes.c_size_t(self.pinned.pop(address)), 1)
        self._expect(not unmapped, "unmapped while pinned")

    def allocate_pinned(self, size):
        address = self._new(self._blocks, size)
        self.pinned[address] = size
        return address

    def free_pinned(self, address):
        self._enter()
        del self.pinned[address], self._blocks[address]

    def allocate(self, size):
        self._check_room(size)
        return self._new(self._private, size)

    def free(self, address):
        self._enter()
        self._private.pop(address)[:] = POISON

    def empty(self, shape, dtype):
        self._enter()
        assert dtype != "bfloat16" or self.output == "torch"
        kind = np.dtype("uint16" if dtype == "bfloat16" else dtype)
        size = math.prod(shape) * kind.itemsize
        self._check_room(size)
        memory = np.full(size + 1, POISON, np.uint8)
        self._arrays[memory.ctypes.data] = memory
        # A pool hands out memory that its last owner's work on this stream may still write.
        self._launch(self.current_stream(), self.caller_lag_s, lambda: memory.fill(POISON))
        return DeviceArray(self, np.ndarray(shape, kind, memory), dtype), memory.ctypes.data

    def copy_in(self, target, host, size, stream):
        into, pinned = self._at(target, size), self._is_pinned(host, size)
        self.copies.append(Copy(host, size, pinned))
        taken = None if pinned else ctypes.string_at(host, size)  # the driver stages those at once

        def work():
            assert not pinned or self._is_pinned(host, size), "unpinned during a copy"
            into[:] = np.frombuffer(taken or ctypes.string_at(host, size), np.uint8)

        self._launch(stream, self.copy_lag_s, work)

    def copy(self, target, source, size, stream):
        into, values = self._at(target, size), self._at(source, size)
        self._launch(stream, self.caller_lag_s, lambda: np.copyto(into, values))

    def copy_out(self, host, source, size, stream):
        values = self._at(source, size)

        def work():
            assert self._is_pinned(host, size), "unpinned during a copy"
            ctypes.memmove(host, values.ctypes.data, size)

        self._launch(stream, self.copy_lag_s, work)

    def launch(self, kernel, blocks, arguments, stream):
        self._enter()
        self.launches.append((threading.current_thread().name, stream))
        held = [start for start in self._private if start in arguments]

        def work():
            assert all(start in self._private for start in held), "freed under a kernel"
            emulate(kernel, blocks, arguments)

        self._launch(stream, self.kernel_lag_s, work)

    def description(self):
        return self._description

    def look_up(self, target, source, table, shape, itemsize, stream):
        self.kernels += 1
        count, channels, kind = math.prod(shape), shape[1], f"u{itemsize}"
        assert count and not target % itemsize and not table % itemsize
        into = self._at(target, count * itemsize).view(kind).reshape(shape)
        values = self._at(source, count).reshape(shape)
        rows = self._at(table, channels * 256 * itemsize).view(kind).reshape(channels, 256)
        which = np.arange(channels)[:, None]
        self._launch(stream, self.caller_lag_s, lambda: np.copyto(into, rows[which, values]))

    def _enter(self):
        self._expect(getattr(self._local, "selected", False), "a call outside selected()")
        if self.failure:
            raise DeviceError(self.failure)

    def _expect(self, condition, fault):
        if not condition:
            self.faults.append(fault)

    def _check_room(self, size):
        if size > self.capacity:
            raise out_of_memory(self.name, size)

    def _new(self, pool, size):
        self._enter()
        self.allocations += 1
        memory = np.full(size, POISON, np.uint8)
        pool[memory.ctypes.data] = memory
        return memory.ctypes.data

    def _is_pinned(self, address, size):
        ranges = list(self.pinned.items())
        return any(0 <= address - start <= length - size for start, length in ranges)

    def _at(self, address, size):
        self._enter()
        if (memory := self._arrays.get(address)) is not None and size < memory.size:
            return memory[:size]
        arrays = ((ref.key, ref()) for ref in self._arrays.valuerefs())
        for start, memory in itertools.chain(list(self._private.items()), arrays):
            if memory is not None and 0 <= address - start <= memory.size - size:
                return memory[address - start :][:size]
        raise AssertionError("an address outside device memory")

    def _launch(self, stream, lag_s, work):
        if lag_s:
            late_s = self._random.uniform(0, lag_s)
            self.streams[stream].put(lambda: time.sleep(late_s))
        self.streams[stream].put(work)
