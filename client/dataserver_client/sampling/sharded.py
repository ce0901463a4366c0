"""Shards an epoch's order over the ranks, batch by batch."""

import functools
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from dataserver_client.common.schema import Indices
from dataserver_client.errors import UsageError
from dataserver_client.sampling.base import BatchIndices, SamplerState
from dataserver_client.sampling.permutations import Permutation, items_at

Last: TypeAlias = Literal["even", "drop", "pad", "wrap"]


@dataclass(eq=False)
class ShardedBatchSampler:
    """Each step takes the next run of positions. Rank r gets every world_size-th one, from r."""

    order: Permutation
    records: Indices | range  # what the order's items stand for
    batch_size: int
    rank: int = 0
    world_size: int = 1
    last: Last = "even"
    # This is where the latest step ended. It affects only `soon`, since nothing has been read ahead
    # after a jump.
    _expected: SamplerState | None = field(default=None, init=False, repr=False)

    def start(self, epoch: int) -> SamplerState:
        overrun = -self.order.length % self._full if self.last == "wrap" else 0
        return SamplerState(epoch, 0, epoch * overrun)

    def steps(self, state: SamplerState) -> int:
        remaining = self.order.length - state.offset
        if remaining < 0:
            raise UsageError(
                f"the state is at record {state.offset} of an epoch of {self.order.length}, so it "
                f"is damaged. Go on with set_epoch({state.epoch})"
            )
        if self.last == "drop":
            return remaining // self._full
        steps = -(-remaining // self._full)
        if self.last == "even" and remaining < steps * self.world_size:
            raise UsageError(
                f"{remaining} records cannot be split between {self.world_size} ranks in batches "
                f"of at most {self.batch_size} so that each takes the same number of steps. Use "
                'last="pad" (repeats a few), "drop" (leaves a few out) or "wrap" (continues into '
                "the next epoch)"
            )
        return steps

    def step(self, state: SamplerState, count: int = 1) -> tuple[BatchIndices, SamplerState]:
        """Return one step, or `count` steps joined into one, in which case all must be full."""
        length, wraps = self.order.length, self.last == "wrap"
        epoch, start, carry = state
        if not wraps and not start:
            # A carry that was saved under "wrap" would make every later pass span two shuffles.
            carry = 0
        base, stop = epoch * length + carry, start + count * self._taken(length - start)
        offsets = np.arange(start + self.rank, stop, self.world_size)
        repeats = 0
        if self.last == "pad" and stop > length:
            repeats = int(np.count_nonzero(offsets >= length))
            offsets %= length
        positions = offsets + base
        if stop <= length and not carry:
            items = self.order.items(epoch, offsets)
        else:
            items = items_at(self.order, positions)
        if length - stop >= (self._full if self.last == "drop" else 1):
            after = SamplerState(epoch, stop, carry)
        else:
            after = SamplerState(epoch + 1, 0, carry + stop - length if wraps else 0)
            stop = stop if wraps else length
        order_epoch, first = divmod(base + start, length)
        soon = self.order.soon(order_epoch, first, first + stop - start, state != self._expected)
        self._expected = after
        hint = None if soon is None else self._records(soon)
        return BatchIndices(self._records(items), positions, epoch, hint, repeats), after

    def candidates(self) -> Indices | range:
        return self.records

    @functools.cached_property
    def _full(self) -> int:
        return self.batch_size * self.world_size

    def _taken(self, remaining: int) -> int:
        """How many positions a step covers. It depends on the remainder alone."""
        ranks = self.world_size
        if self.last == "even" and self._full < remaining < self._full + ranks:
            # The last step would leave a rank empty, so the last two share their records.
            return remaining // (2 * ranks) * ranks
        if remaining >= self._full or self.last == "wrap":
            return self._full
        return remaining + (-remaining % ranks if self.last == "pad" else 0)

    def _records(self, items: Indices) -> Indices:
        if isinstance(self.records, range):
            return items * self.records.step + self.records.start
        return self.records[items]
