"""The daemon's side of one loader. It takes the loader's Wants and delivers its batches."""

import contextlib
import time
from collections.abc import Callable
from typing import Protocol

from dataserver.engine.batch import Batch, LoaderQueue, Outcome
from dataserver.engine.cache import RecordCache
from dataserver.engine.dedup import BatchDeduplicator
from dataserver.engine.memory import SharedBuffer
from dataserver.engine.read_ahead import OrderedReadAhead
from dataserver.engine.reader import Readers, ReadRequest
from dataserver.engine.scheduler import Scheduler
from dataserver.engine.session_stats import SessionStats
from dataserver.engine.settings import Settings
from dataserver.engine.slots import Slots
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DataServerError, LimitError, ProtocolError
from dataserver_client.protocol.messages import MAX_ROWS, MAX_SLOTS, Alive, Failed, Made, Want

_REMOTE_PREFETCH = 16  # A batch spends most of its time waiting for the network.
_SLOW_NETWORK_S = 15.0
_SLOW_DISK_S = 2.0
_MAX_ROWS_IN_FLIGHT = 16 * MAX_ROWS
_VERIFIED_ROWS = 256


class ReplySink(Protocol):
    """Sends replies to a client."""

    def send_failed(self, failed: Failed) -> None: ...

    def send_made(
        self, made: Made, slot: int, buffer: SharedBuffer | None, size: int, persistent: bool
    ) -> None:
        """Only a `persistent` buffer may be shared. Any other must be held until it is sent."""


