"""One pass over a sampler: what it has given, and how much of that the trainer has taken."""

import itertools
import numbers
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils import data

import torch
from dataserver_client.common.hashing import ORDER, hashed, hashed_one, key_of
from dataserver_client.common.schema import Indices
from dataserver_client.torch import generators, orders
from dataserver_client.torch.samplers import (
    SetEpochMixin,
    length_of,
    sampler_of,
    standard_sampler,
)

_POSITIONS = 1 << 62


@dataclass(frozen=True)
class Position:
    """A loader's position, with everything that is needed to resume from it."""

    seed: int
    epoch: int = 0
    # For a standard sampler this counts the records of all ranks, and for any other the batches.
    offset: int = 0
    repeat: int = 0  # how often this epoch was peeked at before
    # This is the sampler's epoch, if the user has stopped calling `set_epoch`.
    sampler_epoch: int | None = None
    rewinds: int = 0  # how often `set_epoch` has gone back to an epoch that had run
    version_1_order: bool = False
    seed_tag: int = 0  # a hash of the generator's initial seed when `seed` was drawn

    # These describe a pass that is under way.
    checksum: int | None = None  # of the indices so far
    # `in_order=False` delivered these batches early. They count from `offset`.
    early: tuple[int, ...] = ()
    ahead: int = 0  # how many batches the sampler had given beyond `offset`
    generators: Mapping[str, Any] = field(default_factory=dict)  # their states as the pass began

    @property
    def is_mid_pass(self) -> bool:
        return bool(self.offset or self.early)

    def at_start(self, epoch: int, repeat: int = 0, sampler_epoch: int | None = None) -> "Position":
        kept = self.rewinds, self.version_1_order, self.seed_tag
        return Position(self.seed, epoch, 0, repeat, sampler_epoch, *kept)


@dataclass(slots=True)
class SampledIndices:
    number: int  # counts from where this pass began or resumed
    index: Any  # exactly as the sampler gave it: one batch of keys, or with no batching one key
    rows: int
    first: int  # the offset of a standard sampler's batch, or else how many rows came before
    stop: int  # the offset after it
    checksum: int
    taken: bool = False


