"""The stage that decodes a batch's images on a device, and uploads its other columns."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.schema import Columns, Indices
from dataserver_client.device.base import Device
from dataserver_client.device.decode_plan import DecodePlan, DeviceOutput
from dataserver_client.device.decoder import DecodeBuffer, DeviceDecoder
from dataserver_client.device.ring import DeviceBuffer
from dataserver_client.device.self_check import check_device
from dataserver_client.device.stage import UploadWork
from dataserver_client.device.upload import PendingArray, Segment
from dataserver_client.errors import ProtocolError
from dataserver_client.prefetch.assembly import unequal_images
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch
from dataserver_client.prefetch.prefetcher import BatchSource
from dataserver_client.protocol.messages import Opened
from dataserver_client.protocol.mixes import MIXES
from dataserver_client.protocol.packets import (
    FORMS,
    REASONS,
    CpuReason,
    is_device_column,
)
from dataserver_client.ragged import RaggedFields
from dataserver_client.sampling.base import SamplerState
from dataserver_client.stats import Meter

log = logging.getLogger("dataserver")


class _Decoding(NamedTuple):
    plan: DecodePlan | None  # None if the batch has no rows
    columns: Columns


class DecodeWork(UploadWork):
    """A batch reaches the trainer only once the kernels have decoded every file without fault.

    If they reject a file, the batch is requested again, and the workers decode that record. So a
    damaged file gives the pixels or the error that it gives on the CPU route, under any policy.
    """

    # One batch is being copied and one decoded while the trainer takes a third.
    depth, overlap = 3, 1

    def __init__(
        self,
        device: Device,
        opened: Opened,
        layout: str,
        meter: Meter,
        fetcher: Fetcher,
        memory: int,
        ragged: RaggedFields | None = None,
    ) -> None:
        super().__init__(device, opened, layout, meter)
        self._fetcher, self._memory, self._ragged = fetcher, memory, ragged
        self._probes, self._padding = opened.probes, opened.padding
        self._channels_first = layout == "NCHW"
        self._fields = {field.name: field for field in opened.schema}
        self._decoding: dict[DeviceBuffer, _Decoding] = {}
        self._counts: dict[DeviceBuffer, list[int]] = {}
        self._latest: dict[str, PendingArray] = {}
        meter.decode.device = device.name

    def open(self, stack: contextlib.ExitStack, count: int) -> list[Any]:
        buffers = self._open_buffers(stack, count, DecodeBuffer)
        self._decoder = DeviceDecoder(self._device, self._memory // 4, stack)
        stack.callback(self._decoding.clear)
        check_device(self._device, self._probes)
        return buffers

    def start(
        self, source: BatchSource, state: SamplerState, buffer: Any, cancelled: Callable[[], bool]
    ) -> tuple[HostBatch, SamplerState]:
        with self._device.selected():
            self._meter.busy_s["copy"] += buffer.transfer.finish(cancelled)
        batch, after = source.take(state, cancelled)
        return self._begin(batch, buffer, cancelled), after

    def settle(self, batch: HostBatch, buffer: Any, cancelled: Callable[[], bool]) -> HostBatch:
        with self._device.selected():
            while True:
                plan, columns = self._decoding.pop(buffer)
                if plan is None:
                    self._counts[buffer] = []
                    return batch._replace(
                        columns=columns if batch.rows else self._without_rows(columns)
                    )
                statuses, busy_s = self._decoder.finish(plan, buffer, cancelled)
                self._meter.busy_s["kernels"] += busy_s
                self._meter.busy_s["copy"] += buffer.transfer.finish(cancelled)
                if not statuses.any():
                    break
                self._doubt(statuses.reshape(-1, batch.rows).max(axis=0), batch)
                again = self._fetcher.fetch_again(batch, cancelled)
                batch = self._begin(again, buffer, cancelled)
        self._counts[buffer] = self._count(plan, batch)
        columns = plan.finished(columns, lambda name, output: self._column(name, output, batch))
        return batch._replace(columns=columns)

    def finish(self, batch: HostBatch, buffer: Any) -> HostBatch:
        counts = self._meter.decode
        for reason, count in enumerate(self._counts.pop(buffer)):
            if count:
                counts.count(REASONS.get(CpuReason(reason)), count)
        if not counts.has_warned and (main_reason := counts.main_cpu_reason()):
            counts.has_warned = True
            log.warning(
                "dataserver: the workers decode most of these records, and not %s. The commonest "
                'reason is "%s", and stats()["decode"] counts them all',
                self.name,
                main_reason,
            )
        return super().finish(batch, buffer)

    def _begin(
        self, batch: HostBatch, buffer: DecodeBuffer, cancelled: Callable[[], bool]
    ) -> HostBatch:
        with self._device.selected():
            others = {name: x for name, x in batch.columns.items() if not is_device_column(name)}
            others, upload = self._planner.plan(others, self._pinned_slot(batch))
            upload.columns, plan = batch.columns, None
            # A Python dataset may turn out to give no images.
            if batch.rows and any(map(is_device_column, batch.columns)):
                plan = DecodePlan(
                    batch.columns, batch.rows, upload, self._channels_first, self._padding
                )
                staging_s = self._decoder.start(plan, upload, buffer, cancelled)
            else:
                staging_s = buffer.fill(upload, cancelled)
        self._meter.busy_s["copy"] += staging_s
        self._decoding[buffer] = _Decoding(plan, dict.fromkeys(batch.columns) | others)  # type: ignore[arg-type]
        return batch._replace(columns={}, slot=None)

    def _doubt(self, statuses: Indices, batch: HostBatch) -> None:
        rows, records = np.flatnonzero(statuses), _records_of(batch)
        doubted = dict(zip(records[rows].tolist(), statuses[rows].tolist(), strict=True))
        assert batch.request is not None
        asked = batch.request.want.on_host
        if asked is not None and doubted.keys() <= set(asked.tolist()):
            raise ProtocolError("the daemon sent a file that it was asked to decode itself")
        self._fetcher.on_host.update(doubted)

    def _count(self, plan: DecodePlan, batch: HostBatch) -> list[int]:
        """Count the records for each CPU reason. A record with several files counts only once."""
        if not plan.reasons.any():
            return [batch.rows]
        if not 0 <= plan.reasons.min() <= plan.reasons.max() < len(CpuReason):
            raise ProtocolError("a packet gives an unknown reason")
        reasons = plan.reasons.reshape(-1, batch.rows).max(axis=0)
        asked = np.flatnonzero(reasons == CpuReason.ASKED)
        known = self._fetcher.on_host
        reasons[asked] = [known.get(x, CpuReason.ASKED) for x in _records_of(batch)[asked].tolist()]
        counts: list[int] = np.bincount(reasons).tolist()
        return counts

    def _is_listed(self, name: str) -> bool:
        field = self._fields.get(name.partition("/")[0])
        return bool(self._ragged and self._ragged.includes(name, field))

    def _column(self, name: str, output: DeviceOutput, batch: HostBatch) -> Any:
        if self._is_listed(name) and not output.pads:
            return output.listed()
        if output.is_alike:
            self._latest[name] = output.block()
            return self._latest[name]
        odd = int((output.forms != output.forms[0]).any(axis=1).argmax())
        records = _records_of(batch)
        described = [(records[row], output.form(row)) for row in (0, odd)]
        raise unequal_images(name.partition("/")[0], *described)

    def _without_rows(self, columns: Columns) -> Columns:
        """Every record was skipped, so only an earlier batch can tell the images' shape."""
        kept: dict[str, Any] = {}
        for name, column in columns.items():
            if like := self._latest.get(name.removeprefix(FORMS)):
                empty = PendingArray((0, *like.shape[1:]), like.dtype, Segment(0))
                kept[name.removeprefix(FORMS)] = empty
            elif not is_device_column(name) and name != MIXES:
                kept[name] = column
        return kept


def _records_of(batch: HostBatch) -> Indices:
    assert batch.request is not None
    return batch.request.kept_records()
