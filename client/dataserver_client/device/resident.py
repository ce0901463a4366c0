"""An array that goes to the device once, piece by piece, and stays there."""

import os
import weakref
from typing import Any

from dataserver_client.device.base import Device, Event, Stream
from dataserver_client.device.transfer import Transfer
from dataserver_client.errors import UsageError
from dataserver_client.schema import Array


class Resident:
    """The device's twin of `host`, a contiguous view of a pinned block. Use from one thread.

    The twin comes from the caller's allocator, so its views stay valid after `close`.
    """

    def __init__(self, device: Device, host: Array, dtype: str | None = None) -> None:
        if not host.flags.c_contiguous or not host.dtype.isnative:
            raise UsageError("a resident array must be contiguous and in native byte order")
        self._device = device
        self._host = host
        self._transfers: dict[range, Transfer] = {}
        with device.selected():
            self._array, self._address = device.empty(host.shape, dtype or host.dtype.name)
            # The allocator may hand out memory that the caller's stream is still working on.
            self._allocated = device.new_event()
            device.record(self._allocated, device.current_stream())
            self._stream = device.new_stream()
        held = (self._transfers, self._allocated, self._stream, self._array)
        self.close = weakref.finalize(self, _close, os.getpid(), device, *held)
        self.close.atexit = False

    def send(self, rows: range) -> None:
        """Begin the one copy of these rows, unless it has begun. Ranges must not overlap."""
        if not self.close.alive:
            raise UsageError("this resident array is closed")
        if rows.step != 1 or not 0 <= rows.start <= rows.stop <= len(self._host):
            raise UsageError(f"{rows} is not a run of the array's {len(self._host)} rows")
        if rows not in self._transfers:
            target = self._address + rows.start * self._host[:1].nbytes
            with self._device.selected():
                transfer = self._transfers[rows] = Transfer(self._device, self._stream)
                transfer.start([(target, self._host[rows.start : rows.stop])], self._allocated)

    def view(self, rows: range) -> Any:
        """These rows, ready for work on the caller's current stream."""
        self.send(rows)
        with self._device.selected():
            self._transfers[rows].precede(self._device.current_stream())
            return self._array[rows.start : rows.stop]


def _close(
    process: int,
    device: Device,
    transfers: dict[range, Transfer],
    allocated: Event,
    stream: Stream,
    array: Any,  # held so that its allocator cannot reuse it under a copy
) -> None:
    if process != os.getpid():
        return
    with device.selected():
        while transfers:
            transfers.popitem()[1].close()
        device.free_event(allocated)
        device.free_stream(stream)
