"""A rank's stripe on the host: fetched once as one block, or else batch by batch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from dataserver_client.common.schema import Column
from dataserver_client.errors import LimitError
from dataserver_client.prefetch.copies import Copies
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch, PendingBatch
from dataserver_client.prefetch.prefetcher import Cancelled, Prefetcher
from dataserver_client.sampling.base import SamplerState
from dataserver_client.sampling.clustered import ClusteredSampler

log = logging.getLogger("dataserver")


@dataclass
class Kept:
    """What a loader has of its stripe. It outlives connections, so nothing is read twice."""

    whole: bool  # whether the stripe is to be one block
    block: HostBatch | None = None
    resident: dict[range, HostBatch] | None = None


class Stripe:
    """A Feed. Of the block it lends the columns that `lends` accepts, and copies the others.

    `settle` may move the block elsewhere when it arrives.
    """

    def __init__(
        self,
        kept: Kept,
        schedule: ClusteredSampler,
        fetcher: Fetcher,
        depth: int,
        lends: Callable[[Column], bool] = lambda column: False,
        settle: Callable[[HostBatch], HostBatch] = lambda block: block,
    ) -> None:
        self._kept = kept
        self._schedule = schedule
        self._fetcher = fetcher
        self._piecemeal = Prefetcher(fetcher, schedule, depth)
        self._lends = lends
        self._settle = settle
        self._copies = Copies()
        self._ticket: PendingBatch | None = None

    def take(
        self, state: SamplerState, cancelled: Callable[[], bool] | None = None
    ) -> tuple[HostBatch, SamplerState]:
        rows = self._schedule.rows(state)
        if block := self.block(cancelled):
            return self._cut(block, rows), self._schedule.after(state)
        try:
            batch, after = self._piecemeal.take(state, cancelled)
        except LimitError as error:
            raise LimitError(f"{error}. A larger `count` makes clustered batches smaller") from None
        return batch if rows else self._cut(batch, rows), after

    def block(self, cancelled: Callable[[], bool] | None) -> HostBatch | None:
        """The whole stripe in plan order, or None if it comes batch by batch."""
        kept = self._kept
        if kept.whole and kept.block is None:
            try:
                kept.block = self._settle(self._fetch(cancelled))
            except LimitError as error:
                log.info("dataserver: reading the stripe batch by batch, since %s", error)
                kept.whole = False
                if self._ticket:
                    self._fetcher.abandon(self._ticket)
        return kept.block

    def _fetch(self, cancelled: Callable[[], bool] | None) -> HostBatch:
        """One Want, so that the daemon can group all its rows by stored chunk."""
        schedule = self._schedule
        if self._ticket is None:
            step = schedule.step_of(range(len(schedule.order)), 0)
            self._ticket = self._fetcher.ask(step, schedule.candidates())
        while self._ticket.answer is None:
            if cancelled and cancelled():
                raise Cancelled
            self._fetcher.pump(wait=True)
        ticket, self._ticket = self._ticket, None
        return self._fetcher.collect(ticket)

    def _cut(self, block: HostBatch, rows: range) -> HostBatch:
        # The block lacks its bad rows, so those after them lie earlier than the plan says.
        bad = [pair for pair in block.bad if pair[1].row in rows]
        start = rows.start - sum(row.row < rows.start for _, row in block.bad)
        count = len(rows) - len(bad)
        columns = {name: column[start : start + count] for name, column in block.columns.items()}
        for name, column in columns.items():
            if not self._lends(column):
                columns[name] = self._copies.of(name, column)
        return HostBatch(columns, count, bad, block.slot)

    def close(self) -> None:
        self._piecemeal.close()