class Session:
    """Answers each Want with one Made or Failed, unless a later Want names the same slot."""

    def __init__(
        self,
        loader: LoaderQueue,
        slots: Slots,
        sink: ReplySink,
        dedup: BatchDeduplicator,
        scheduler: Scheduler,
        readers: Readers,
        cache: RecordCache,
        settings: Settings,
        on_closed: Callable[["Session"], None],
    ) -> None:
        self.recipe = loader.recipe.hold()
        self.slots = slots
        self.stats = SessionStats()
        self._loader = loader
        self._sink = sink
        self._dedup = dedup
        self._scheduler = scheduler
        self._readers = readers
        self._cache = cache
        self._settings = settings
        self._on_closed = on_closed
        # The key is the slot, and the float is when the Want arrived.
        self._batches: dict[int, tuple[Batch, float]] = {}
        self._unverified: Indices | None = None  # The latest Want's records.
        self._changed: DataServerError | None = None
        self._active: list[LoaderQueue] | None = None  # `_lanes` was worked out for these.
        self._lanes: dict[str, float] = {}
        self._prefetch = 0
        self._sent_notes: set[str] = set()
        self._read_ahead = (
            OrderedReadAhead(self.recipe.dataset) if self.recipe.handle.remote else None
        )
        scheduler.join(loader)
        dedup.join(loader)

    def want(self, want: Want) -> None:
        if want.spent_s:
            self.stats.note_spent(want.spent_s)
        try:
            self._check(want)
            self._cancel(want.slot)
            if want.renew:
                self.slots.drop(want.slot)
            batch = self._dedup.submit(self._loader, want, self)
        except DataServerError as error:
            self._sink.send_failed(Failed.of(error, want.id))
            return
        self._batches[want.slot] = batch, time.perf_counter()
        self._unverified = want.records
        soon = want.soon
        if soon is None and self._read_ahead:
            with contextlib.suppress(DataServerError):  # A read will report it.
                soon = self._read_ahead.after(want.records)
        if soon is not None and len(soon):
            self._announce(soon)

    def allocate(self, batch: Batch, size: int) -> SharedBuffer | None:
        return self.slots.take(batch.want.slot, size)

    def deliver(self, batch: Batch, outcome: Outcome) -> None:
        want = batch.want
        _, arrived = self._batches.pop(want.slot)
        if isinstance(outcome, DataServerError):
            self._sink.send_failed(Failed.of(outcome, want.id))
            return
        if self._active is not self._scheduler.active:  # The list is replaced about once a tick.
            self._active = self._scheduler.active
            self._lanes = self._share_of_stages(self._active)
            least = _REMOTE_PREFETCH if self.recipe.handle.remote else 0
            self._prefetch = self._scheduler.prefetch_advice(batch, least)
        self.stats.note_made(len(want.records), outcome.busy_s, self._lanes, len(outcome.bad))
        outcome.held_s = time.perf_counter() - arrived
        outcome.lanes, outcome.prefetch = self._lanes, self._prefetch
        outcome.notes = self._new_notes() if self.recipe.handle.notes else ()
        buffer = batch.buffer if outcome.blocks or outcome.heap else None
        persistent = buffer is not None and self.slots.keeps(want.slot, buffer)
        self._sink.send_made(outcome, want.slot, buffer, batch.size, persistent)

    def _new_notes(self) -> tuple[str, ...]:
        """Return the warnings not yet sent. The drop-in gets none: its pixels equal torch's."""
        if self.recipe.compiled.program.like_pillow:
            return ()
        new = self.recipe.handle.notes - self._sent_notes
        self._sent_notes |= new
        return tuple(sorted(new))

    def doing(self) -> Alive:
        for source in self.recipe.handle.sources if self._batches else ():
            reader = self._readers.get(source)
            if reader and reader.silent_s() > _SLOW_DISK_S:
                return Alive(f"waiting for the storage of {source.path}")
        return Alive()

    def verify(self) -> None:
        """Check some cached records for changes on disk, since no read will notice those."""
        records, self._unverified = self._unverified, None
        if records is not None and self._cache.has(self.recipe.compiled.pixels):
            self._hint(records[:_VERIFIED_ROWS], verify=True)

    def fail_all(self, error: DataServerError) -> None:
        for batch, _ in list(self._batches.values()):
            self._scheduler.end(batch, error)

    def close(self) -> None:
        for slot in list(self._batches):
            self._cancel(slot)
        self._dedup.leave(self._loader)
        self._scheduler.leave(self._loader)
        self.slots.close()
        self._on_closed(self)
        self.recipe.release()

    def _cancel(self, slot: int) -> None:
        if pending := self._batches.pop(slot, None):
            self._scheduler.end(pending[0], None)

    def _check(self, want: Want) -> None:
        length = self.recipe.dataset.length
        if self._changed:
            raise self._changed.with_traceback(None)
        if not 0 <= want.slot < MAX_SLOTS or not 0 < len(want.records) == len(want.positions):
            raise ProtocolError("a Want needs a slot, and as many positions as records")
        if len(want.records) > MAX_ROWS:
            raise LimitError(
                f"a batch has {len(want.records):,} records; the limit is {MAX_ROWS:,}"
            )
        if (rows := self._loader.rows_in_flight + len(want.records)) > _MAX_ROWS_IN_FLIGHT:
            raise LimitError(
                f"a loader has {rows:,} records in flight; the limit is {_MAX_ROWS_IN_FLIGHT:,}. "
                "Lower prefetch or batch_size"
            )
        for records in (want.records, want.soon):
            # As unsigned numbers, negative ones are beyond the end too.
            if records is not None and len(records) and records.view("u8").max() >= length:
                raise ProtocolError(f"a Want names a record outside 0 to {length - 1}")

    def _share_of_stages(self, active: list[LoaderQueue]) -> dict[str, float]:
        """Return this loader's part of each stage's threads or processes."""
        sources = self.recipe.handle.sources
        others = [other for other in active if other is not self._loader]
        workers = self._settings.workers / (len(others) + 1)
        threads = sum(
            max(self._readers[x].threads, x.readers) if x in self._readers else x.readers
            for x in sources
        )
        alongside = sum(other.recipe.handle.sources == sources for other in others)
        return {"read": (threads or 1) / (alongside + 1), "decode": workers, "transform": workers}

    def _announce(self, soon: Indices) -> None:
        segment = self._cache.segment(self.recipe.compiled.pixels, self.recipe.dataset.length)
        self._hint((soon[segment.places[soon] == 0] if segment else soon)[:MAX_ROWS], verify=False)

    def _hint(self, records: Indices, verify: bool) -> None:
        # A later read will meet the same error, and report it.
        with contextlib.suppress(DataServerError):
            for read in self.recipe.dataset.reads(records) if len(records) else ():
                reader = self._readers[read.source]
                # Hints must not pile up on a stalled disk.
                if reader.silent_s() < (_SLOW_NETWORK_S if read.source.remote else _SLOW_DISK_S):
                    reader.submit([ReadRequest(read.entries, self._on_hinted, verify=verify)])
                    self.recipe.hold()

    def _on_hinted(self, request: ReadRequest) -> None:
        self._changed = self._changed or request.error
        self.recipe.release()
