"""What can be known about a DataLoader's sampler without running it."""

import numbers
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch.utils import data

from dataserver_client.common.checks import check_int
from dataserver_client.common.schema import Indices

_MAX_EPOCH = 1 << 31


class SetEpochMixin:
    """Gives `loader.sampler.set_epoch` to the samplers that a DataLoader makes for itself."""

    epoch = 0
    calls = 0
    batch_sampler_used: Any = None  # the user's, if the loader uses that and not this sampler

    def set_epoch(self, epoch: int) -> None:
        self.epoch = check_int("epoch", epoch, 0, _MAX_EPOCH)
        self.calls += 1
        # Scripts look here first for a `set_epoch`, so the call is passed on to their own sampler.
        for sampler in nested_samplers(self.batch_sampler_used):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                break


class SequentialSampler(SetEpochMixin, data.SequentialSampler):  # type: ignore[misc]
    pass


class RandomSampler(SetEpochMixin, data.RandomSampler):  # type: ignore[misc]
    pass


def with_set_epoch(sampler: Any) -> SetEpochMixin:
    if isinstance(sampler, data.RandomSampler):
        return RandomSampler(sampler.data_source, generator=sampler.generator)
    return SequentialSampler(sampler.data_source)


@dataclass(frozen=True)
class StandardSampler:
    """The settings of one of torch's own samplers. A position in its pass counts records."""

    indices: Indices | range  # the dataset's indices that it draws from
    count: int  # how many all ranks together draw in an epoch
    shuffle: bool | Literal["replacement"] = False
    rank: int = 0
    world_size: int = 1
    trims: bool = False  # it evens out the ranks by leaving records out, not by repeating some
    seed: int | None = None  # a DistributedSampler's

    def remaining(self, offset: int) -> int:
        """How many records each rank has left once all ranks together have taken `offset`."""
        left = max(self.count - offset, 0)
        return left // self.world_size if self.trims else -(-left // self.world_size)


def sampler_of(loader: Any) -> Any:
    """Return the object that decides the order. A plain BatchSampler only groups indices."""
    batches = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if type(batches) is data.BatchSampler else batches


def nested_samplers(sampler: Any) -> list[Any]:
    """The sampler, and those that it wraps, from the outside in."""
    found = [sampler]
    while len(found) < 4:
        inner = getattr(found[-1], "sampler", None), getattr(found[-1], "batch_sampler", None)
        if inner[0] is None and inner[1] is None:
            break
        found.append(inner[1] if inner[0] is None else inner[0])
    return found


def standard_sampler(loader: Any) -> StandardSampler | None:
    """The settings of one of torch's own samplers. None for any other, subclasses included."""
    sampler, length = sampler_of(loader), length_of(loader.dataset)
    kind = type(sampler)
    if sampler is loader.batch_sampler or not length:
        return None
    if kind is data.SubsetRandomSampler:
        indices = as_indices(sampler.indices, length)
        return None if indices is None else StandardSampler(indices, len(indices), True)
    if kind is data.DistributedSampler:
        count, shuffle = len(sampler.dataset), bool(sampler.shuffle)
        place = (sampler.rank, sampler.num_replicas, sampler.drop_last)
        found = StandardSampler(range(count), count, shuffle, *place, sampler.seed * shuffle)
        if sampler.num_samples != found.remaining(0):  # the script has edited it
            return None
    elif kind in (SequentialSampler, data.SequentialSampler):
        found = StandardSampler(range(len(sampler)), len(sampler))
    elif kind in (RandomSampler, data.RandomSampler):
        among = range(len(sampler.data_source))
        found = StandardSampler(
            among, sampler.num_samples, "replacement" if sampler.replacement else True
        )
    else:
        return None
    return found if 0 < len(found.indices) <= length else None


def announced_epoch(sampler: Any) -> tuple[int, int] | None:
    """The sampler's epoch, and how often it was set if that is known. None if it has none."""
    if isinstance(sampler, SetEpochMixin):
        return (sampler.epoch, sampler.calls) if sampler.calls else None
    holder = epoch_holder(sampler)
    return None if holder is None else (int(holder.epoch), 0)


def epoch_holder(sampler: Any) -> Any:
    for each in nested_samplers(sampler)[:2]:
        epoch = getattr(each, "epoch", None)
        if isinstance(epoch, numbers.Integral) and 0 <= int(epoch) < _MAX_EPOCH:
            return each
    return None


def length_of(dataset: Any) -> int | None:
    """Return the length, or None. torch needs none if the sampler gives the keys."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def as_indices(values: Any, length: int) -> Indices | None:
    """The values as an array, if they are one or more indices into a sequence of that length."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        return None
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        return None
    if array.min() < -length or array.max() >= length:
        return None
    return array.astype(np.int64) % length
