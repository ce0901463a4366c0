"""What the scheduler works on: loaders' queues, their batches, and the batches' tasks."""

from collections import deque
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from dataserver.engine.memory import SharedBuffer
from dataserver.engine.open_recipe import OpenRecipe
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DataServerError
from dataserver_client.protocol.messages import BadRow, Block, Loose, Made, Want
from dataserver_client.protocol.serialization import pack

RowNumbers: TypeAlias = range | Indices
Outcome: TypeAlias = Made | DataServerError

BatchState: TypeAlias = Literal[
    "following",  # It waits for an equal batch that is being made for another loader.
    "queued",  # It waits for a slot.
    "probing",  # One of its rows is being made, only to learn the layout.
    "running",  # It has a slot, and its tasks are being read and run.
    "finishing",  # Its rows are made, and one worker pads or mixes them.
    "copying",  # The equal batch is being copied into its slot.
    "draining",  # It has ended, but a thread or worker may still use its memory.
    "released",
]
BatchEvent: TypeAlias = Literal[
    "offer", "probe", "probed", "start", "finish", "redo", "copy", "end", "release"
]

# A pair that is missing here is a fault in the scheduler.
TRANSITIONS: dict[tuple[BatchState, BatchEvent], BatchState] = {
    ("following", "offer"): "queued",
    ("queued", "probe"): "probing",
    ("probing", "probed"): "queued",
    ("queued", "start"): "running",
    ("running", "finish"): "finishing",
    ("finishing", "redo"): "queued",
    ("queued", "copy"): "copying",
    ("following", "end"): "draining",
    ("queued", "end"): "draining",
    ("probing", "end"): "draining",
    ("running", "end"): "draining",
    ("finishing", "end"): "draining",
    ("copying", "end"): "draining",
    ("draining", "release"): "released",
}


class LoaderQueue:
    """The scheduler's record of one loader."""

    def __init__(self, user: str, recipe: OpenRecipe) -> None:
        self.user = user
        self.recipe = recipe
        self.waiting: dict[Batch, None] = {}  # These need a slot, or have tasks to read.
        self.ready: deque[Task] = deque()  # These have been read, and need a worker.
        self.worked_s = 0.0
        self.rows_in_flight = 0
        self.window = 0  # This is the most rows that it has had in flight.
        self.batch_rows = 0  # Its largest batch had this many. An epoch's last is often smaller.
        self.batches_made = 0
        self.idle_ticks = 0
        # Peers ask for the same batches. Each maps to the number of Wants until that lapses.
        self.peers: dict[LoaderQueue, int] = {}


class BatchOwner(Protocol):
    """The session or shared batch that a batch is made for."""

    def allocate(self, batch: "Batch", size: int) -> SharedBuffer | None:
        """Return memory that is held for the batch, or None if it has to wait."""

    def deliver(self, batch: "Batch", outcome: Outcome) -> None:
        """This is called once, unless the batch is cancelled."""


class FinishedBatch(NamedTuple):
    made: Made
    buffer: SharedBuffer
    size: int


class Batch:
    """One Want in progress. Only the scheduler changes its state."""

    def __init__(
        self, loader: LoaderQueue, want: Want, owner: BatchOwner, state: BatchState = "queued"
    ) -> None:
        self.loader = loader
        self.recipe = loader.recipe.hold()
        self.want = want
        self.owner = owner
        self.state = state
        self.ended = False  # It is draining or released.
        self.behind = False  # Another loader has asked for it already, and is further on.
        self.unhurried = False  # The workers had time to spare when it started.
        self.original: FinishedBatch | None = None  # An equal batch to copy.
        self.buffer: SharedBuffer | None = None
        self.blocks: tuple[Block, ...] = ()
        self.size = 0  # How much of the buffer is in use, which grows as the heap fills.
        self.heap_limit = 0  # Where the heap ends, or 0 if there is none.
        self.uses_heap = False
        self.heap_bytes = 0  # What its rows needed of the heap, whether or not they got it.
        self.unread: deque[Task] = deque()
        self.users = 0  # The tasks and copies that may be using its buffer or recipe.
        self.rows_left = len(want.records)
        self.counted_rows = len(want.records)  # These count as its loader's rows in flight.
        self.bad: dict[int, str] = {}
        self.loose: list[Loose] = []
        self.to_finish: set[tuple[str, str]] = set()
        self.least_heap = 0  # An earlier attempt has shown that it needs this much.
        self.lost_finishers = 0
        self.busy_s = {"read": 0.0, "decode": 0.0, "transform": 0.0}

    def move(self, event: BatchEvent) -> None:
        self.state = TRANSITIONS[self.state, event]
        self.ended = self.ended or event == "end"

    def redo(self) -> None:
        """Forget the rows that have been made, and release their memory."""
        assert self.buffer
        self.move("redo")
        self.buffer.release()
        self.buffer, self.loose, self.to_finish, self.uses_heap = None, [], set(), False
        self.heap_limit = self.heap_bytes = 0
        self.rows_left = len(self.want.records) - len(self.bad)

    def split(self, rows: RowNumbers, count: int) -> list[RowNumbers]:
        """Cut rows into about equal parts. Records that share a stored chunk stay together."""
        if count == 1 or self.recipe.collated:
            return [rows]
        bounds = [len(rows) * part // count for part in range(count + 1)]
        chunks = self.recipe.dataset.chunks(self.want.records[_index_of(rows)])
        if chunks is not None:
            if (np.diff(chunks) < 0).any():
                order = np.argsort(chunks, kind="stable")
                rows, chunks = np.asarray(rows)[order], chunks[order]
            bounds = [*np.searchsorted(chunks, chunks[bounds[:-1]]).tolist(), len(rows)]
        return [rows[start:stop] for start, stop in pairwise(bounds) if start < stop]

    def result(self) -> Made:
        records, keys = self.want.records, self.recipe.dataset.keys
        if self.recipe.compiled.sends_keys:
            self.loose.append(Loose(0, pack({"key": keys(records)})))
        bad: tuple[BadRow, ...] = ()
        if self.bad:
            rows = sorted(self.bad)
            bad = tuple(map(BadRow, rows, keys(records[rows]), map(self.bad.__getitem__, rows)))
        loose = tuple(self.loose)
        return Made(self.want.id, self.blocks, 0, loose, bad, self.busy_s, heap=self.uses_heap)

    def release(self) -> None:
        if self.original:
            self.original.buffer.release()
        if self.buffer:
            self.buffer.release()
        self.recipe.release()


class Task:
    """Some rows of a batch, on their way from the disk through one worker."""

    # A record is bad once the deaths of workers that were processing it add up to a blame of 1.
    blame = 0.0
    own_failures = 0.0  # This counts the workers that failed before they reached the records.
    input_bytes = 0
    has_reads = False
    plan: Any = None  # The backend keeps here what the task reads and reserves.

    def __init__(self, batch: Batch, rows: RowNumbers) -> None:
        self.batch = batch
        self.rows = rows
        self.probe = batch.state == "probing"
        self.finishes = batch.state == "finishing"
        self.index = _index_of(rows)
        self.records = batch.want.records[self.index]


def _index_of(rows: RowNumbers) -> slice | Indices:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows
