"""The copy thread: runs ahead through the host feed and fills the ring."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dataserver_client.device.base import Device
from dataserver_client.device.pinned_memory import Pins
from dataserver_client.device.ring import DeviceBuffer
from dataserver_client.device.transfer import Transfer
from dataserver_client.device.upload import UploadPlanner
from dataserver_client.errors import UnavailableError, UsageError
from dataserver_client.prefetch.fetcher import HostBatch
from dataserver_client.prefetch.prefetcher import BatchSource, Cancelled
from dataserver_client.sampling.base import SamplerState
from dataserver_client.stats import Meter

# Two keep the bus busy. Each holds a slot, and a loader that holds many gets copies instead.
_MAX_IN_FLIGHT = 2
_CANCEL_CHECK_S = 0.05


class UploadedBatch(NamedTuple):
    batch: HostBatch  # with Results in place of the arrays that are on their way to the buffer
    buffer: DeviceBuffer
    after: SamplerState


class UploadQueue:
    """What the trainer's thread and the copy thread share."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._free: deque[DeviceBuffer] = deque()
        self._outcomes: deque[UploadedBatch | Exception] = deque()
        self._due: SamplerState | None = (
            None  # the step of the first outcome, whether or not it has come
        )
        self._next: SamplerState | None = None  # the step to fetch next; None after an error
        self._turn = 0  # counts the trainer's jumps, so that work from before one is dropped
        self._ended: BaseException | None = None

    def take(self, state: SamplerState, cancelled: Callable[[], bool] | None) -> UploadedBatch:
        """The trainer must `release` the buffer."""
        with self._changed:
            # A daemon that was away while the trainer did not need it may be back by now.
            stale = self._outcomes and isinstance(self._outcomes[0], UnavailableError)
            if state != self._due or stale:
                self._jump(state)
            while not self._outcomes and not self._ended:
                if cancelled and cancelled():
                    raise Cancelled
                self._changed.wait(_CANCEL_CHECK_S)
            if self._ended:
                raise self._ended
            if isinstance(self._outcomes[0], UploadedBatch):
                self._due = self._outcomes[0].after
            else:
                self._due = None
            return _unwrap(self._outcomes)

    def release(self, buffer: DeviceBuffer) -> None:
        with self._changed:
            self._free.append(buffer)
            self._changed.notify_all()

    def claim(self) -> tuple[SamplerState, DeviceBuffer, int] | None:
        """Wait for a step to fetch and a buffer for it. None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or (self._next is not None and self._free))
            if self._ended or self._next is None:
                return None
            return self._next, self._free.popleft(), self._turn

    def outdated(self, turn: int) -> bool:
        return turn != self._turn or self._ended is not None

    def deliver(self, outcome: UploadedBatch | Exception, buffer: DeviceBuffer, turn: int) -> None:
        with self._changed:
            if self.outdated(turn) or not isinstance(outcome, UploadedBatch):
                self._free.append(buffer)
            if not self.outdated(turn):
                self._outcomes.append(outcome)
                self._next = outcome.after if isinstance(outcome, UploadedBatch) else None
                self._changed.notify_all()

    def end(self, reason: BaseException | None = None) -> None:
        with self._changed:
            self._ended = self._ended or reason or UsageError("this feed is closed")
            self._outcomes.clear()
            self._changed.notify_all()

    def _jump(self, state: SamplerState) -> None:
        self._free.extend(x.buffer for x in self._outcomes if isinstance(x, UploadedBatch))
        self._outcomes.clear()
        self._due = self._next = state
        self._turn += 1
        self._changed.notify_all()


def _unwrap(outcomes: deque[UploadedBatch | Exception]) -> UploadedBatch:
    outcome = outcomes.popleft()
    if isinstance(outcome, UploadedBatch):
        return outcome
    try:
        raise outcome
    finally:
        del outcome  # or its traceback would refer to itself


class UploadThread:
    """Owns the host feed and everything on the device, and frees them on its own thread."""

    def __init__(
        self,
        line: UploadQueue,
        host: BatchSource,
        device: Device,
        manifests: UploadPlanner,
        meter: Meter,
    ) -> None:
        self._line = line
        self._host = host
        self._device = device
        self._manifests = manifests
        self._meter = meter
        self._pins = Pins(device)
        self._in_flight: deque[Transfer] = deque()

    def run(self, depth: int) -> None:
        device = self._device
        try:
            # Unwinds from the bottom: the daemon is let go even if the device never catches up.
            with contextlib.closing(self._host), device.selected(), contextlib.ExitStack() as stack:
                device.relax_capture()
                stream = device.new_stream()
                stack.callback(device.free_stream, stream)
                stack.callback(self._pins.close)
                for _ in range(depth):
                    buffer = DeviceBuffer(device, stream)
                    stack.callback(buffer.close)
                    self._line.release(buffer)
                stack.callback(self._host.close)
                while claimed := self._line.claim():
                    self._step(*claimed)
        except BaseException as error:
            self._line.end(error)

    def _step(self, state: SamplerState, buffer: DeviceBuffer, turn: int) -> None:
        try:
            with self._device.selected():
                ready = self._send(state, buffer, lambda: self._line.outdated(turn))
        except Exception as error:
            self._line.deliver(error, buffer, turn)
        else:
            self._line.deliver(ready, buffer, turn)

    def _send(
        self, state: SamplerState, buffer: DeviceBuffer, cancelled: Callable[[], bool]
    ) -> UploadedBatch:
        self._settle(buffer.transfer, cancelled)
        batch, after = self._host.take(state, cancelled)
        self._pins.sweep()
        pinned = batch.slot[1] if batch.slot and self._pins.pin(batch.slot[1]) else None
        columns, cargo = self._manifests.draw_up(batch.columns, pinned)
        self._in_flight.append(buffer.transfer)
        self._meter.busy_s["copy"] += buffer.fill(cargo, cancelled)
        return UploadedBatch(batch._replace(columns=columns, slot=None), buffer, after)

    def _settle(self, needed: Transfer, cancelled: Callable[[], bool]) -> None:
        """Finish the transfers that are done or in the way, which gives their slots back."""
        flying = self._in_flight
        while flying and (needed in flying or len(flying) >= _MAX_IN_FLIGHT or flying[0].done()):
            self._meter.busy_s["copy"] += flying[0].finish(cancelled)
            flying.popleft()
