"""Turns indices into batches: names their slots, sends their Wants and collects the answers."""

import dataclasses
import logging
import operator
import os
import time
import weakref
from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataserver_client.common.schema import Array, Bytes, Columns, Indices
from dataserver_client.connection.server_pool import Answer, Cancel, ServerPool
from dataserver_client.errors import LimitError, ProtocolError
from dataserver_client.prefetch import assembly
from dataserver_client.prefetch.error_policy import (
    MAX_REPLACEMENTS,
    NO_REPLACEMENT,
    ErrorPolicy,
    replacement,
)
from dataserver_client.protocol.messages import MAX_ROWS, BadRow, Block, Failed, Made, Want
from dataserver_client.ragged import RaggedFields
from dataserver_client.sampling.base import BatchClaim, BatchIndices
from dataserver_client.stats import Meter

# A trainer usually holds one batch while it takes the next. If it holds more than this many, new
# batches are copied out of their slots.
MAX_HELD = 4
_REPORTED_WAIT_S = 0.005  # A shorter wait is reported to the daemon only now and then.
_ANSWER = operator.attrgetter("answer")

log = logging.getLogger("dataserver")

Lease: TypeAlias = "weakref.ref[PickleBuffer]"

_ALL_LEASES: "weakref.WeakSet[SlotLeases]" = weakref.WeakSet()


class HostBatch(NamedTuple):
    """A batch in host memory, between the fetcher and the trainer."""

    columns: Columns
    rows: int
    # The int is the record. The ErrorPolicy has not counted these yet.
    bad: list[tuple[int, BadRow]]
    # The large columns are views of this slot and its memory. None means that they are copies.
    slot: tuple[int, Bytes] | None = None
    claim: BatchClaim | None = None
    # A batch of packets keeps its request, since it may have to be requested again.
    request: "PendingBatch | None" = None


def lend(memory: Bytes) -> tuple[Bytes, Lease]:
    """Return a view of the memory, and a weak reference that dies with the last view of that."""
    owner: Any = PickleBuffer(memory.data)  # This is the cheapest base that is not an array.
    return np.ndarray(len(memory), np.uint8, owner), weakref.ref(owner)


class SlotLeases:
    """Lets the daemon write to a slot again only after the last view of its batch is gone."""

    def __init__(self) -> None:
        self._count = 0
        self._free: list[int] = []
        self._leases: dict[int, Lease] = {}
        self._forked: set[int] = set()
        _ALL_LEASES.add(self)

    def take(self) -> tuple[int, bool]:
        """Return a slot of which no view is left, and whether it needs new memory."""
        if not self._free:
            self._reclaim()
        if not self._free:
            self._count += 1
            return self._count - 1, False
        slot = self._free.pop()
        if slot in self._forked:
            self._forked.remove(slot)
            return slot, True
        return slot, False

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def lease(self, slot: int, memory: Bytes) -> Bytes | None:
        """Return the slot's memory to make views of, or None if the trainer holds too many."""
        if len(self._leases) >= MAX_HELD:
            self._reclaim()
            if len(self._leases) >= MAX_HELD:
                return None
        lent, self._leases[slot] = lend(memory)
        return lent

    def _reclaim(self) -> None:
        for slot, lease in self._leases.copy().items():
            if lease() is None:
                del self._leases[slot]
                self._free.append(slot)

    def retire_held(self) -> None:
        self._forked.update(
            slot for slot, lease in self._leases.copy().items() if lease() is not None
        )


def _before_fork() -> None:
    """Retire the leased slots, since this process cannot tell when a child drops its views."""
    for leases in list(_ALL_LEASES):
        leases.retire_held()


os.register_at_fork(before=_before_fork)


@dataclasses.dataclass(eq=False, slots=True)
class PendingBatch:
    """One request in flight."""

    indices: BatchIndices
    candidates: Indices | range
    want: Want
    sent_at: float
    answer: Answer | None = None
    replaced: tuple[tuple[int, BadRow], ...] = ()
    attempts: dict[int, int] | None = None  # how many replacements each bad row has had
    missing: Sequence[int] = ()  # the rows that the collected batch lacks

    def kept_records(self) -> Indices:
        return np.delete(self.want.records, self.missing) if self.missing else self.want.records


