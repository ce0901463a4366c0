"""One buffer of the ring: filled on the copy stream, emptied on the trainer's.

Two events order the streams. The trainer's stream waits for the transfer before it reads the
buffer, and the copy stream waits for `consumed` before it writes the buffer again.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from dataserver_client.common.schema import Bytes, Columns
from dataserver_client.device.base import Device, Stream
from dataserver_client.device.finishing import run_kernels
from dataserver_client.device.transfer import Transfer, await_event, pinned_block
from dataserver_client.device.upload import PendingArray, Upload, fulfilled


def _grown(held: int, needed: int, spare: int) -> int:
    """Return a buffer's new size. Freeing stalls the GPU, so a growing buffer gets spare room."""
    return needed + (spare or (needed // 2 if held else 0))


class DeviceBuffer:
    """A buffer belongs to one thread at a time. Use it inside `device.selected()`."""

    def __init__(self, device: Device, stream: Stream) -> None:
        self.transfer = Transfer(device, stream)
        self._device = device
        self._consumed = device.new_event()
        self.address = self._size = 0
        self._staging: Bytes = np.empty(0, np.uint8)

    def fill(self, upload: Upload, cancelled: Callable[[], bool]) -> float:
        """Begin the copies, once the last transfer is finished. Returns the seconds of staging."""
        staged_size, size, direct = upload.place()
        if size > self._size:
            size = _grown(self._size, size, upload.spare)
            self._free(cancelled)
            self.address, self._size = self._device.allocate(size), size
        if staged_size > self._staging.size:
            grown = _grown(self._staging.size, staged_size, min(upload.spare, staged_size // 2))
            self._staging = pinned_block(self._device, grown)
        began = time.perf_counter()
        upload.stage(self._staging)
        staging_s = time.perf_counter() - began
        copies = [(self.address + offset, part) for offset, part in direct]
        copies.append((self.address + upload.reserved, self._staging[:staged_size]))
        self.transfer.start(copies, after=self._consumed, keep=upload.direct and upload)
        return staging_s

    def empty(self, columns: Columns) -> Columns:
        """Make each pending array in the caller's own memory, on the caller's current stream."""
        stream = self._device.current_stream()
        self.transfer.precede(stream)
        try:
            return {
                name: fulfilled(column, lambda result: self._make(result, stream))
                for name, column in columns.items()
            }
        finally:
            self._device.record(self._consumed, stream)

    def close(self) -> None:
        self.transfer.close()
        self._free()
        self._device.free_event(self._consumed)
        self._staging = np.empty(0, np.uint8)

    def _make(self, result: PendingArray, stream: Stream) -> Any:
        array, target = self._device.empty(result.shape, result.dtype)
        source = self.address + result.source.offset
        if result.lookup:
            table, shape, itemsize = result.lookup
            table_address = self.address + table.offset
            self._device.look_up(target, source, table_address, shape, itemsize, stream)
        elif result.source.size:
            self._device.copy(target, source, result.source.size, stream)
        if result.then:
            run_kernels(self._device, result.then, target, self.address, stream)
        return array

    def _free(self, cancelled: Callable[[], bool] | None = None) -> None:
        await_event(self._device, self._consumed, cancelled)
        address, self.address, self._size = self.address, 0, 0
        if address:
            self._device.free(address)
