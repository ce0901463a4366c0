"""Any other sampler: the trainer iterates it, a few batches ahead, and never past a pass's end.

A state's offset counts batches. To resume, the sampler starts again and that many are passed over.
"""

import contextlib
import itertools
import warnings
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import torch
from dataserver_client.courses.base import Cancel, Course, Setup
from dataserver_client.errors import UsageError
from dataserver_client.feeding.fetcher import Fetcher, HostBatch, Ticket
from dataserver_client.feeding.prefetcher import Cancelled, Feed
from dataserver_client.hashing import ORDER, hashed, key_of
from dataserver_client.ranks import Ranks
from dataserver_client.schedules.base import Schedule, State, Step
from dataserver_client.schema import Indices
from dataserver_client.torch.samplers import as_indices

_OPEN_PASSES = 4


class NotIndices(UsageError):
    """The sampler yields keys of another kind. `rest` is all of its pass."""

    def __init__(self, rest: Iterator[Any]) -> None:
        super().__init__("its sampler yields something other than record numbers")
        self.rest = rest


class Iterated(Course):
    def __init__(
        self, loader: Any, generator: Any, records: Indices | None, ranks: Ranks, name: str
    ) -> None:
        self.batched = loader.batch_sampler is not None
        self.source = loader.batch_sampler if self.batched else loader.sampler
        self.length = len(loader.dataset)
        self.generator = generator
        self.records = records
        self.ranks = ranks
        self.expected: tuple[State, int] | None = None  # a loaded position, and its checksum
        self._order = {"sampler": name, "batch_size": getattr(self.source, "batch_size", None)}
        self.drawings: dict[int, _Drawing] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "drawings": {}}

    def schedule(self, setup: Setup) -> Schedule:
        return _Unforeseen()

    def order(self, setup: Setup) -> dict[str, Any]:
        return self._order

    def feed(self, setup: Setup, schedule: Schedule, fetcher: Fetcher) -> Feed:
        return _Following(self, setup, fetcher)

    def checksum(self, state: State) -> int | None:
        """Of the indices that came before this position, if they are known."""
        drawing = self.drawings.get(state.epoch)
        if drawing and drawing.taken == state.offset:
            return drawing.checksum
        return self.expected[1] if self.expected and self.expected[0] == state else None

    def resume(self, state: State, drawn: Any) -> None:
        """`drawn` is the saving rank, its world size and its checksum. Other ranks draw others."""
        self.drawings.clear()
        self.expected = None
        if not state.offset or not isinstance(drawn, list) or len(drawn) != 3:
            return
        if drawn[1] != self.ranks.world_size:
            raise UsageError(
                f"the state was saved mid-epoch on {drawn[1]} ranks, and {self._order['sampler']} "
                f"cannot go on from there on {self.ranks.world_size}. Use as many ranks, or "
                "torch's DistributedSampler, or begin an epoch without the state"
            )
        if drawn[0] == self.ranks.rank and drawn[2] is not None:
            self.expected = (state, drawn[2])

    def drawing_at(self, state: State, seed: int) -> "_Drawing":
        drawing = self.drawings.pop(state.epoch, None)
        if drawing is None or drawing.taken > state.offset:
            drawing = _Drawing(self, state.epoch, seed)
        while drawing.taken < state.offset and drawing.ahead(1):
            drawing.advance()
        if self.expected and self.expected[0] == state:
            if self.expected[1] != drawing.checksum:
                warnings.warn(
                    f"{self._order['sampler']} has not repeated the order that it had when this "
                    "state was saved, so the rest of this epoch may repeat and miss records. Have "
                    "it draw from torch's default generator, or from a seed and its epoch",
                    stacklevel=2,
                )
            self.expected = None
        self.drawings[state.epoch] = drawing
        if len(self.drawings) > _OPEN_PASSES:
            del self.drawings[next(iter(self.drawings))]
        return drawing


