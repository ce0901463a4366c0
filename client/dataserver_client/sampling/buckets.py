"""Cuts an epoch into batches of one bucket each, and divides them between the ranks.

An epoch's batches do not depend on the number of ranks, and a state's offset counts the records of
the batches served so far. So a state is valid for any world size.
"""

import heapq
from typing import NamedTuple

import numpy as np

from dataserver_client.buckets import AspectBuckets, Buckets, LengthBuckets
from dataserver_client.common.hashing import BUCKETS, permuted
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import MAX_ROWS
from dataserver_client.sampling.base import BatchIndices, SamplerState
from dataserver_client.sampling.permutations import Sequential, Shuffled

# Records are shuffled together if they are at least this fraction of the bucket's longest.
_SHORTEST_SHARE = 0.9


class Bucket(NamedTuple):
    items: Indices  # places among the loader's records
    rows: int  # of a full batch


def fill_buckets(
    kind: Buckets, sizes: Array, batch_size: int | None, records: Indices
) -> list[Bucket]:
    """`sizes` has an aspect ratio or a length for each of `records`."""
    if isinstance(kind, LengthBuckets):
        lengths = np.ceil(sizes)
        for item in np.flatnonzero(lengths > kind.max_tokens)[:1]:
            raise UsageError(
                f"record {records[item]} has a length of {lengths[item]:,.0f}, so no batch of "
                f"max_tokens={kind.max_tokens:,} holds it. Raise that to {lengths.max():,.0f}, or "
                "leave such records out with `records`"
            )
        return _by_length(lengths.astype(np.int64), kind.max_tokens, batch_size or MAX_ROWS)
    assert isinstance(kind, AspectBuckets) and batch_size
    numbers = np.searchsorted(kind.boundaries, sizes, "right")
    groups = np.split(_stable_order(numbers), np.cumsum(np.bincount(numbers))[:-1])
    return [Bucket(items, batch_size) for items in groups if len(items)]