class SamplerPass:
    """Draws from the sampler on demand, and keeps each batch's indices until it has been taken.

    It holds no reference to the loader, so that dropping the loader ends its workers at once.
    """

    def __init__(self, loader: Any, start: Position, rank: int, draws_seed: bool) -> None:
        self.start = start
        self.taken = 0
        self.exhausted = False  # the trainer has seen the end
        self.batched = loader.batch_sampler is not None
        self.standard = standard_sampler(loader)
        self.used_generators: dict[str, Any] = {}  # Each maps to its state as the pass began.
        self._sampler, self._batch_sampler = sampler_of(loader), loader.batch_sampler
        self._length = length_of(loader.dataset)
        self._pending: dict[int, SampledIndices] = {}
        self._head = self._drawn = 0
        self._reached = self._latest = SampledIndices(-1, None, 0, 0, 0, 0)
        self._ended = False
        self._error: Exception | None = None
        # The positions of a DistributedSampler's ranks differ already.
        sharded = self.standard is not None and self.standard.seed is not None
        salt = [start.repeat, 0, 0, 0]
        if not start.version_1_order:
            salt[1:] = [start.sampler_epoch is not None, 0 if sharded else rank, start.rewinds]
        self.seed = key_of(start.seed, ORDER, *salt) if any(salt) else start.seed
        self.worker_seed = key_of(self.seed, start.epoch, rank, start.offset)
        candidates = generators.generators_of(loader)
        with generators.rewound(candidates, start.generators):
            self._begin(candidates, generators.seed_generator(loader), draws_seed)

    @property
    def is_peek(self) -> bool:
        return self.taken <= 1 and not self.exhausted

    def batch(self, number: int) -> SampledIndices | None:
        """The batch with this number, or None beyond the end of the pass."""
        while number >= self._drawn and not self._ended:
            self._draw()
        return self._pending.get(number)

    def first_untaken(self) -> SampledIndices | None:
        return self.batch(self._head)

    def untaken(self) -> Iterator[SampledIndices]:
        """The batches that the trainer still lacks, in order, drawn from the sampler on demand."""
        number = self._head
        while (batch := self.batch(number := max(number, self._head))) is not None:
            if not batch.taken:
                yield batch
            number += 1

    def take(self, number: int) -> int:
        """Note that the trainer has this batch, and return its number of rows."""
        pending = self._pending
        batch = pending[number]
        batch.taken = True
        self.taken += 1
        while self._head in pending and pending[self._head].taken:
            self._reached = pending.pop(self._head)
            self._head += 1
        # RandomSampler draws once more as it ends. That must happen at the same point in every run,
        # so it happens here.
        standard = self.standard
        if standard and not pending and standard.remaining(self._reached.stop) < self._least_rows():
            self.batch(self._head)
        return batch.rows

    def finish(self) -> None:
        """Call when no batch is left. The sampler's own error is raised now, in its turn."""
        self.exhausted = True
        error, self._error = self._error, None
        if error:
            raise error

    def position(self) -> Position | None:
        """Return the trainer's position, or None once it has taken every batch."""
        # A user's sampler may react to each step, so it is run ahead only to confirm its end.
        has_more = False
        if not self.standard:
            source = self._batch_sampler if self.batched else self._sampler
            has_more = not self._ended and self._reached.stop != length_of(source)
        if not has_more and self.batch(self._head) is None and not self._error:
            return None
        if not self.taken:
            return self.start
        return replace(
            self.start,
            offset=self._reached.stop,
            checksum=None if self.standard else self._reached.checksum,
            early=tuple(n - self._head for n, batch in self._pending.items() if batch.taken),
            ahead=len(self._pending) + self._ended if self.used_generators else 0,
            generators=self.used_generators,
        )

    def positions(self, batch: SampledIndices, indices: Indices) -> Indices:
        """The numbers that decide each row's random draws."""
        rows = np.arange(len(indices))
        if standard := self.standard:
            offsets = batch.first + standard.rank + rows * standard.world_size
            base = self.start.epoch * standard.count % _POSITIONS
            return base + offsets % min(standard.count, _POSITIONS)
        mixed = hashed((indices << 24) ^ (batch.first + rows), self.start.epoch)
        return (mixed >> np.uint64(4)).astype(np.int64)

    def first_position(self, batch: SampledIndices) -> int:
        """The first of `positions`, for indices of any kind and without NumPy's overhead."""
        if standard := self.standard:
            base = self.start.epoch * standard.count % _POSITIONS
            return base + (batch.first + standard.rank) % standard.count
        key = batch.index
        if self.batched:
            key = key[0] if isinstance(key, list | tuple | np.ndarray) and len(key) else None
        index = int(key) % self._length if isinstance(key, numbers.Integral) and self._length else 0
        return hashed_one((index << 24) ^ batch.first, self.start.epoch) >> 4

    def _least_rows(self) -> int:
        batches = self._batch_sampler
        return batches.batch_size if self.batched and batches.drop_last else 1

    def _begin(self, candidates: Mapping[str, Any], seed_generator: Any, draws_seed: bool) -> None:
        """Start the sampler as torch does, and note which generators it draws from."""
        start = self.start
        before = generators.get_states(candidates)
        self._batches = self._open()
        opened = generators.get_states(candidates)
        # A resumed pass drew its seed before it was saved. It draws again only if the generator is
        # restored afterwards, or if the next pass would otherwise think that it was just seeded.
        is_rewound = any(candidates.get(name) is seed_generator for name in start.generators)
        is_due = draws_seed and not start.is_mid_pass
        if is_due or is_rewound or generators.is_just_seeded(seed_generator):
            generators.draw_seed(seed_generator)
        seeded = generators.get_states(candidates)
        if self.standard:
            self._reached = self._latest = replace(self._latest, stop=start.offset)
        self.batch(0)
        after = generators.get_states(candidates)
        self.used_generators = {
            name: state
            for name, state in before.items()
            if state != opened[name] or seeded[name] != after[name]
        }
        while self._reached.stop < start.offset and self.batch(self._head):
            self.take(self._head)
        self._check_repeated()
        self.batch(self._head + start.ahead - 1)
        for number in [self._head + early for early in start.early]:
            if self.batch(number):
                self.take(number)
        self.taken = 0

    def _open(self) -> Iterator[Any]:
        start, sampler, batches = self.start, self._sampler, self._batch_sampler
        if self.standard is None:
            source: Iterable[Any] = batches if self.batched else sampler
            if not start.version_1_order:
                return iter(source)
            own = sampler.generator if type(sampler) is data.WeightedRandomSampler else None
            generator = own or torch.default_generator
            return orders.version_1_order(source, generator, start.seed, start.epoch)
        if start.version_1_order or isinstance(sampler, SetEpochMixin):
            epoch = start.epoch if start.sampler_epoch is None else start.sampler_epoch
            indices = orders.seeded_order(self.standard, start.seed, epoch, start.offset)
        else:
            indices = orders.own_order(sampler, self.standard, start.offset)
        return _grouped(indices, batches) if self.batched else indices

    def _draw(self) -> None:
        try:
            index = next(self._batches)
        except Exception as error:
            self._ended = True
            self._error = None if isinstance(error, StopIteration) else error
            return
        if self.batched and isinstance(index, Iterator):  # An iterator cannot be sent to a worker.
            index = list(index)
        rows = (length_of(index) or 0) if self.batched else 1
        latest = self._latest
        if self.standard:
            stop = latest.stop + rows * self.standard.world_size
            batch = SampledIndices(self._drawn, index, rows, latest.stop, stop, 0)
        else:
            keys = _as_bytes(index if self.batched else [index], self._length)
            first, checksum = latest.first + latest.rows, zlib.crc32(keys, latest.checksum)
            batch = SampledIndices(self._drawn, index, rows, first, latest.stop + 1, checksum)
        self._pending[self._drawn] = self._latest = batch
        self._drawn += 1

    def _check_repeated(self) -> None:
        if self.start.checksum not in (None, self._reached.checksum):
            warnings.warn(
                f"{type(self._sampler).__name__} has not repeated the order that it had when this "
                "state was saved, so the rest of this epoch may repeat and miss records. Make the "
                "sampler draw from a generator of its own, or from a seed and its epoch",
                stacklevel=2,
            )


def _grouped(indices: Iterator[Any], settings: Any) -> Iterator[list[Any]]:
    """Group indices as a BatchSampler does. Scripts change its `batch_size` while it runs."""
    while batch := list(itertools.islice(indices, settings.batch_size)):
        if settings.drop_last and len(batch) < settings.batch_size:
            return
        yield batch


def _as_bytes(keys: Any, length: int | None) -> bytes:
    """The keys as bytes for the checksum, unless those may differ from process to process."""
    try:
        array = np.asarray(keys)
    except (TypeError, ValueError, RuntimeError):
        return b""
    if array.dtype.kind in "iu":
        indices = array.astype("<i8")
        return (indices % length if length else indices).tobytes()
    return b"" if array.dtype.hasobject else array.tobytes()