class _Unforeseen:
    def start(self, epoch: int) -> State:
        return State(epoch)

    def steps(self, state: State) -> int:
        return 1  # or any other number

    def step(self, state: State) -> tuple[Step, State]:
        unknown = np.empty(0, np.int64)
        return Step(unknown, unknown), State(state.epoch, state.offset + 1)

    def candidates(self) -> Indices | range:
        return range(0)


class _Drawn(NamedTuple):
    step: Step
    checksum: int


class _Drawing:
    """One pass of the sampler. What it draws from torch depends on the seed and epoch alone."""

    def __init__(self, course: Iterated, epoch: int, seed: int) -> None:
        self.taken = self.checksum = 0
        self._course = course
        self._epoch = epoch
        self._rows = 0
        self._drawn: deque[_Drawn] = deque()
        self._random = torch.Generator().manual_seed(key_of(seed, ORDER, epoch)).get_state()
        with self._own_generator():
            self._batches = iter(course.source)

    def ahead(self, count: int) -> list[Step]:
        """The next steps: fewer only at the end."""
        if len(self._drawn) < count:
            with self._own_generator():
                for batch in itertools.islice(self._batches, count - len(self._drawn)):
                    self._add(batch)
        return [drawn.step for drawn in self._drawn]

    def advance(self) -> None:
        self.checksum = self._drawn.popleft().checksum
        self.taken += 1

    def _add(self, batch: Any) -> None:
        course = self._course
        batch = list(batch) if course.batched else batch
        indices = as_indices(batch if course.batched else [batch], course.length)
        if indices is None and not self._rows:
            raise NotIndices(itertools.chain([batch], self._batches))
        if indices is None:
            raise UsageError(
                f"the sampler gave {batch!r:.200}, but the dataset's records are 0 to "
                f"{course.length - 1}, and a batch needs at least one"
            )
        rows = np.arange(self._rows, self._rows + len(indices))
        self._rows += len(indices)
        # Ranks with one seed then augment alike only if they load the same records.
        mixed = hashed((indices << 24) ^ rows, self._epoch)
        positions = (mixed >> np.uint64(4)).astype(np.int64)
        records = indices if course.records is None else course.records[indices]
        before = self._drawn[-1].checksum if self._drawn else self.checksum
        checksum = zlib.crc32(indices.astype("<i8").tobytes(), before)
        self._drawn.append(_Drawn(Step(records, positions, self._epoch), checksum))

    @contextlib.contextmanager
    def _own_generator(self) -> Iterator[None]:
        generator = self._course.generator or torch.default_generator
        theirs = generator.get_state()
        generator.set_state(self._random)
        try:
            yield
        finally:
            self._random = generator.get_state()
            generator.set_state(theirs)


class _Following:
    def __init__(self, course: Iterated, setup: Setup, fetcher: Fetcher) -> None:
        self._course = course
        self._setup = setup
        self._fetcher = fetcher
        self._tickets: deque[Ticket] = deque()

    def take(self, state: State, cancelled: Cancel = None) -> tuple[HostBatch, State]:
        drawing = self._course.drawing_at(state, self._setup.seed)
        try:
            steps = drawing.ahead(self._setup.options.prefetch + 1)
        except BaseException:
            del self._course.drawings[state.epoch]  # a generator that has raised looks finished
            raise
        tickets = self._tickets
        while tickets and not (steps and tickets[0].step is steps[0]):
            self._fetcher.abandon(tickets.popleft())
        if not steps:
            return HostBatch.none(), State(state.epoch + 1)
        tickets.extend([self._fetcher.ask(step, range(0)) for step in steps[len(tickets) :]])
        self._fetcher.pump(wait=False)
        while tickets[0].answer is None:
            if cancelled and cancelled():
                raise Cancelled
            self._fetcher.pump(wait=True)
        batch = self._fetcher.collect(tickets.popleft())
        if not batch.bad:
            drawing.advance()
        return batch, State(state.epoch, state.offset + 1) if steps[1:] else State(state.epoch + 1)

    def close(self) -> None:
        self._tickets.clear()
        self._fetcher.close()
