"""Where a record's output pixels come from, worked out for many rows before any pixel exists.

Crops and flips fold into the stage before them. A resize starts a new stage whenever folding it
would change a pixel, so the result is always that of applying the transforms one by one.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataserver_client.common.schema import Indices

_COARSEST_GRID = 16


class Padding(NamedTuple):
    mode: Any  # as numpy.pad names it
    fill: Any  # one value, or one a channel
    mask_fill: float
    clips: bool = False  # to the range of uint8, as Pillow does, where a built-in would refuse


@dataclass
class Stage:
    """Cut out `box`, resize it to `size`, cut out `window`, flip. One row a record, x before y."""

    box: Indices  # left, top, width, height
    size: Indices
    window: Indices  # it may reach outside only if there is `padding`
    flips: NDArray[np.bool_]
    interpolation: str | None = None  # None: no resize, and the box is the whole source
    padding: Padding | None = None
    moved: bool = False
    flipped: bool = False
    source: tuple[str, ...] = ()  # the torchvision step that the resize was translated from
    like_pillow: bool = False  # the resize goes vertically first where Pillow's does


def columns(rows: int, count: int) -> Indices:
    """Zeros, stored column by column: NumPy is slow along an axis as short as these rows."""
    return np.zeros((count, rows), np.int64).T


def _whole(sizes: Indices) -> Indices:
    boxes = columns(len(sizes), 4)
    boxes[:, 2:] = sizes
    return boxes


def _identity(sizes: Indices) -> Stage:
    whole = _whole(sizes)
    return Stage(whole, sizes, whole, np.zeros((len(sizes), 2), bool))


class Geometry:
    """Of a record's first image. `grid` keeps corners on whole pixels of its smaller partners."""

    def __init__(self, sizes: Indices, grid: Indices | None = None) -> None:
        self.stages = [_identity(sizes)]
        self.grid = grid

    @property
    def sizes(self) -> Indices:
        return self.stages[-1].window[:, 2:]

    def crop(self, corners: Indices, sizes: Indices, padding: Padding | None = None) -> None:
        stage = self.stages[-1]
        if padding and (stage.moved or stage.flipped or stage.interpolation):
            stage = self._next_stage()
        if self.grid is not None:
            corners = corners - corners % self.grid
        if stage.flipped:
            corners = np.where(stage.flips, self.sizes - corners - sizes, corners)
        window = np.empty_like(stage.window)
        window[:, :2], window[:, 2:] = stage.window[:, :2] + corners, sizes
        stage.window, stage.moved, stage.padding = window, True, padding or stage.padding

    def resize(self, sizes: Indices, interpolation: str, source: tuple[str, ...] = ()) -> None:
        stage = self.stages[-1]
        if stage.interpolation or stage.flipped or stage.padding:
            stage = self._next_stage()
        stage.box, stage.interpolation, stage.source = stage.window, interpolation, source
        stage.window = np.zeros_like(stage.box)
        stage.window[:, 2:] = sizes
        stage.size = stage.window[:, 2:]

    def flip(self, axis: int, chosen: NDArray[np.bool_]) -> None:
        stage = self.stages[-1]
        stage.flips[:, axis] ^= chosen
        stage.flipped = True

    def _next_stage(self) -> Stage:
        self.stages.append(_identity(self.sizes))
        return self.stages[-1]


def is_scaled(size: tuple[int, int], other: tuple[int, int]) -> bool:
    """Whether one size is the other times a whole number, which may be 1."""
    small, large = sorted((size, other))
    factor = large[0] // max(small[0], 1)
    return large == (small[0] * factor, small[1] * factor)


def _multiples(sizes: Indices, others: Indices) -> NDArray[np.bool_]:
    """For each row, whether one size is the other times a small whole number."""
    large, small = np.maximum(sizes, others), np.minimum(sizes, others)
    factors, left_over = np.divmod(large, small)
    alike = (sizes[:, 0] * others[:, 1] == sizes[:, 1] * others[:, 0]) & ~left_over.any(axis=1)
    multiples: NDArray[np.bool_] = alike & (factors[:, 0] <= _COARSEST_GRID)
    return multiples


def common_grid(sizes: Indices, partners: list[Indices]) -> Indices | None:
    grid = np.ones_like(sizes)
    for partner in partners:
        factors = np.where(_multiples(sizes, partner)[:, None], sizes // partner, 1)
        grid = np.lcm(grid, np.maximum(factors, 1))
    return grid if (grid > 1).any() else None


def for_partner(stages: list[Stage], first: Indices, sizes: Indices) -> list[Stage]:
    """The same moves for another image of the record, of `sizes` where the first has `first`.

    A low- or high-resolution partner keeps its factor through a resize. Any other is resized to
    the same size as the first image.
    """
    if np.array_equal(first, sizes):
        return stages
    keeps_factor = _multiples(first, sizes)[:, None]
    factors = sizes / first
    scaled = []
    for stage in stages:
        if stage.interpolation is None:
            box, size = _whole(sizes), sizes
        else:
            box = _scaled(stage.box, factors, sizes)
            factors = np.where(keeps_factor, factors, 1.0)
            size = np.maximum(np.rint(stage.size * factors).astype(np.int64), 1)
        window = _scaled(stage.window, factors, None if stage.padding else size)
        scaled.append(replace(stage, box=box, size=size, window=window))
        sizes = window[:, 2:]
    return scaled


def _scaled(boxes: Indices, factors: NDArray[np.float64], within: Indices | None) -> Indices:
    scaled: Indices = np.rint(boxes * np.tile(factors, 2)).astype(np.int64)
    scaled[:, 2:] = np.clip(scaled[:, 2:], 1, within)
    if within is not None:
        scaled[:, :2] = np.clip(scaled[:, :2], 0, within - scaled[:, 2:])
    return scaled
