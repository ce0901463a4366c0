"""Runs the decoding kernels on their own stream, so that they overlap the next batch's copy."""

import contextlib
from collections.abc import Callable

import numpy as np

from dataserver_client.common.schema import Array, Bytes
from dataserver_client.connection.server_pool import Cancel
from dataserver_client.device import kernels
from dataserver_client.device.base import Device, Stream
from dataserver_client.device.decode_plan import DecodePlan
from dataserver_client.device.finishing import run_kernels
from dataserver_client.device.ring import DeviceBuffer
from dataserver_client.device.transfer import Polling, address_of, await_event, pinned_block
from dataserver_client.device.upload import Upload

# The trainer needs the batch only a step or two later, so coarse polling is enough and saves CPU.
_POLLING = Polling(250e-6, 20e-3, 1 / 4)


class DecodeBuffer(DeviceBuffer):
    """A buffer of the ring that kernels write to as well."""

    def __init__(self, device: Device, stream: Stream) -> None:
        super().__init__(device, stream)
        self.began, self.decoded = device.new_event(), device.new_event()
        self.statuses: Bytes = np.empty(0, np.uint8)  # in pinned memory

    def close(self) -> None:
        await_event(self._device, self.decoded)
        super().close()
        self._device.free_event(self.began)
        self._device.free_event(self.decoded)
        self.statuses = np.empty(0, np.uint8)


class DeviceDecoder:
    """Owns the kernels' stream and workspace. Use it on one thread, inside `device.selected()`."""

    def __init__(self, device: Device, most_workspace: int, stack: contextlib.ExitStack) -> None:
        self._device, self._most = device, most_workspace
        self._stream, self._idle = device.new_stream(), device.new_event()
        self._workspace = self._room = 0
        stack.callback(device.free_stream, self._stream)
        stack.callback(device.free_event, self._idle)
        stack.callback(self._free)

    def start(
        self, plan: DecodePlan, upload: Upload, buffer: DecodeBuffer, cancelled: Callable[[], bool]
    ) -> float:
        """Begin the copy and the kernels. Returns the seconds of staging."""
        device, stream = self._device, self._stream
        await_event(device, buffer.decoded, cancelled)  # Its last batch may have been dropped.
        self._make_room(*plan.workspace_bytes(), cancelled)
        launches = list(plan.launches(self._room))
        if plan.statuses.size > buffer.statuses.size:
            buffer.statuses = pinned_block(device, 2 * plan.statuses.size)
        staging_s = buffer.fill(upload, cancelled)
        base, statuses = buffer.address, buffer.address + plan.statuses.offset
        buffer.transfer.precede(stream)
        device.record(buffer.began, stream)
        try:
            for rows, packets, table, first_row, line_bytes, first_status in launches:
                lines = base + table.offset + first_row * line_bytes
                arguments = (base + packets.offset, lines, line_bytes, self._workspace, base)
                for kernel in kernels.DECODE:
                    device.launch(kernel, rows, (*arguments, statuses + 4 * first_status), stream)
            for output in plan.outputs.values():
                run_kernels(device, output.kernels, base + output.segment.offset, base, stream)
            device.copy_out(address_of(buffer.statuses), statuses, plan.statuses.size, stream)
        finally:
            device.record(buffer.decoded, stream)
        return staging_s

    def finish(
        self, plan: DecodePlan, buffer: DecodeBuffer, cancelled: Cancel
    ) -> tuple[Array, float]:
        """Wait on the host. Returns each packet's status, and the kernels' seconds."""
        await_event(self._device, buffer.decoded, cancelled, _POLLING)
        statuses = buffer.statuses[: plan.statuses.size].view(np.int32)
        return statuses, self._device.elapsed_s(buffer.began, buffer.decoded)

    def _make_room(self, largest: int, total: int, cancelled: Cancel) -> None:
        """Freeing stalls the device, so a batch that is only somewhat larger runs in two parts."""
        if self._room and largest <= self._room and min(total // 2, self._most) <= self._room:
            return
        room = min(max(total + total // 2, 4 * largest, 1 << 16), self._most)
        if room > self._room:
            self._free(cancelled)
            self._workspace, self._room = self._device.allocate(room), room

    def _free(self, cancelled: Cancel = None) -> None:
        if self._workspace:
            self._device.record(self._idle, self._stream)
            await_event(self._device, self._idle, cancelled)
            workspace, self._workspace, self._room = self._workspace, 0, 0
            self._device.free(workspace)
