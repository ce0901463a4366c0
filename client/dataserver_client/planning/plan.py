"""Stripes, and the rules that every way of clustering them shares."""

import math
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from dataserver_client.errors import UsageError, unknown_name
from dataserver_client.planning.cells import even_bounds
from dataserver_client.planning.compact import compact_order
from dataserver_client.planning.draws import SPLIT, draws
from dataserver_client.planning.positions import Ints, checked_positions, on_grid
from dataserver_client.planning.spread import spread_order

METHODS = ("compact", "spread", "stripes", "random")


@dataclass(frozen=True, eq=False)
class Plan:
    """One rank's records and batches."""

    order: Ints
    """Original record numbers, batch after batch, ascending within a batch."""
    ranges: list[range]
    """One range per batch, into `order`. Sizes differ by at most one, and the largest is first."""
    stripe_start: float
    """The stripe's lowest coordinate along the axis, or NaN if the stripe is empty."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        return (
            self.ranges == other.ranges
            and np.array_equal(self.order, other.order)
            and np.array_equal(self.stripe_start, other.stripe_start, equal_nan=True)
        )


def plan_batches(
    positions: ArrayLike,
    world_size: int = 1,
    count: int = 1,
    method: str = "compact",
    axis: int = 0,
    seed: int = 0,
) -> list[Plan]:
    """Cut positions into one stripe per rank along `axis`, and each stripe into `count` batches.

    `positions` has one row, or one number, per record. `method` is "compact" (tight clusters),
    "spread" (each batch resembles the stripe), "stripes" (thinner stripes along `axis`) or
    "random". Only "compact" and "random" use `seed`.

    Every record is in exactly one batch. Stripes, and the batches of a stripe, differ in size by
    at most one and come largest first; they are empty where there are too few records. The same
    arguments give the same plans on any machine.
    """
    planner = _Planner(positions, world_size, count, method, axis, seed)
    return [planner.plan(rank) for rank in range(world_size)]


def plan_rank(
    positions: ArrayLike,
    rank: int,
    world_size: int = 1,
    count: int = 1,
    method: str = "compact",
    axis: int = 0,
    seed: int = 0,
) -> Plan:
    """Return `plan_batches(...)[rank]`, clustering only that rank's stripe."""
    planner = _Planner(positions, world_size, count, method, axis, seed)
    return planner.plan(_integer("rank", rank, 0, world_size - 1))


class _Planner:
    """Checked arguments and the stripes that they give."""

    def __init__(
        self, positions: ArrayLike, world_size: int, count: int, method: str, axis: int, seed: int
    ) -> None:
        if method not in METHODS:
            raise UsageError(unknown_name("method", method, METHODS))
        self.method = method
        self.count = _integer("count", count, 1)
        self.seed = _integer("seed", seed)
        self.positions = checked_positions(positions)
        total, dimensions = self.positions.shape
        self.stripe_bounds = even_bounds(total, _integer("world_size", world_size, 1))
        # An empty list does not say how many dimensions it has.
        last_axis = dimensions - 1 if total else math.inf
        axis = _integer("axis", axis, -last_axis - 1, last_axis)
        self.coordinates = self.positions[:, axis % dimensions]
        self.along_axis = np.argsort(self.coordinates, kind="stable").astype(np.int64)

    def plan(self, rank: int) -> Plan:
        stripe = self.along_axis[self.stripe_bounds[rank] : self.stripe_bounds[rank + 1]]
        bounds = even_bounds(len(stripe), self.count)
        order = np.sort(stripe)
        if 1 < self.count < len(stripe):
            order = self._clustered(stripe)
            batch = np.repeat(np.arange(self.count), np.diff(bounds))
            order = order[np.lexsort((order, batch))]
        ranges = [range(start, stop) for start, stop in pairwise(bounds.tolist())]
        return Plan(order, ranges, float(self.coordinates[stripe[0]]) if len(stripe) else math.nan)

    def _clustered(self, stripe: Ints) -> Ints:
        """Reorder a stripe, which is sorted along the axis, so that even runs are its batches."""
        if self.method == "stripes":
            return stripe
        if self.method == "random":
            # The key includes a record of the stripe, so that each rank gets a different split.
            words = draws(len(stripe), self.seed, SPLIT, int(stripe[0]))
            return stripe[np.argsort(words, kind="stable")]
        points = on_grid(self.positions[stripe])
        if self.method == "spread":
            return stripe[spread_order(points, self.count)]
        return stripe[compact_order(points, self.count, self.seed)]


def _integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise UsageError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UsageError(f"{name} must be {allowed}, not {value}")
    return int(value)
