"""torch's standard samplers as schedules of our own. Saved states replay these orders."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch.utils import data

from dataserver_client import states
from dataserver_client.checks import whole
from dataserver_client.courses.base import Course, Setup
from dataserver_client.hashing import ORDER, hashed
from dataserver_client.schedules.base import Schedule, State, Step
from dataserver_client.schedules.orders import Order, Sequential, Shuffled, items_at
from dataserver_client.schema import Indices


class Announcing:
    """Gives `loader.sampler.set_epoch` to the samplers that a DataLoader makes for itself."""

    epoch = 0
    calls = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = whole("epoch", epoch, 0, 1 << 31)
        self.calls += 1


class SequentialSampler(Announcing, data.SequentialSampler):  # type: ignore[misc]
    pass


class RandomSampler(Announcing, data.RandomSampler):  # type: ignore[misc]
    pass


def announcing(sampler: Any) -> Announcing:
    if isinstance(sampler, data.RandomSampler):
        return RandomSampler(sampler.data_source, generator=sampler.generator)
    return SequentialSampler(sampler.data_source)


@dataclass(frozen=True)
class Sampling:
    """All that a standard sampler and its batching say."""

    batch_size: int
    drop_last: bool
    indices: Indices | range  # into the dataset
    count: int  # drawn in an epoch, by all ranks together
    shuffle: bool | Literal["replacement"] = False
    rank: int = 0
    world_size: int = 1
    trims: bool = False  # evens out the ranks by leaving records out, not by repeating some
    seed: int | None = None  # None: torch's generator decides


def sampler_of(loader: Any) -> Any:
    """The object that decides the order: a plain BatchSampler only groups its sampler's."""
    batches = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if type(batches) is data.BatchSampler else batches


def sampling_of(loader: Any) -> Sampling | None:
    """None for a sampler that must be run. That includes subclasses, which may do anything."""
    sampler, batches = sampler_of(loader), loader.batch_sampler
    if sampler is batches:
        return None
    sizes: tuple[int, bool] = (1, False)
    if batches is not None:
        sizes = (batches.batch_size, batches.drop_last)
    kind, length = type(sampler), len(loader.dataset)
    if kind is data.SubsetRandomSampler:
        indices = as_indices(sampler.indices, length)
        return None if indices is None else Sampling(*sizes, indices, len(indices), True)
    if kind is data.DistributedSampler:
        count, shuffle = len(sampler.dataset), bool(sampler.shuffle)
        place = (sampler.rank, sampler.num_replicas, sampler.drop_last)
        found = Sampling(*sizes, range(count), count, shuffle, *place, sampler.seed * shuffle)
        if sampler.num_samples != _share(count, found):  # it has been edited
            return None
    elif kind in (SequentialSampler, data.SequentialSampler):
        found = Sampling(*sizes, range(len(sampler)), len(sampler))
    elif kind in (RandomSampler, data.RandomSampler):
        among = range(len(sampler.data_source))
        found = Sampling(
            *sizes, among, len(sampler), "replacement" if sampler.replacement else True
        )
    else:
        return None
    return found if 0 < len(found.indices) <= length else None


def as_indices(values: Any, length: int) -> Indices | None:
    """None unless these are one or more indices into a sequence of that length."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        return None
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        return None
    if array.min() < -length or array.max() >= length:
        return None
    return array.astype(np.int64) % length


def _share(remaining: int, sampling: Sampling) -> int:
    ranks = sampling.world_size
    return remaining // ranks if sampling.trims else -(-remaining // ranks)


@dataclass(eq=False)
class Sampled(Course):
    sampling: Sampling
    records: Indices | None  # for each index of the dataset, where the two differ
    # A DistributedSampler that is told of no new epoch repeats its order, with new augmentations.
    held_epoch: int | None = field(default=None, init=False)

    def schedule(self, setup: Setup) -> Schedule:
        length = len(self.sampling.indices)
        shuffled = self.sampling.shuffle is True
        order = Shuffled(length, setup.seed, ORDER, 0) if shuffled else Sequential(length)
        return _Padded(self, order, setup.seed)

    def order(self, setup: Setup) -> dict[str, Any]:
        sampling = self.sampling
        chosen = sampling.indices if self.records is None else self.records[sampling.indices]
        return {
            "shuffle": sampling.shuffle,
            "records": states.digest(chosen),
            "num_samples": sampling.count,
        }


@dataclass(eq=False)
class _Padded:
    """Evens out the ranks first and makes batches second, as torch does."""

    course: Sampled
    order: Order
    seed: int

    def start(self, epoch: int) -> State:
        return State(epoch)

    def steps(self, state: State) -> int:
        sampling = self.course.sampling
        full, rest = divmod(self._left(state), sampling.batch_size)
        return full + bool(rest and not sampling.drop_last)

    def step(self, state: State) -> tuple[Step, State]:
        sampling = self.course.sampling
        ranks = sampling.world_size
        stop = state.offset + min(sampling.batch_size, self._left(state)) * ranks
        offsets = np.arange(state.offset + sampling.rank, stop, ranks) % sampling.count
        positions = state.epoch * sampling.count + offsets
        after = State(state.epoch, stop)
        step = Step(self._records(state.epoch, offsets), positions, state.epoch)
        return step, after if self.steps(after) else State(state.epoch + 1)

    def candidates(self) -> Indices | range:
        return range(0)  # a bad record always raises

    def _left(self, state: State) -> int:
        sampling = self.course.sampling
        return _share(max(sampling.count - state.offset, 0), sampling)

    def _records(self, epoch: int, offsets: Indices) -> Indices:
        course, length = self.course, self.order.length
        sampling = course.sampling
        epoch = epoch if course.held_epoch is None else course.held_epoch
        rounds = -(-sampling.count // length)  # more samples than records take several shuffles
        places = epoch * rounds * length + offsets
        if sampling.shuffle == "replacement":
            items = (hashed(places, self.seed, ORDER) % np.uint64(length)).astype(np.int64)
        else:
            items = items_at(self.order, places)
        indices = items if isinstance(sampling.indices, range) else sampling.indices[items]
        return indices if course.records is None else course.records[indices]
