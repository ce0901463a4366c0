"""Stages that run ahead of the trainer on a thread: the base, and the one that uploads."""

import contextlib
import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from dataserver_client.common.checks import check_int
from dataserver_client.common.schema import Bytes
from dataserver_client.connection.server_pool import Cancel, Cancelled
from dataserver_client.device.base import Device
from dataserver_client.device.ring import DeviceBuffer
from dataserver_client.device.transfer import Pins, Transfer
from dataserver_client.device.upload import UploadPlanner
from dataserver_client.errors import DeviceError, UnavailableError, UsageError
from dataserver_client.prefetch.fetcher import HostBatch
from dataserver_client.prefetch.prefetcher import BatchSource
from dataserver_client.protocol.messages import Opened
from dataserver_client.sampling.base import SamplerState
from dataserver_client.stats import Meter

log = logging.getLogger("dataserver")

STAGE_DEPTH = 2
# Two transfers keep the bus busy. Each holds a slot, and a loader that holds too many slots gets
# its batches as copies.
_MAX_TRANSFERS = 2
_CANCEL_CHECK_S = 0.05
_CLOSE_S = 30.0


class StageWork(ABC):
    """What a BackgroundStage does to each batch. Every batch in the stage has one buffer."""

    name = "the pinning thread"  # for messages
    depth = STAGE_DEPTH
    overlap = 0  # This many more batches may start before the first is settled.

    def open(self, stack: contextlib.ExitStack, count: int) -> list[Any]:
        """Make the buffers, on the stage's thread. `stack` unwinds when that thread ends."""
        return [None] * count

    @abstractmethod
    def start(
        self, source: BatchSource, state: SamplerState, buffer: Any, cancelled: Callable[[], bool]
    ) -> tuple[HostBatch, SamplerState]:
        """Take a batch from the source and begin its copy, on the stage's thread."""

    def settle(self, batch: HostBatch, buffer: Any, cancelled: Callable[[], bool]) -> HostBatch:
        """Wait for whatever must be known before a started batch is handed over."""
        return batch

    def finish(self, batch: HostBatch, buffer: Any) -> HostBatch:
        """Hand a batch over, on the trainer's thread. Its buffer is then used again."""
        return batch


class _Staged(NamedTuple):
    batch: HostBatch
    buffer: Any
    after: SamplerState


