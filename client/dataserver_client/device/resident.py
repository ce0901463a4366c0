"""An array that goes to the device once, piece by piece, and stays there."""

import math
import os
import weakref
from typing import Any

from dataserver_client.common.schema import Array
from dataserver_client.device.base import Device, Event, Stream
from dataserver_client.device.transfer import Transfer
from dataserver_client.errors import UsageError


class Resident:
    """The device's twin of `host`, a contiguous view of a pinned block. Use from one thread.

    The twin comes from the caller's allocator, so its views stay valid after `close`. With a
    `length`, `host` only shows what a row is like, and `send` is given each piece.
    """

    def __init__(
        self, device: Device, host: Array, dtype: str | None = None, length: int | None = None
    ) -> None:
        if not host.flags.c_contiguous or not host.dtype.isnative:
            raise UsageError("a resident array must be contiguous and in native byte order")
        self._device = device
        self._host = host if length is None else None
        self._length = len(host) if length is None else length
        self._row_bytes = math.prod(host.shape[1:]) * host.itemsize
        self._transfers: dict[range, Transfer] = {}
        with device.selected():
            shape = (self._length, *host.shape[1:])
            self._array, self._address = device.empty(shape, dtype or host.dtype.name)
            # The allocator may hand out memory that the caller's stream is still working on.
            self._allocated = device.new_event()
            device.record(self._allocated, device.current_stream())
            self._stream = device.new_stream()
        held = (self._transfers, self._allocated, self._stream, self._array)
        self.close = weakref.finalize(self, _close, os.getpid(), device, *held)
        self.close.atexit = False

    def send(self, rows: range, piece: Array | None = None) -> None:
        """Begin the one copy of these rows, unless it has begun. Ranges must not overlap."""
        if not self.close.alive:
            raise UsageError("this resident array is closed")
        if rows.step != 1 or not 0 <= rows.start <= rows.stop <= self._length:
            raise UsageError(f"{rows} is not a run of the array's {self._length} rows")
        if rows not in self._transfers:
            if self._host is not None:
                piece = self._host[rows.start : rows.stop]
            assert piece is not None and piece.nbytes == len(rows) * self._row_bytes
            target = self._address + rows.start * self._row_bytes
            with self._device.selected():
                transfer = self._transfers[rows] = Transfer(self._device, self._stream)
                transfer.start([(target, piece)], self._allocated)

    def view(self, rows: range) -> Any:
        """These rows, ready for work on the caller's current stream."""
        self.send(rows)
        with self._device.selected():
            self._transfers[rows].precede(self._device.current_stream())
            return self._array[rows.start : rows.stop]

    def finish(self, rows: range) -> float:
        """Wait for the copy of these rows, and let go of its source. Returns its seconds."""
        with self._device.selected():
            return self._transfers[rows].finish()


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
