"""Turns steps into batches: names their slots, sends their Wants and collects the answers."""

import dataclasses
import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dataserver_client.common.schema import Array, Bytes, Columns, Indices
from dataserver_client.connection.server_pool import Answer, ServerPool
from dataserver_client.errors import LimitError, ProtocolError
from dataserver_client.prefetch import assembly
from dataserver_client.prefetch.error_policy import MAX_REPLACEMENTS, ErrorPolicy, replacement
from dataserver_client.prefetch.leases import SlotLeases
from dataserver_client.protocol.messages import MAX_ROWS, BadRow, Failed, Made, Want
from dataserver_client.sampling.base import BatchIndices
from dataserver_client.stats import Meter

_REPORTED_WAIT_S = 0.005  # less is told to the daemon only now and then


class HostBatch(NamedTuple):
    columns: Columns
    rows: int
    bad: list[tuple[int, BadRow]]  # by record: not yet charged to the loader's Tolerance
    # The slot that the large columns are views of, and all of its memory; None if they are copies.
    slot: tuple[int, Bytes] | None = None
    claim: tuple[int, int] | None = None  # its lane and unit, if it comes first-come
    exists: bool = True

    @classmethod
    def none(cls) -> "HostBatch":
        """For a pass whose end could not be foreseen."""
        return cls({}, 0, [], exists=False)


@dataclass(eq=False)
class PendingBatch:
    """One step on its way."""

    step: BatchIndices
    candidates: Indices | range
    want: Want
    asked_at: float
    answer: Answer | None = None
    replaced: list[tuple[int, BadRow]] = field(default_factory=list)
    attempts: dict[int, int] = field(default_factory=dict)


class Fetcher:
    """Use from one thread. After any exception, close it and make another."""

    def __init__(
        self,
        servers: ServerPool,
        meter: Meter,
        tolerance: ErrorPolicy,
        seed: int,
        marks_padding: bool = False,
        adds_record: bool = True,
    ) -> None:
        self.servers = servers
        self._meter = meter
        self._tolerance = tolerance
        self._seed = seed
        self._fields = {field.name: field for field in servers.open().schema}
        self._marks_padding = marks_padding
        self._adds_record = adds_record and "record" in self._fields
        self._slots = SlotLeases()
        self._ids = itertools.count(1)
        self._tickets: dict[int, PendingBatch] = {}
        self._collated = servers.open().collated
        self._reported_s = meter.spent_s()

    def ask(self, step: BatchIndices, candidates: Indices | range) -> PendingBatch:
        if len(step.records) > MAX_ROWS:
            raise LimitError(
                f"a batch has {len(step.records):,} records; the limit is {MAX_ROWS:,}"
            )
        slot, forked = self._slots.take()
        if forked:
            self.servers.retire(slot)
        want = Want(
            next(self._ids), step.records, step.positions, slot, False, step.epoch, step.soon
        )
        if not want.id % 16 or self._meter.wait_s > self._reported_s["wait"] + _REPORTED_WAIT_S:
            before_s, self._reported_s = self._reported_s, self._meter.spent_s()
            want.spent_s = {name: s - before_s[name] for name, s in self._reported_s.items()}
        ticket = self._tickets[want.id] = PendingBatch(step, candidates, want, time.perf_counter())
        self.servers.ask(want)
        return ticket

    def abandon(self, ticket: PendingBatch) -> None:
        self._tickets.pop(ticket.want.id, None)
        self.servers.forget(ticket.want)
        self._slots.give_back(ticket.want.slot)

    def pump(self, wait: bool) -> None:
        """Fill in the tickets whose answers have come. With `wait`, blocks for a moment."""
        began = time.perf_counter()
        for answer in self.servers.pump(wait):
            ticket = self._tickets.pop(answer.want.id, None)
            if ticket is None:
                continue
            made = answer.reply
            if isinstance(made, Made):
                self._meter.made(len(answer.want.records), made.busy_s, made.lanes)
                # What of this wait came after the daemon had finished was spent in transit.
                now = time.perf_counter()
                in_transit_s = now - max(began, ticket.asked_at + made.held_s)
                self._meter.busy_s["send"] += max(in_transit_s, 0.0)
                began = now
                if made.bad and self._tolerance.policy == "replace" and self._replace(ticket, made):
                    continue
            ticket.answer = answer

    def collect(self, ticket: PendingBatch) -> HostBatch:
        """The batch of an answered ticket. It stays valid while any view of it is held."""
        assert ticket.answer is not None
        want, made, memory, shared = ticket.answer
        if isinstance(made, Failed):
            self._slots.give_back(want.slot)
            raise made.error()
        records = want.records
        rows = 1 if self._collated else len(records)
        blocks, leased = self._views(made, rows, want.slot, memory, shared)
        if not leased:
            self._slots.give_back(want.slot)
        slot = (want.slot, memory) if leased and memory is not None else None
        columns: Columns = dict(blocks)
        adds_fields = self._adds_record or self._marks_padding
        if not (made.bad or made.loose or ticket.replaced or adds_fields):
            return HostBatch(columns, len(records), [], slot)
        if not all(0 <= bad.row < len(records) for bad in made.bad):
            raise ProtocolError("a bad row is outside its batch")
        missing = [] if self._collated else [bad.row for bad in made.bad]
        if self._collated and len(made.bad) == len(records):
            columns = {}
        elif made.loose or missing:
            columns = assembly.complete(blocks, made.loose, missing, records[:rows], self._fields)
        bad = [(int(records[row.row]), row) for row in made.bad]
        if bad and self._tolerance.policy == "replace":
            raise self._tolerance.error(*bad[0], "No record tried in its place was any better")
        if self._adds_record and "record" not in columns:
            columns["record"] = np.delete(records, missing) if missing else records.copy()
        if self._marks_padding:
            repeated = np.arange(len(records)) >= len(records) - ticket.step.repeats
            columns["padding"] = np.delete(repeated, missing) if missing else repeated
        return HostBatch(columns, len(records) - len(bad), ticket.replaced + bad, slot)

    def _views(
        self, made: Made, rows: int, slot: int, memory: Bytes | None, shared: bool
    ) -> tuple[dict[str, Array], bool]:
        """Blocks that are safe from the slot's next use, and whether that took a lease."""
        blocks, lent = {}, None
        for block in made.blocks:
            if shared and memory is not None and assembly.is_large(block, rows):
                lent = self._slots.lease(slot, memory) if lent is None else lent
                if lent is not None:
                    blocks[block.name] = assembly.view(block, rows, lent)
                    continue
            view = assembly.view(block, rows, memory)
            blocks[block.name] = view.copy() if shared else view
        return blocks, lent is not None

    def _replace(self, ticket: PendingBatch, made: Made) -> bool:
        """Ask again, with stand-ins for the bad records."""
        records = ticket.want.records.copy()
        for bad in made.bad:
            attempt = ticket.attempts.get(bad.row, 0)
            if not 0 <= bad.row < len(records):
                return False
            if attempt >= min(MAX_REPLACEMENTS, len(ticket.candidates)):
                return False
            ticket.attempts[bad.row] = attempt + 1
            original = int(ticket.step.records[bad.row])
            if not attempt:
                ticket.replaced.append((original, bad))
            records[bad.row] = replacement(original, attempt, ticket.candidates, self._seed)
        ticket.want = dataclasses.replace(
            ticket.want, id=next(self._ids), records=records, soon=None, spent_s={}
        )
        ticket.asked_at = time.perf_counter()
        self._tickets[ticket.want.id] = ticket
        self.servers.ask(ticket.want)
        return True

    def close(self) -> None:
        self.servers.close()
