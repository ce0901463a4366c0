"""batches=Clustered(...): a rank's shard of the records, read once and served in every epoch."""

import contextlib
import copy
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver_client.common.schema import Array, Bytes, Column, Columns
from dataserver_client.connection.server_pool import Cancel
from dataserver_client.errors import LimitError, UsageError
from dataserver_client.prefetch.assembly import SMALL_BYTES
from dataserver_client.prefetch.fetcher import (
    MAX_HELD,
    Fetcher,
    HostBatch,
    Lease,
    PendingBatch,
    lend,
)
from dataserver_client.prefetch.prefetcher import BatchSource
from dataserver_client.sampling.base import SamplerState
from dataserver_client.sampling.clustered import ClusteredSampler

log = logging.getLogger("dataserver")


@dataclass
class ShardContents:
    """What a loader has of its shard. It outlives connections, so nothing is read twice."""

    is_one_block: bool  # whether the shard is to be fetched by a single request
    block: HostBatch | None = None
    resident: dict[range, HostBatch] | None = None


class HostShardMemory:
    """Keeps a shard's batches in host memory. device/resident.py keeps them on a GPU."""

    is_host = True

    def __init__(self, length: int) -> None:
        self._length = length
        self._arrays: dict[str, Any] = {}

    def may_view(self, column: Column) -> bool:
        """Whether a batch may be a view of the block. Here the trainer could then overwrite it."""
        return False

    def prepare(self, block: HostBatch) -> HostBatch:
        """The block in the form in which it is kept."""
        return block

    def store(self, batch: HostBatch, rows: range) -> Columns:
        """Copy a batch to these rows of the resident arrays, and return views of them."""
        columns = dict(batch.columns)
        for name, column in batch.columns.items():
            if isinstance(column, np.ndarray):
                if name not in self._arrays:
                    self._arrays[name] = np.empty((self._length, *column.shape[1:]), column.dtype)
                columns[name] = view = self._arrays[name][rows.start : rows.stop]
                view[...] = column
        return columns

    def close(self) -> None:
        """Call after the last `store`. The views that it returned stay valid."""
        self._arrays = {}


class PreloadedShard:
    """A stage that cuts batches out of one block, or else takes them from its source one by one.

    A `resident` shard is brought into `memory` at the first batch, and its batches are views.
    """

    def __init__(
        self,
        source: BatchSource,
        fetcher: Fetcher,
        sampler: ClusteredSampler,
        contents: ShardContents,
        memory: HostShardMemory,
        resident: bool,
        adds_range: bool,
    ) -> None:
        self._source = source
        self._fetcher = fetcher
        self._sampler = sampler
        self._contents = contents
        self._memory = memory
        self._resident = resident
        self._adds_range = adds_range
        self._pending: PendingBatch | None = None
        self._buffers: defaultdict[str, list[tuple[Bytes, Lease]]] = defaultdict(list)

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        contents, rows = self._contents, self._sampler.rows(state)
        if self._resident:
            contents.resident = contents.resident or self._load_resident(cancelled)
            batch = contents.resident[rows]
        else:
            batch = self._batch(state, cancelled)
        if self._adds_range:
            columns: dict[str, Any] = {**batch.columns, "range": rows}
            batch = batch._replace(columns=columns)
        return batch, self._sampler.after(state)

    def close(self) -> None:
        self._source.close()

    def _batch(self, state: SamplerState, cancelled: Cancel) -> HostBatch:
        rows = self._sampler.rows(state)
        if block := self._block(cancelled):
            return self._cut(block, rows)
        try:
            batch, _ = self._source.take(state, cancelled)
        except LimitError as error:
            raise LimitError(f"{error}. A larger `count` makes clustered batches smaller") from None
        return batch if rows else self._cut(batch, rows)

    def _block(self, cancelled: Cancel) -> HostBatch | None:
        """The whole shard in the plan's order, or None if it comes batch by batch."""
        contents, fetcher, sampler = self._contents, self._fetcher, self._sampler
        if contents.is_one_block and contents.block is None:
            try:
                # With a single Want, the daemon can group all the rows by stored chunk.
                whole = sampler.step_of(range(len(sampler.order)), 0)
                self._pending = self._pending or fetcher.request(whole, sampler.candidates())
                fetcher.wait([self._pending], cancelled)
                pending, self._pending = self._pending, None
                block = fetcher.collect(pending)
                contents.block = block if self._resident else self._memory.prepare(block)
            except LimitError as error:
                log.info("dataserver: reading this rank's records batch by batch, since %s", error)
                contents.is_one_block = False
                if self._pending:
                    fetcher.abandon(self._pending)
        return contents.block

    def _cut(self, block: HostBatch, rows: range) -> HostBatch:
        # The block lacks its bad rows, so the rows after them lie earlier than the plan says.
        bad = [pair for pair in block.bad if pair[1].row in rows]
        start = rows.start - sum(row.row < rows.start for _, row in block.bad)
        count = len(rows) - len(bad)
        columns = {name: column[start : start + count] for name, column in block.columns.items()}
        for name, column in columns.items():
            if not self._resident and not self._memory.may_view(column):
                columns[name] = self._copy(name, column)
        return HostBatch(columns, count, bad, block.slot)

    def _copy(self, name: str, column: Column) -> Column:
        """Copy a column into a buffer that is no longer in use, since new pages cost more."""
        if not isinstance(column, np.ndarray) or column.nbytes <= SMALL_BYTES:
            return copy.deepcopy(column)
        buffers = self._buffers[name]
        free = next((number for number, (_, lease) in enumerate(buffers) if lease() is None), None)
        buffer = None if free is None else buffers.pop(free)[0]
        if buffer is None or buffer.size < column.nbytes:
            buffer = np.empty(column.nbytes, np.uint8)
        lent, lease = lend(buffer)
        buffers[:] = [*buffers[1 - MAX_HELD :], (buffer, lease)]
        result: Array = np.ndarray(column.shape, column.dtype, lent)
        result[...] = column
        return result

    def _batches(self, cancelled: Cancel) -> Iterator[tuple[range, HostBatch]]:
        for offset in range(len(self._sampler.ranges)):
            state = SamplerState(0, offset)
            yield self._sampler.rows(state), self._batch(state, cancelled)

    def _load_resident(self, cancelled: Cancel) -> dict[range, HostBatch]:
        # The block has one array per field already.
        if self._memory.is_host and self._block(cancelled):
            return dict(self._batches(cancelled))
        resident: dict[range, HostBatch] = {}
        forms: dict[str, Any] = {}
        with contextlib.closing(self._memory) as memory:
            for rows, batch in self._batches(cancelled):
                columns = {} if batch.bad else batch.columns  # a bad batch keeps only its error
                for name, column in columns.items():
                    _require_one_form(name, column, forms)
                columns = memory.store(batch, rows) if columns else {}
                resident[rows] = HostBatch(columns, batch.rows, batch.bad)
        self._contents.block = None
        self.close()  # this gives the daemon its memory back
        return resident


def _require_one_form(name: str, column: Column, forms: dict[str, Any]) -> None:
    form = (column.dtype, column.shape[1:]) if isinstance(column, np.ndarray) else None
    ragged = form is None and any(isinstance(cell, np.ndarray) for cell in column)
    if ragged or forms.setdefault(name, form) != form:
        raise UsageError(
            f"resident=True keeps each field as one array, but the records of {name!r} "
            "differ in shape or dtype. Leave it out of `fields`, or leave out resident"
        )
