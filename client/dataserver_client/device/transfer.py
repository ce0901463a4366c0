"""Asynchronous copies from the host, and the waits that make them safe."""

import time
from collections.abc import Callable, Sequence

from dataserver_client.common.schema import Array
from dataserver_client.device.base import Device, Event, Stream
from dataserver_client.device.pinned_memory import address_of
from dataserver_client.prefetch.prefetcher import Cancelled

_SHORTEST_NAP_S, _LONGEST_NAP_S = 50e-6, 2e-3


def await_event(device: Device, event: Event, cancelled: Callable[[], bool] | None = None) -> None:
    """Block this thread. It polls, because CUDA's own wait cannot be interrupted."""
    began = time.perf_counter()
    while not device.done(event):
        if cancelled and cancelled():
            raise Cancelled
        time.sleep(min(max((time.perf_counter() - began) / 8, _SHORTEST_NAP_S), _LONGEST_NAP_S))


class Transfer:
    """Copies on one stream. Can be started again once finished. Use inside `device.selected()`."""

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

    def finish(self, cancelled: Callable[[], bool] | None = None) -> float:
        """Wait on the host and let go of the sources. Returns the copies' seconds, once."""
        if self._held is None:
            return 0.0
        await_event(self._device, self._copied, cancelled)
        self._held = None
        return self._device.elapsed_s(self._started, self._copied)

    def close(self) -> None:
        self.finish()
        self._device.free_event(self._started)
        self._device.free_event(self._copied)