class Fetcher:
    """Requests single batches over an open ServerPool, which it takes over.

    Use it from one thread at a time. A request is answered exactly once, unless it is abandoned.
    """

    def __init__(
        self,
        servers: ServerPool,
        meter: Meter,
        policy: ErrorPolicy,
        seed: int,
        marks_padding: bool = False,
        adds_record: bool = True,
        ragged: RaggedFields | None = None,
        warns: bool = True,
    ) -> None:
        self.servers = servers
        self._meter = meter
        self._policy = policy
        self._seed = seed
        self._fields = {field.name: field for field in servers.open().schema}
        self._marks_padding = marks_padding
        self._adds_record = adds_record and "record" in self._fields
        self._ragged = ragged
        self._warned: set[str] | None = set() if warns else None
        self._slots = SlotLeases()
        self._blocks: tuple[Block, ...] = ()
        self._rows = 0
        self._block_views: list[assembly.BlockView] = []
        self._last_id = 0
        self._pending: dict[int, PendingBatch] = {}
        self._collated = servers.open().collated
        self._has_packets = servers.open().packets
        self._reported_s = meter.spent_s()
        # This maps each record that the GPU could not decode safely to the reason.
        self.on_host: dict[int, int] = {}

    def request(self, indices: BatchIndices, candidates: Indices | range) -> PendingBatch:
        records = indices.records
        candidates = candidates if indices.candidates is None else indices.candidates
        if len(records) > MAX_ROWS:
            raise LimitError(f"a batch has {len(records):,} records; the limit is {MAX_ROWS:,}")
        slot, forked = self._slots.take()
        if forked:
            self.servers.retire(slot)
        self._last_id = number = self._last_id + 1
        want = Want(number, records, indices.positions, slot, False, indices.epoch, indices.soon)
        if self.on_host:
            want.on_host = self._doubted(records)
        if not number % 16 or self._meter.wait_s > self._reported_s["wait"] + _REPORTED_WAIT_S:
            before_s, self._reported_s = self._reported_s, self._meter.spent_s()
            want.spent_s = {name: s - before_s[name] for name, s in self._reported_s.items()}
        pending = PendingBatch(indices, candidates, want, time.perf_counter())
        self._pending[number] = pending
        self.servers.request(want)
        return pending

    def abandon(self, pending: PendingBatch) -> None:
        self._pending.pop(pending.want.id, None)
        self.servers.forget(pending.want)
        self._slots.give_back(pending.want.slot)

    def wait(self, awaited: Sequence[PendingBatch], cancelled: Cancel = None) -> None:
        """Read the answers that have come, and block until one of these batches has its own."""
        began = time.perf_counter()

        def has_arrived(answers: list[Answer]) -> bool:
            nonlocal began
            for answer in answers:
                began = self._note(answer, began)
            return any(map(_ANSWER, awaited))

        self.servers.wait(has_arrived, cancelled)

    def fetch(self, indices: BatchIndices) -> HostBatch:
        """Request one batch and wait for it."""
        pending = self.request(indices, indices.records)
        self.wait([pending])
        return self.collect(pending)

    def fetch_again(self, batch: HostBatch, cancelled: Cancel) -> HostBatch:
        """Request a batch of packets once more, now that `on_host` has grown."""
        assert batch.request is not None
        pending = self.request(batch.request.indices, batch.request.candidates)
        try:
            self.wait([pending], cancelled)
        except BaseException:
            self.abandon(pending)
            raise
        return self.collect(pending)._replace(claim=batch.claim)

    def collect(self, pending: PendingBatch) -> HostBatch:
        """Return an answered request's batch, which stays valid while any view of it is held."""
        assert pending.answer is not None
        want, made, memory, shared = pending.answer
        if isinstance(made, Failed):
            self._slots.give_back(want.slot)
            raise made.error()
        records = want.records
        rows = 1 if self._collated else len(records)
        blocks, lent = self._views(made, rows, want.slot, memory, shared)
        if lent is None:
            self._slots.give_back(want.slot)
        slot = None if lent is None or memory is None else (want.slot, memory)
        columns: Columns = dict(blocks)
        added = pending.indices.columns
        adds_fields = self._adds_record or self._marks_padding or added
        is_whole = not (made.bad or made.loose or made.heap or self._ragged or self._has_packets)
        if is_whole and not (pending.replaced or adds_fields):
            return HostBatch(columns, len(records), [], slot)
        if not all(0 <= bad.row < len(records) for bad in made.bad):
            raise ProtocolError("a bad row is outside its batch")
        missing = [] if self._collated else [bad.row for bad in made.bad]
        if self._collated and len(made.bad) == len(records):
            columns = {}
        elif not is_whole:
            lent = lent if shared else memory
            columns = assembly.complete(
                made, blocks, memory, lent, missing, records[:rows], self._fields, self._ragged
            )
        bad = [(int(records[row.row]), row) for row in made.bad]
        if bad and self._policy.on_error == "replace":
            raise self._policy.error(*bad[0], NO_REPLACEMENT)
        added = dict(added or ())
        if self._adds_record and "record" not in columns:
            added["record"] = records.copy()
        if self._marks_padding:
            added["padding"] = np.arange(len(records)) >= len(records) - pending.indices.repeats
        for name, column in added.items():
            columns[name] = np.delete(column, missing) if missing else column
        batch = HostBatch(columns, len(records) - len(bad), [*pending.replaced, *bad], slot)
        if not self._has_packets:
            return batch
        pending.answer, pending.missing = None, missing  # The answer would keep the slot's memory.
        return batch._replace(request=pending)

    def close(self) -> None:
        self.servers.close()

    def _doubted(self, records: Indices) -> Indices | None:
        doubted = self.on_host.keys() & records.tolist()
        return np.array(sorted(doubted), np.int64) if doubted else None

    def _note(self, answer: Answer, waiting_since: float) -> float:
        """Give an answer to its request. Returns the time up to which the wait has been metered."""
        made, now = answer.reply, time.perf_counter()
        if isinstance(made, Made) and made.notes and self._warned is not None:
            for note in sorted(set(made.notes) - self._warned):  # Each daemon sends it once.
                log.warning("dataserver: %s", note)
            self._warned.update(made.notes)
        pending = self._pending.pop(answer.want.id, None)
        if pending is None:
            return waiting_since
        if isinstance(made, Made):
            self._meter.made(len(answer.want.records), made.busy_s, made.lanes)
            # The part of the wait that came after the daemon had finished was spent in transit.
            in_transit_s = now - max(waiting_since, pending.sent_at + made.held_s)
            if in_transit_s > 0:
                self._meter.busy_s["send"] += in_transit_s
            if made.bad and self._policy.on_error == "replace" and self._replace(pending, made):
                return now
        pending.answer = answer
        return now

    def _views(
        self, made: Made, rows: int, slot: int, memory: Bytes | None, shared: bool
    ) -> tuple[dict[str, Array], Bytes | None]:
        """Return blocks that are safe from the slot's next use, and any memory leased for that."""
        blocks, lent = {}, None
        if made.heap and shared and memory is not None:
            lent = self._slots.lease(slot, memory)
        if made.blocks is not self._blocks or rows != self._rows:  # Most batches repeat the last.
            self._block_views = [assembly.BlockView.of(block, rows) for block in made.blocks]
            self._blocks, self._rows = made.blocks, rows
        for view in self._block_views:
            if view.is_large and shared and lent is None and memory is not None:
                lent = self._slots.lease(slot, memory)
            if view.is_large and lent is not None:
                blocks[view.name] = view.within(lent)
            else:
                blocks[view.name] = view.within(memory).copy() if shared else view.within(memory)
        return blocks, lent

    def _replace(self, pending: PendingBatch, made: Made) -> bool:
        """Request the batch again, with other records in place of the bad ones."""
        records = pending.want.records.copy()
        attempts = pending.attempts = pending.attempts or {}
        for bad in made.bad:
            attempt = attempts.get(bad.row, 0)
            if not 0 <= bad.row < len(records):
                return False
            if attempt >= min(MAX_REPLACEMENTS, len(pending.candidates)):
                return False
            attempts[bad.row] = attempt + 1
            original = int(pending.indices.records[bad.row])
            if not attempt:
                pending.replaced += ((original, bad),)
            records[bad.row] = replacement(original, attempt, pending.candidates, self._seed)
        self._last_id += 1
        pending.want = dataclasses.replace(
            pending.want, id=self._last_id, records=records, soon=None, spent_s={}
        )
        pending.want.on_host = self._doubted(records)
        pending.sent_at = time.perf_counter()
        self._pending[pending.want.id] = pending
        self.servers.request(pending.want)
        return True
