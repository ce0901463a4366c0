"""Gives the indices that a standard sampler has left from an offset. Saved states replay them."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import torch
from dataserver_client.common.hashing import ORDER, hashed, key_of
from dataserver_client.common.schema import Indices
from dataserver_client.sampling.permutations import Sequential, Shuffled, items_at
from dataserver_client.torch.samplers import StandardSampler

_CHUNK = 4096


def own_order(sampler: Any, standard: StandardSampler, offset: int) -> Iterator[Any]:
    """Return the indices that the user's sampler itself gives."""
    if not offset or standard.seed is None:
        return itertools.islice(sampler, offset, None)
    # A DistributedSampler's permutation is the same for any number of ranks, so the rest of it
    # can be shared out again between however many there are now.
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = standard.count
    return _share(np.fromiter(whole, np.int64).__getitem__, standard, offset)


def seeded_order(standard: StandardSampler, seed: int, epoch: int, offset: int) -> Iterator[int]:
    """An order that follows from the seed and the epoch alone.

    It serves `shuffle=True`, and every standard sampler of a run that began with a version 1 state.
    """
    length = len(standard.indices)
    order = Shuffled(length, seed, ORDER, 0) if standard.shuffle is True else Sequential(length)
    rounds = -(-standard.count // length)  # more samples than records take several shuffles

    def indices_at(offsets: Indices) -> Indices:
        places = epoch * rounds * length + offsets
        if standard.shuffle == "replacement":
            items = (hashed(places, seed, ORDER) % np.uint64(length)).astype(np.int64)
        else:
            items = items_at(order, places)
        return items if isinstance(standard.indices, range) else standard.indices[items]

    return _share(indices_at, standard, offset)


def version_1_order(source: Any, generator: Any, seed: int, epoch: int) -> Iterator[Any]:
    """Run any other sampler as version 1 did, with its torch generator seeded for the epoch."""
    own = torch.Generator().manual_seed(key_of(seed, ORDER, epoch)).get_state()
    batches = None
    while True:
        outside = generator.get_state()
        generator.set_state(own)
        try:
            batches = iter(source) if batches is None else batches
            batch = next(batches)
        except StopIteration:
            return
        finally:
            own = generator.get_state()
            generator.set_state(outside)
        yield batch


def _share(
    indices_at: Callable[[Indices], Indices], standard: StandardSampler, offset: int
) -> Iterator[int]:
    """Return this rank's indices. Offsets beyond the end wrap round, which is how torch pads."""
    ranks = standard.world_size
    stop = offset + standard.remaining(offset) * ranks

    def chunk(start: int) -> Any:
        offsets = np.arange(start + standard.rank, min(start + _CHUNK * ranks, stop), ranks)
        return indices_at(offsets % standard.count).tolist()

    return itertools.chain.from_iterable(map(chunk, range(offset, stop, _CHUNK * ranks)))