def _by_length(lengths: Indices, max_tokens: int, most_rows: int) -> list[Bucket]:
    """Every bucket but the last holds a whole number of full batches."""
    longest = int(lengths.max())
    items = _stable_order(longest - lengths)
    shortfalls = longest - lengths[items]
    buckets, start = [], 0
    while start < len(items):
        length = int(lengths[items[start]])
        rows = min(max_tokens // max(length, 1), most_rows)
        alike = int(shortfalls.searchsorted(longest - int(length * _SHORTEST_SHARE), "right"))
        stop = start + max((alike - start) // rows, 1) * rows
        buckets.append(Bucket(items[start:stop], rows))
        start = stop
    return buckets


def _stable_order(numbers: Indices) -> Indices:
    """NumPy sorts narrow integers in linear time."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")


class _EpochBatches(NamedTuple):
    epoch: int
    buckets: Indices  # of each batch
    firsts: Indices  # where each batch begins in its bucket's order
    bounds: Indices  # where each batch begins in the epoch, and where the last one ends


class BucketSampler:
    """A BatchSampler that plans an epoch with work for each batch, but none for each record.

    With `drop`, short batches are left out, and so is a last step that lacks a batch for some rank.
    Otherwise the epoch's last batches are split until every rank has one.
    """

    def __init__(
        self,
        buckets: list[Bucket],
        records: Indices,
        rank: int = 0,
        world_size: int = 1,
        shuffle_seed: int | None = None,
        drop: bool = False,
    ) -> None:
        self.batch_size = max(min(bucket.rows, len(bucket.items)) for bucket in buckets)
        self._records = records
        self._rank, self._world_size = rank, world_size
        self._seed, self._drop = shuffle_seed, drop
        self._items = [bucket.items for bucket in buckets]
        self._members = [records[items] for items in self._items]
        self._orders = [
            Sequential(len(items))
            if shuffle_seed is None
            else Shuffled(len(items), shuffle_seed, BUCKETS, number + 1)
            for number, items in enumerate(self._items)
        ]
        rows = [_batch_rows(bucket, drop) for bucket in buckets]
        self._rows = np.concatenate(rows)
        self._buckets = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        self._latest: list[_EpochBatches] = []

    def start(self, epoch: int) -> SamplerState:
        return SamplerState(epoch)

    def steps(self, state: SamplerState) -> int:
        ranks, total = self._world_size, int(self._rows.sum())
        if state.offset > total:
            raise UsageError(
                f"the state is at record {state.offset} of an epoch of {total}, so it is damaged. "
                f"Go on with set_epoch({state.epoch})"
            )
        left = len(self._rows) - (self._batch_at(state) if state.offset else 0)
        if self._drop:
            return left // ranks
        steps = -(-left // ranks)
        if total - state.offset < steps * ranks:
            raise UsageError(
                f"{total - state.offset} records in {left} batches cannot be split between {ranks} "
                'ranks so that each takes the same number of steps. Use last="drop", which leaves '
                "a few out, or larger batches"
            )
        return steps

    def step(self, state: SamplerState) -> tuple[BatchIndices, SamplerState]:
        batches, epoch = self._batches(state.epoch), state.epoch
        cuts, is_last = self._cuts(state)
        start, stop = cuts[self._rank : self._rank + 2]
        batch = self._batch_at(SamplerState(epoch, start))
        number = int(batches.buckets[batch])
        offsets = np.arange(start, stop) + (batches.firsts[batch] - batches.bounds[batch])
        places = self._orders[number].items(epoch, offsets)
        # A record's random draws then depend on neither the buckets nor the number of ranks.
        positions = self._items[number][places] + epoch * len(self._records)
        members = self._members[number]
        after = SamplerState(epoch + 1) if is_last else SamplerState(epoch, cuts[-1])
        return BatchIndices(members[places], positions, epoch, candidates=members), after

    def candidates(self) -> Indices:
        return self._records

    def _batch_at(self, state: SamplerState) -> int:
        return int(self._batches(state.epoch).bounds.searchsorted(state.offset, "right")) - 1

    def _cuts(self, state: SamplerState) -> tuple[list[int], bool]:
        """Return the bounds of the ranks' batches in this step, and whether the pass ends."""
        bounds, ranks = self._batches(state.epoch).bounds, self._world_size
        first, total = self._batch_at(state), int(bounds[-1])
        left = len(bounds) - 1 - first
        cuts = [state.offset, *bounds[first + 1 : first + 1 + ranks].tolist()]
        if self._drop:
            return cuts, left < 2 * ranks
        if left <= ranks:
            return _split_evenly(cuts, ranks), True
        # At least one record must remain for every batch that is still due.
        due = -(-left // ranks) * ranks
        return [min(cut, total - due + n) for n, cut in enumerate(cuts)], False

    def _batches(self, epoch: int) -> _EpochBatches:
        for known in self._latest:
            if known.epoch == epoch:
                return known
        visits = np.arange(len(self._rows))
        if self._seed is not None and len(visits):
            visits = permuted(visits, len(visits), self._seed, BUCKETS, 0, epoch)
        buckets, rows = self._buckets[visits], self._rows[visits]
        # A bucket's batches take its records in order, since a shuffle is fastest to read that way.
        together = np.argsort(buckets, kind="stable")
        before = np.cumsum(rows[together]) - rows[together]
        firsts = np.empty_like(before)
        firsts[together] = before - before[self._buckets.searchsorted(self._buckets)]
        made = _EpochBatches(epoch, buckets, firsts, np.concatenate([[0], np.cumsum(rows)]))
        self._latest = [*self._latest[-1:], made]  # Prefetching runs on into the next epoch.
        return made


def _batch_rows(bucket: Bucket, drop: bool) -> Indices:
    full, rest = divmod(len(bucket.items), bucket.rows)
    if drop or not rest:
        return np.full(full, bucket.rows, np.int64)
    return np.append(np.full(full, bucket.rows, np.int64), rest)


def _split_evenly(cuts: list[int], count: int) -> list[int]:
    """Add cuts until there are `count` pieces, always to the batch whose pieces are largest."""
    rows = np.diff(cuts).tolist()
    pieces = [1] * len(rows)
    largest = sorted((-float(size), number) for number, size in enumerate(rows))
    for _ in range(count - len(rows)):
        number = largest[0][1]
        pieces[number] += 1
        heapq.heapreplace(largest, (-rows[number] / pieces[number], number))
    spans = zip(cuts, rows, pieces, strict=False)
    return [*(at + size * n // parts for at, size, parts in spans for n in range(parts)), cuts[-1]]
