"""Keeps the batches of a preloaded shard on a GPU."""

import contextlib
import math
from typing import Any

import numpy as np

from dataserver_client.common.schema import Array, Column, Columns
from dataserver_client.device.base import Device
from dataserver_client.device.transfer import Pins, Transfer, lies_within, movable, pinned_copies
from dataserver_client.errors import DeviceError
from dataserver_client.prefetch.fetcher import HostBatch
from dataserver_client.prefetch.preload import HostShardMemory
from dataserver_client.protocol.messages import Opened
from dataserver_client.stats import Meter
from dataserver_client.usercode.nesting import BFLOAT16


class DeviceShardMemory(HostShardMemory):
    """Keeps a resident shard as one device array per field. Each row is copied to the GPU once.

    The arrays come from the caller's allocator, so their views stay valid after `close`.
    """

    is_host = False

    def __init__(self, length: int, device: Device, opened: Opened, meter: Meter) -> None:
        super().__init__(length)
        self._device = device
        self._bfloat16 = {field.name for field in opened.schema if field.dtype == BFLOAT16}
        self._meter = meter
        self._pins = Pins(device)

    def may_view(self, column: Column) -> bool:
        return movable(column)  # the trainer gets a copy on the device

    def prepare(self, block: HostBatch) -> HostBatch:
        """Move a block that is in no slot to pinned memory, so that no batch needs staging."""
        if block.slot:
            return block
        moved, memory = pinned_copies(self._device, _movable_columns(block))
        return block._replace(columns={**block.columns, **moved}, slot=(0, memory))

    def store(self, batch: HostBatch, rows: range) -> Columns:
        device, moving = self._device, _movable_columns(batch)
        with device.selected(), contextlib.ExitStack() as stack:
            pinned = batch.slot[1] if batch.slot and self._pins.pin(batch.slot[1]) else None
            if unpinned := {name: x for name, x in moving.items() if not lies_within(x, pinned)}:
                moving |= pinned_copies(device, unpinned)[0]
            copies = [(self._address(name, x, rows.start), x) for name, x in moving.items()]
            stack.callback(device.free_stream, stream := device.new_stream())
            stack.callback(device.free_event, allocated := device.new_event())
            transfer = stack.enter_context(contextlib.closing(Transfer(device, stream)))
            # The allocator may hand out memory that the caller's stream is still working on.
            device.record(allocated, device.current_stream())
            transfer.start(copies, after=allocated)
            self._meter.busy_s["copy"] += transfer.finish()
            # A column that stays on the host is copied, or it would keep the whole block alive.
            return {
                name: self._arrays[name][0][rows.start : rows.stop] if name in moving else x.copy()
                for name, x in batch.columns.items()
            }

    def close(self) -> None:
        super().close()
        with self._device.selected():
            self._pins.close()

    def _address(self, name: str, like: Array, row: int) -> int:
        """Where a row of this field lies. The field's array is allocated at the first call."""
        if name not in self._arrays:
            dtype = BFLOAT16 if name in self._bfloat16 else like.dtype.name
            try:
                self._arrays[name] = self._device.empty((self._length, *like.shape[1:]), dtype)
            except DeviceError as error:
                raise DeviceError(
                    f"resident=True cannot keep {name!r} of this rank's {self._length:,} records "
                    f"on the device: {error}. Without resident, batches stream from the host"
                ) from None
        start: int = self._arrays[name][1]
        return start + row * math.prod(like.shape[1:]) * like.itemsize


def _movable_columns(batch: HostBatch) -> dict[str, Any]:
    return {name: np.asarray(x) for name, x in batch.columns.items() if movable(x)}
