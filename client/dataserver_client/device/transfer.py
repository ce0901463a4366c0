"""Asynchronous copies to a GPU, and the page-locked host memory that they must start from."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dataserver_client.common.schema import Array, Bytes
from dataserver_client.common.shm import MappingOwner
from dataserver_client.connection.server_pool import Cancel, Cancelled
from dataserver_client.device.base import Device, Event, Stream
from dataserver_client.errors import DeviceError

log = logging.getLogger("dataserver")

_ALIGNMENT = 256


class Polling(NamedTuple):
    """Each pause is a share of the wait so far, within these bounds."""

    shortest_s: float = 50e-6
    longest_s: float = 2e-3
    share: float = 1 / 8


_PROMPT = Polling()


class _PinnedOwner(MappingOwner):
    pass


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def movable(column: object) -> bool:
    """Whether the column is an array of a dtype that GPUs support. Long doubles are not."""
    if not isinstance(column, np.ndarray):
        return False
    return column.dtype.kind in "biufc" and column.dtype.char not in "gG"


def lies_within(array: Array, block: Bytes | None) -> bool:
    """Whether the array can be copied to a device straight from the block."""
    if block is None or not array.flags.c_contiguous or not array.dtype.isnative:
        return False
    return 0 <= address_of(array) - address_of(block) <= block.size - array.nbytes


def pinned_block(device: Device, size: int) -> Bytes:
    """New pinned memory. It is freed with its last view."""
    with device.selected():
        address = device.allocate_pinned(max(size, 1))
    interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
    owner = _PinnedOwner(interface)
    weakref.finalize(owner, _free_block, device, address, os.getpid()).atexit = False
    return np.asarray(owner)


def pinned_copies(device: Device, arrays: Mapping[str, Array]) -> tuple[dict[str, Array], Bytes]:
    """The arrays, one after another in a new pinned block, and that block."""
    sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays.values()]
    block, copies, offset = pinned_block(device, sum(sizes)), {}, 0
    for (name, array), size in zip(arrays.items(), sizes, strict=True):
        copies[name] = np.ndarray(array.shape, array.dtype.newbyteorder("="), block, offset)
        copies[name][...] = array
        offset += size
    return copies, block


def _free_block(device: Device, address: int, process: int) -> None:
    if process == os.getpid():
        with contextlib.suppress(DeviceError), device.selected():
            device.free_pinned(address)


class _Pin(NamedTuple):
    memory: "weakref.ref[Bytes]"  # It dies once no connection or batch refers to it.
    mapping: object  # keeps the pages mapped until they are unpinned
    pinned: bool


class Pins:
    """Pins each slot's memory once, and unpins it before it is unmapped."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pins: dict[int, _Pin] = {}
        self._warned = False

    def pin(self, memory: Bytes) -> bool:
        """Whether `memory` is pinned now. It stays so for as long as that array lives."""
        if isinstance(memory.base, _PinnedOwner):
            return True
        self.sweep()
        address = address_of(memory)
        if address not in self._pins:
            pinned = self._device.pin(address, memory.nbytes)
            mapping = memory if memory.base is None else memory.base
            self._pins[address] = _Pin(weakref.ref(memory), mapping, pinned)
            if not pinned and not self._warned:
                self._warned = True
                log.warning(
                    "dataserver: the driver will not pin shared memory, so batches take one more "
                    "copy on their way to %s",
                    self._device.name,
                )
        return self._pins[address].pinned

    def sweep(self) -> None:
        """Unpin the memory that no longer belongs to a slot."""
        for address in [address for address, pin in self._pins.items() if pin.memory() is None]:
            self._release(address)

    def close(self) -> None:
        for address in list(self._pins):
            self._release(address)

    def _release(self, address: int) -> None:
        if self._pins[address].pinned:
            self._device.unpin(address)
        del self._pins[address]


def await_event(
    device: Device, event: Event, cancelled: Cancel = None, polling: Polling = _PROMPT
) -> None:
    """Block this thread until the event is done. CUDA's own wait cannot be interrupted."""
    began = time.perf_counter()
    while not device.done(event):
        if cancelled and cancelled():
            raise Cancelled
        pause_s = (time.perf_counter() - began) * polling.share
        time.sleep(min(max(pause_s, polling.shortest_s), polling.longest_s))


class Transfer:
    """A reusable set of copies on one stream. Use it inside `device.selected()`."""

    def __init__(self, device: Device, stream: Stream) -> None:
        self._device = device
        self._stream = stream
        self._started, self._copied = device.new_event(), device.new_event()
        self._held: object = None

    def start(self, copies: Sequence[tuple[int, Array]], after: Event, keep: object = None) -> None:
        """Copy each contiguous, pinned array to its address, once `after` has happened.

        The arrays and `keep` are held until `finish`, and must not be written until then.
        """
        assert self._held is None, "the last transfer was not finished"
        device, stream = self._device, self._stream
        self._held = (copies, keep)
        device.wait(stream, after)
        device.record(self._started, stream)
        try:
            for target, source in copies:
                if source.nbytes:
                    device.copy_in(target, address_of(source), source.nbytes, stream)
        finally:
            device.record(self._copied, stream)

    def precede(self, stream: Stream) -> None:
        """Make the later work of `stream` see the copies. The host does not wait."""
        self._device.wait(stream, self._copied)

    def done(self) -> bool:
        return self._device.done(self._copied)

    def finish(self, cancelled: Cancel = None) -> float:
        """Wait on the host and release the sources. Return the copies' seconds, or 0 if done."""
        if self._held is None:
            return 0.0
        await_event(self._device, self._copied, cancelled)
        self._held = None
        return self._device.elapsed_s(self._started, self._copied)

    def close(self) -> None:
        self.finish()
        self._device.free_event(self._started)
        self._device.free_event(self._copied)