class _StageQueue:
    """What the trainer's thread and the stage's thread share."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._free: deque[Any] = deque()
        self._outcomes: deque[_Staged | Exception] = deque()
        self._due: SamplerState | None = None  # the step of the first outcome, once it comes
        self._next: SamplerState | None = None  # the step to fetch next; None after an error
        self._jumps = 0  # work that began before the trainer's latest jump is dropped
        self._ended: BaseException | None = None

    def take(self, state: SamplerState, cancelled: Cancel) -> _Staged:
        """Return the batch at `state`. The trainer must `release` its buffer."""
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
            outcome = self._outcomes.popleft()
            if isinstance(outcome, _Staged):
                self._due = outcome.after
                return outcome
            self._due = None
            try:
                raise outcome
            finally:
                del outcome  # This avoids a reference cycle through the traceback.

    def release(self, buffer: Any) -> None:
        with self._changed:
            self._free.append(buffer)
            self._changed.notify_all()

    def claim(self, waits: bool) -> tuple[SamplerState, Any, int] | None:
        """Return a step to fetch and a buffer. With `waits`, None means that the stage ended."""
        with self._changed:
            while not self._ended:
                if self._next is not None and self._free:
                    return self._next, self._free.popleft(), self._jumps
                if not waits:
                    break
                self._changed.wait()
            return None

    def advance(self, after: SamplerState, jumps: int) -> None:
        with self._changed:
            if not self.is_outdated(jumps) and self._next is not None:
                self._next = after

    def is_outdated(self, jumps: int) -> bool:
        return jumps != self._jumps or self._ended is not None

    def deliver(self, outcome: _Staged | Exception, buffer: Any, jumps: int) -> None:
        with self._changed:
            if self.is_outdated(jumps) or not isinstance(outcome, _Staged):
                self._free.append(buffer)
            if not self.is_outdated(jumps):
                self._outcomes.append(outcome)
                self._next = self._next if isinstance(outcome, _Staged) else None
                self._changed.notify_all()

    def end(self, reason: BaseException | None = None) -> None:
        with self._changed:
            self._ended = self._ended or reason or UsageError("this loader is closed")
            self._outcomes.clear()
            self._changed.notify_all()

    def _jump(self, state: SamplerState) -> None:
        self._free.extend(x.buffer for x in self._outcomes if isinstance(x, _Staged))
        self._outcomes.clear()
        self._due = self._next = state
        self._jumps += 1
        self._changed.notify_all()


class BackgroundStage:
    """Owns `source`, and runs `work` on a thread, `depth` batches ahead of the trainer.

    Batches and errors come in the source's order. The error of a step that the trainer never
    takes is dropped. The thread ends when the stage is closed or garbage-collected.
    """

    def __init__(self, source: BatchSource, work: StageWork, depth: int | None = None) -> None:
        self._work = work
        self._process = os.getpid()
        self._queue = _StageQueue()
        count = check_int("depth", work.depth if depth is None else depth, 1)
        arguments = (self._queue, source, work, count)
        thread = threading.Thread(target=_run, args=arguments, name="dataserver-copy", daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._queue, thread, self._process, work.name)

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        if self._process != os.getpid():
            raise DeviceError(
                'a forked process cannot use its parent\'s GPU. Start the process with "spawn"'
            )
        batch, buffer, after = self._queue.take(state, cancelled)
        try:
            return self._work.finish(batch, buffer), after
        finally:
            self._queue.release(buffer)

    def close(self) -> None:
        """Wait for the thread to free its buffers. Batches that were taken stay valid."""
        self._stop()


class _NotReady(Exception):
    pass


class _ReadySource:
    """Gives a batch only if it is ready, since waiting would delay a batch that has started."""

    def __init__(self, source: BatchSource) -> None:
        self._source = source
        self.close = source.close

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        try:
            return self._source.take(state, lambda: True)
        except Cancelled:
            raise _NotReady from None


def _run(queue: _StageQueue, source: BatchSource, work: StageWork, depth: int) -> None:
    started: deque[tuple[_Staged, int]] = deque()
    ready: Any = _ReadySource(source)

    def start(state: SamplerState, buffer: Any, jumps: int) -> bool:
        try:
            batch, after = work.start(
                ready if started else source, state, buffer, lambda: queue.is_outdated(jumps)
            )
        except _NotReady:
            queue.release(buffer)
            return False
        except Exception as error:
            while started:
                settle(*started.popleft())
            queue.deliver(error, buffer, jumps)
        else:
            queue.advance(after, jumps)
            started.append((_Staged(batch, buffer, after), jumps))
        return True

    def settle(staged: _Staged, jumps: int) -> None:
        try:
            batch = work.settle(staged.batch, staged.buffer, lambda: queue.is_outdated(jumps))
        except Exception as error:
            queue.deliver(error, staged.buffer, jumps)
        else:
            queue.deliver(staged._replace(batch=batch), staged.buffer, jumps)

    try:
        with contextlib.closing(source), contextlib.ExitStack() as stack:
            for buffer in work.open(stack, depth):
                queue.release(buffer)
            # This runs first, so that the loader disconnects even if the device never finishes.
            stack.callback(source.close)
            while (claimed := queue.claim(waits=not started)) or started:
                if not (claimed and start(*claimed)) or len(started) > work.overlap:
                    settle(*started.popleft())
    except BaseException as error:
        queue.end(error)


def _stop(queue: _StageQueue, thread: threading.Thread, process: int, name: str) -> None:
    if process != os.getpid():
        return
    queue.end()
    if thread is not threading.current_thread():  # the garbage collector runs on any thread
        thread.join(_CLOSE_S)
        if thread.is_alive():
            log.warning(
                "dataserver: %s is still busy after %g s; the loader's memory there will be freed "
                "when it is done",
                name,
                _CLOSE_S,
            )


class UploadWork(StageWork):
    """Puts a batch's numeric arrays on a device, ready for the trainer's current stream."""

    def __init__(self, device: Device, opened: Opened, layout: str, meter: Meter) -> None:
        self.name = device.name
        self._device = device
        self._planner = UploadPlanner(opened, layout, device.output)
        self._meter = meter
        self._pins = Pins(device)
        self._transfers: deque[Transfer] = deque()

    def open(self, stack: contextlib.ExitStack, count: int) -> list[Any]:
        return self._open_buffers(stack, count, DeviceBuffer)

    def _open_buffers(
        self, stack: contextlib.ExitStack, count: int, kind: type[DeviceBuffer]
    ) -> list[Any]:
        device = self._device
        stack.enter_context(device.selected())
        device.relax_capture()
        stack.callback(device.free_stream, stream := device.new_stream())
        stack.callback(self._pins.close)
        buffers = (contextlib.closing(kind(device, stream)) for _ in range(count))
        return list(map(stack.enter_context, buffers))

    def start(
        self,
        source: BatchSource,
        state: SamplerState,
        buffer: DeviceBuffer,
        cancelled: Callable[[], bool],
    ) -> tuple[HostBatch, SamplerState]:
        with self._device.selected():
            self._finish_transfers(buffer.transfer, cancelled)
            batch, after = source.take(state, cancelled)
            columns, upload = self._planner.plan(batch.columns, self._pinned_slot(batch))
            self._transfers.append(buffer.transfer)
            self._meter.busy_s["copy"] += buffer.fill(upload, cancelled)
        return batch._replace(columns=columns, slot=None), after

    def finish(self, batch: HostBatch, buffer: DeviceBuffer) -> HostBatch:
        with self._device.selected():
            return batch._replace(columns=buffer.empty(batch.columns))

    def _pinned_slot(self, batch: HostBatch) -> Bytes | None:
        self._pins.sweep()
        return batch.slot[1] if batch.slot and self._pins.pin(batch.slot[1]) else None

    def _finish_transfers(self, needed: Transfer, cancelled: Callable[[], bool]) -> None:
        """Finish the transfers that are done or must make room, which frees their slots."""
        running = self._transfers
        while running and (
            needed in running or len(running) >= _MAX_TRANSFERS or running[0].done()
        ):
            self._meter.busy_s["copy"] += running[0].finish(cancelled)
            running.popleft()
