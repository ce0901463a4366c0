"""A mix of several sources in set proportions."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from dataserver_client.common.hashing import key_of
from dataserver_client.common.schema import Indices
from dataserver_client.sampling.permutations import Permutation, items_at

_STRIDES_TRIED = 256
_WORLD_SIZES = (*range(1, 9), 16, 32, 64)
_LONGEST_GAP = 1 << 16


class Weighted:
    """Draws from parts that lie end to end, each at its own rate and in its own order.

    A part goes through all of its items before it repeats any, across epochs too. Each part owns
    an arc of a circle of `length` points, and an epoch visits every point in strides of about the
    golden angle. So the shares are exact over an epoch, and close in any batch and on any rank,
    where plain alternation would give each rank one source. `keys` vary the starting point.
    """

    def __init__(
        self, parts: Sequence[Permutation], weights: Sequence[float], length: int, *keys: int
    ) -> None:
        self.length = length
        self._parts = parts
        self._keys = keys
        self._firsts = list(itertools.accumulate((part.length for part in parts), initial=0))
        sums = list(itertools.accumulate(map(Fraction, weights), initial=Fraction(0)))
        self._bounds = [round(total / sums[-1] * length) for total in sums]
        self._stride = _even_stride(length)

    def items(self, epoch: int, offsets: Indices) -> Indices:
        gaps = np.flatnonzero(np.diff(offsets) > _LONGEST_GAP) + 1
        return np.concatenate([self._near(epoch, near) for near in np.split(offsets, gaps)])

    def soon(self, epoch: int, start: int, stop: int, cold: bool = False) -> Indices | None:
        named = []
        spans = zip(self._drawn(epoch, start), self._drawn(epoch, stop), strict=True)
        for number, (part, (before, after)) in enumerate(zip(self._parts, spans, strict=True)):
            if self._bounds[number] < self._bounds[number + 1]:
                own_epoch, offset = divmod(before, part.length)
                items = part.soon(own_epoch, offset, offset + after - before, cold)
                if items is not None:
                    named.append(items + self._firsts[number])
        return np.concatenate(named) if named else None

    def _near(self, epoch: int, offsets: Indices) -> Indices:
        start = int(offsets[0])
        wanted = offsets - start
        points = np.arange(wanted[-1] + 1) * self._stride + self._point(epoch, start)
        owners = np.searchsorted(self._bounds, points % self.length, "right") - 1
        items = np.empty_like(offsets)
        for number, before in enumerate(self._drawn(epoch, start)):
            owned = owners == number
            rows = owned[wanted]
            if rows.any():
                turns = np.cumsum(owned)[wanted[rows]] + (before - 1)
                items[rows] = items_at(self._parts[number], turns) + self._firsts[number]
        return items

    def _point(self, epoch: int, offset: int) -> int:
        first = key_of(*self._keys, epoch) if self._keys else 0
        return (first + offset * self._stride) % self.length

    def _drawn(self, epoch: int, offset: int) -> list[int]:
        """How many items each part has given before this offset, earlier epochs included."""
        epoch, offset = divmod(epoch * self.length + offset, self.length)
        first = self._point(epoch, 0) + self.length
        # For each bound, the points visited below it, less a number that is the same for all.
        below = [
            epoch * bound - _floor_sum(offset, self._stride, first - bound, self.length)
            for bound in self._bounds
        ]
        return [upper - lower for lower, upper in itertools.pairwise(below)]


def _floor_sum(count: int, step: int, first: int, divisor: int) -> int:
    """The sum of (first + i * step) // divisor for i below `count`, in Euclid's few steps."""
    total = 0
    while count:
        total += count * (count - 1) // 2 * (step // divisor) + count * (first // divisor)
        step %= divisor
        count, first = divmod(step * count + first % divisor, divisor)
        step, divisor = divisor, step
    return total


def _even_stride(length: int) -> int:
    """Near length / 1.618, visiting every point, and evenly for each rank of a usual job."""
    golden = (math.isqrt(5 * length * length) - length) // 2
    coprime = (stride for stride in itertools.count(golden) if math.gcd(stride, length) == 1)
    return min(
        itertools.islice(coprime, _STRIDES_TRIED),
        key=lambda stride: sum(_unevenness(stride * ranks, length) for ranks in _WORLD_SIZES),
    )


def _unevenness(stride: int, length: int) -> int:
    """The sum of the terms of a continued fraction bounds how far a count strays from its share."""
    total, stride = 0, stride % length
    while stride:
        total += length // stride
        length, stride = stride, length % stride
    return total
