"""What the engine learns about a recipe from its results: the layout and cost of its batches."""

import math

import numpy as np

from dataserver.engine.worker.messages import RowSpec, RowSpecs, as_ragged, is_ragged
from dataserver_client.protocol.messages import Block

_ALIGNMENT = 256  # A GPU's allocator aligns to this.
# A column gets another block once this many tasks in a row have agreed on it.
_RELEARN_AFTER, _RELEARN_RAGGED_AFTER = 3, 64

# A task is long enough to be worth its messages, and short enough for loaders to take turns.
_LONGEST_TASK_S, _SHORTEST_TASK_S = 0.08, 0.003
_TASK_BYTES = 8 << 20
_FIRST_TASK_ROWS, _RAMP = 16, 8
_FIRST_TIMEOUT_S = 10.0
_EFFICIENT_ROWS = 64  # Larger tasks save the event loop little more.
_GROUPED_BATCHES, _GROUPED_BYTES = 32, 8 << 20
TASKS_PER_WORKER = 2  # One runs and one waits, so a worker never waits for the event loop.


class SlotLayout:
    """Says where a batch's columns lie in its slot. A wrong guess costs time, never a wrong row.

    Rows that fit neither their block nor the heap travel inside the reply.
    """

    def __init__(
        self, specs: RowSpecs | None, collated: bool, ragged: bool, pads: bool = False
    ) -> None:
        self.specs = specs  # This is None until the schema or a first task gives them.
        self._collated = collated
        self._ragged = ragged  # Whether the clients can read ragged blocks and the heap.
        self.pads = pads  # If so, the heap holds the rows and then their padded copies.
        self._odd: dict[str, tuple[RowSpec | None, int]] = {}
        self._latest: tuple[int, tuple[Block, ...], int] | None = None
        self._rows_seen = self._heap_seen = 0
        self._peak_bytes, self._peak_row_bytes = 0, 0.0

    def blocks(self, rows: int) -> tuple[tuple[Block, ...], int]:
        """Return the blocks of a batch, and the offset at which they end."""
        if self._latest is None or self._latest[0] != rows:
            assert self.specs is not None
            blocks, end = [], 0
            for name, spec in self.specs.items():
                end += -end % _ALIGNMENT
                blocks.append(Block(name, *spec, end))
                end += (1 if self._collated else rows) * _row_bytes(spec)
            self._latest = rows, tuple(blocks), end
        return self._latest[1:]

    def heap_bytes(self, rows: int) -> int:
        """Estimate the heap's size in coarse steps, so that slots are seldom allocated again."""
        if not self._heap_seen and not self.pads:
            return 0
        mean = self._heap_seen / max(self._rows_seen, 1)
        if self.pads:
            mean *= 2 if self._peak_bytes else 3
        # The batch that needed most may have had far fewer or far more rows than this one.
        peak = min(self._peak_bytes, rows * self._peak_row_bytes)
        size = max(1.25 * mean * rows, 1.1 * peak) + 4096
        return int(2 ** (math.ceil(4 * math.log2(size)) / 4))

    def note_task(self, seen: RowSpecs | None, rows: int, heap_bytes: int) -> None:
        """`seen` is None if the task's columns matched their blocks."""
        if self._ragged:
            self._rows_seen += rows
            self._heap_seen += heap_bytes
        if seen is None:
            self._odd.clear()
            return
        if not self._ragged:
            seen = {name: spec for name, spec in seen.items() if not is_ragged(spec)}
        specs = seen
        if (known := self.specs) is not None:
            chosen = {x: self._choose(x, known.get(x), seen.get(x)) for x in {**known, **seen}}
            specs = {name: spec for name, spec in chosen.items() if spec}
        if specs != self.specs:
            if self.specs and not any(map(is_ragged, specs.values())):
                # The rows that filled the heap have a block now.
                self._rows_seen = self._heap_seen = self._peak_bytes = 0
            self.specs, self._latest = specs, None

    def note_batch(self, rows: int, heap_bytes: int) -> None:
        self._peak_bytes = max(self._peak_bytes, heap_bytes)
        self._peak_row_bytes = max(self._peak_row_bytes, heap_bytes / rows)

    def _choose(self, name: str, known: RowSpec | None, seen: RowSpec | None) -> RowSpec | None:
        before, count = self._odd.pop(name, (None, 0))
        if seen == known:
            return known
        count = count + 1 if seen == before else 1
        self._odd[name] = seen, count
        if self._ragged and seen:
            # If each task has one row, a ragged column shows only as a difference between tasks.
            varies = before and before != seen and as_ragged(before) == as_ragged(seen)
            if varies or is_ragged(seen):
                return as_ragged(seen)
        fits = seen is not None and known == as_ragged(seen)
        return seen if count >= (_RELEARN_RAGGED_AFTER if fits else _RELEARN_AFTER) else known


def _row_bytes(spec: RowSpec) -> int:
    dtype, shape = spec
    if is_ragged(spec):  # The block is a table of each row's offset and shape.
        return 8 * (1 + len(shape))
    return math.prod(shape) * np.dtype(dtype).itemsize


class CostEstimate:
    """Tracks how long a worker takes for one row, and sizes tasks and prefetching from that."""

    def __init__(self, record_bytes: int, slow: bool) -> None:
        self.row_s: float | None = None
        # A warm worker gets this long for a task. It doubles whenever it proves too short.
        self.timeout_s = _FIRST_TIMEOUT_S
        self._most_rows = max(_TASK_BYTES // max(record_bytes, 1), 1)
        self._slow = slow  # The rows are compressed, or go through Python.
        self._rows_timed = 0

    def note(self, rows: int, seconds: float) -> None:
        self._rows_timed += rows
        row_s = max(seconds / rows, 1e-8)
        self.row_s = row_s if self.row_s is None else 0.75 * self.row_s + 0.25 * row_s

    def rows_per_task(self, rows_per_worker: float) -> int:
        """`rows_per_worker` is how many rows all loaders keep in flight for each worker."""
        most = self._most_rows
        if self._slow:  # Small first tasks let all workers share the first batches.
            most = min(most, max(_FIRST_TASK_ROWS, self._rows_timed // _RAMP))
        if self.row_s is None:
            return most
        rows = max(rows_per_worker / TASKS_PER_WORKER, _SHORTEST_TASK_S / self.row_s)
        return max(min(most, math.ceil(min(rows, _LONGEST_TASK_S / self.row_s))), 1)

    def batches_to_prefetch(self, rows: int, workers: float, splits: bool) -> int:
        """Return how many batches in flight give each worker its tasks, at an efficient size."""
        if self.row_s is None:
            return 0
        task_rows = min(_EFFICIENT_ROWS, self._most_rows, _LONGEST_TASK_S / self.row_s, rows)
        return math.ceil(TASKS_PER_WORKER * workers * (max(task_rows, 1) / rows if splits else 1))

    def batches_to_group(self, rows: int, size: float, workers: float) -> int:
        """Return how many batches each wake-up should find, if they cost less than a wake-up."""
        if self.row_s is None:
            return 0
        count = TASKS_PER_WORKER * workers * 2 * _SHORTEST_TASK_S / (rows * self.row_s)
        return math.ceil(min(count, _GROUPED_BATCHES, _GROUPED_BYTES // size))
