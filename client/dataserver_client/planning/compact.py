"""Makes tight clusters of equal size: from a few first guesses, neighbours swap points."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from dataserver_client.planning.cells import even_bounds, into_cells
from dataserver_client.planning.centres import nearest_centres, rounded_off
from dataserver_client.planning.draws import ANGLE, SWEEP, draws
from dataserver_client.planning.positions import Floats, Ints

# Changing any of these changes plans, and with them what a saved state replays.
MOST_ANGLES = 4
POINTS_OVER_ALL_ANGLES = 10_000
MOST_CLUSTERS_TO_ROUND = 256
TRIAL_SWEEPS = 5
FINAL_SWEEPS = 24


def compact_order(points: Ints, count: int, seed: int) -> Ints:
    """Order the points so that `even_bounds` cuts them into `count` tight clusters."""
    trials = [_Clusters(points, start, count) for start in _starts(points, count, seed)]
    for clusters in trials:
        clusters.tighten(TRIAL_SWEEPS, seed)
    best = max(trials, key=_Clusters.separation)
    best.tighten(FINAL_SWEEPS, seed)
    return best.order()


def _starts(points: Ints, count: int, seed: int) -> Iterator[Ints]:
    """Yield first guesses. Plain boxes suit clumps and lines; rounded ones suit even scans."""
    boxes = into_cells(points, count)
    yield boxes
    if count <= MOST_CLUSTERS_TO_ROUND:
        yield rounded_off(points, boxes, count)
        # Small scans have few, uneven local optima, and are cheap to try again.
        for angle in range(1, min(POINTS_OVER_ALL_ANGLES // len(boxes), MOST_ANGLES)):
            yield rounded_off(points, into_cells(_mirrored(points, seed, angle), count), count)


def _mirrored(points: Ints, seed: int, angle: int) -> Ints:
    """Reflect the points in a random plane, so that boxes are cut at another angle."""
    words = draws(len(points), seed, ANGLE, angle)
    normal = (words >> np.uint64(48)).astype(np.int64) * 2 - (2**16 - 1)  # odd, so never zero
    heights = (points * normal[:, None]).sum(axis=0) / (normal * normal).sum()
    mirrored: Ints = points - np.rint(2 * normal[:, None] * heights).astype(np.int64)
    return mirrored


class _Clusters:
    """A table with one row of point numbers per cluster. A smaller cluster has one gap."""

    def __init__(self, points: Ints, order: Ints, count: int) -> None:
        # The gap is a point at the origin, which adds nothing to a sum.
        self.gap = points.shape[1]
        self.points = np.pad(points, ((0, 0), (0, 1)))
        self.sizes = np.diff(even_bounds(self.gap, count))
        self.members = np.full((count, self.sizes[0]), self.gap, dtype=np.int64)
        self.members[np.arange(self.sizes[0]) < self.sizes[:, None]] = order
        self.sums = self.points[:, self.members].sum(axis=2)

    def order(self) -> Ints:
        """Return the point numbers cluster after cluster, largest first."""
        rows = self.members[np.argsort(-self.sizes, kind="stable")]
        order: Ints = rows[rows != self.gap]
        return order

    def separation(self) -> Fraction:
        """Return a constant minus the sum of squared distances to the cluster means, exactly."""
        squares = (self.sums.astype(object) ** 2).sum(axis=0)
        sizes = np.unique(self.sizes).tolist()
        return sum((Fraction(squares[self.sizes == n].sum(), n) for n in sizes), Fraction())

    def tighten(self, sweeps: int, seed: int) -> None:
        """Let neighbours swap points until nothing moves, at most `sweeps` times over."""
        unsettled = np.ones(len(self.sizes), dtype=bool)
        for sweep in range(sweeps):
            pairs = _neighbouring_pairs(self.sums / self.sizes)
            pairs = pairs[unsettled[pairs].any(axis=1)]
            pairs = pairs[np.argsort(draws(len(pairs), seed, SWEEP, sweep), kind="stable")]
            unsettled[:] = False
            for disjoint in _in_rounds(pairs, len(self.sizes)):
                unsettled[self._exchange(disjoint)] = True
            if not unsettled.any():
                return

    def _exchange(self, pairs: Ints) -> Ints:
        """Split each pair's points in the best way for its two means. Return the changed pairs."""
        width = self.members.shape[1]
        pooled = self.members[pairs].reshape(len(pairs), 2 * width)
        means = self.sums[:, pairs] / self.sizes[pairs]
        # How much nearer a point is to the second mean than to the first.
        pull = np.zeros(pooled.shape)
        for coordinates, mean in zip(self.points, means, strict=True):
            first, second = mean[:, :1], mean[:, 1:]
            pull += (coordinates[pooled] - (first + second) / 2) * (second - first)
        # A single gap gets no pull, so the odd point goes where it fits. Two gaps stay apart.
        rows, columns = np.nonzero(pooled == self.gap)
        both_small = (self.sizes[pairs[rows]] < width).all(axis=1)
        pull[rows, columns] = np.where(both_small, np.where(columns < width, -np.inf, np.inf), 0.0)

        changed = pull[:, :width].max(axis=1) > pull[:, width:].min(axis=1)
        pooled = pooled[changed]
        pairs = pairs.compress(changed, axis=0)
        to_first = _lowest(pull[changed], width)
        for clusters, chosen in ((pairs[:, 0], to_first), (pairs[:, 1], ~to_first)):
            members = pooled[chosen].reshape(len(pairs), width)
            self.members[clusters] = members
            self.sizes[clusters] = (members != self.gap).sum(axis=1)
            self.sums[:, clusters] = self.points.take(members, axis=1).sum(axis=2)
        return pairs


def _lowest(values: Floats, count: int) -> NDArray[np.bool_]:
    """Mark the `count` lowest values of each row; of equal ones, the earliest."""
    limit = np.partition(values, count - 1, axis=1)[:, count - 1 : count]
    below, tied = values < limit, values == limit
    room = count - below.sum(axis=1, keepdims=True)
    marked: NDArray[np.bool_] = below | (tied & (tied.cumsum(axis=1) <= room))
    return marked


def _neighbouring_pairs(means: Floats) -> Ints:
    """Pair each cluster with its nearest ones, each pair once."""
    count = means.shape[1]
    own, others = np.hsplit(nearest_centres(means), [1])
    ordered = np.sort(np.minimum(own, others) * count + np.maximum(own, others), axis=None)
    return np.stack(np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], count), axis=1)


def _in_rounds(pairs: Ints, count: int) -> Iterator[Ints]:
    """Yield every pair once, in rounds within which no cluster occurs twice."""
    while len(pairs):
        turns = np.arange(len(pairs))
        earliest = np.full(count, len(pairs))
        np.minimum.at(earliest, pairs.ravel(), turns.repeat(2))
        ready = (earliest[pairs[:, 0]] == turns) & (earliest[pairs[:, 1]] == turns)
        yield pairs[ready]
        pairs = pairs[~ready]
