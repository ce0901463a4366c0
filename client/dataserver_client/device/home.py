"""Where a resident stripe stays on a device."""

import numpy as np

from dataserver_client.common.schema import Array, Columns
from dataserver_client.device.base import Device
from dataserver_client.device.pinned_memory import Pins, lies_within, movable, pinned_copies
from dataserver_client.device.resident import Resident
from dataserver_client.errors import DeviceError
from dataserver_client.prefetch.fetcher import HostBatch
from dataserver_client.protocol.messages import Opened
from dataserver_client.stats import Meter
from dataserver_client.usercode.nesting import BFLOAT16


class DeviceHome:
    """A Home. The views that it gave stay valid after `close`."""

    def __init__(self, device: Device, length: int, opened: Opened, meter: Meter) -> None:
        self._device = device
        self._length = length
        self._bfloat16 = {field.name for field in opened.schema if field.dtype == BFLOAT16}
        self._meter = meter
        self._pins = Pins(device)
        self._arrays: dict[str, Resident] = {}

    def store(self, batch: HostBatch, rows: range) -> Columns:
        with self._device.selected():
            pinned = batch.slot[1] if batch.slot and self._pins.pin(batch.slot[1]) else None
        moving = {name: np.asarray(x) for name, x in batch.columns.items() if movable(x)}
        elsewhere = {name: x for name, x in moving.items() if not lies_within(x, pinned)}
        if elsewhere:
            moving |= pinned_copies(self._device, elsewhere)[0]
        for name, source in moving.items():
            self._array(name, source).send(rows, source)
        views = {name: self._arrays[name].view(rows) for name in moving}
        for name in moving:  # so that the batch's slot can be used again
            self._meter.busy_s["copy"] += self._arrays[name].finish(rows)
        # What stays on the host must not keep the whole block alive.
        return {
            name: views[name] if name in views else x.copy() for name, x in batch.columns.items()
        }

    def _array(self, name: str, like: Array) -> Resident:
        if name not in self._arrays:
            dtype = BFLOAT16 if name in self._bfloat16 else None
            try:
                self._arrays[name] = Resident(self._device, like, dtype, self._length)
            except DeviceError as error:
                raise DeviceError(
                    f"resident=True cannot keep {name!r} of the stripe's {self._length:,} records "
                    f"on the device: {error}. Without resident, batches stream from the host"
                ) from None
        return self._arrays[name]

    def close(self) -> None:
        while self._arrays:
            self._arrays.popitem()[1].close()
        with self._device.selected():
            self._pins.close()
