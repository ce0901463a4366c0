"""Runs neighbouring geometric ops as one step, which moves all the fields of a record alike."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataserver.ops.base import (
    Draws,
    RowBatch,
    sizes_of,
    title_of,
)
from dataserver.ops.coordinates import (
    canvas_sizes,
    find_coordinates,
    refuse_plain,
    values_of,
)
from dataserver.ops.geometry import GeometricOp, Geometry, Stage, whole_boxes
from dataserver.ops.move_coordinates import move_tv_tensors
from dataserver.ops.render import render
from dataserver.usercode.columns import column_of
from dataserver_client.common.schema import SPATIAL_KINDS, Indices
from dataserver_client.usercode.nesting import place_of

_COARSEST_GRID = 16


class FusedGeometry:
    """Runs neighbouring geometric ops on one Geometry, and then renders each column once."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self._ops: Sequence[GeometricOp] = ops

    def run(self, rows: RowBatch, draws: Draws) -> None:
        for name, stages in self.stages(rows, draws, self._coordinates(rows)).items():
            column = rows.columns[name]
            if rows.kinds[name] == "array":
                values = move_tv_tensors(values_of(column), stages)
                rows.columns[name] = column_of(place_of(name).links, values)[1]
                continue
            is_mask, traits = rows.kinds[name] == "mask", rows.traits.get(name, ())
            allocate = functools.partial(rows.allocate, name)
            rows.columns[name] = render(column, stages, allocate, rows.clock, is_mask, traits)
            if traits and any(stage.interpolation and not stage.source for stage in stages):
                # A built-in resize turns a black-and-white image into a grey one.
                rows.traits[name] = [x._replace(form="L") if x.mode == "1" else x for x in traits]

    def _coordinates(self, rows: RowBatch) -> list[str]:
        """The columns of boxes and keypoints. Raises UsageError if an op cannot move them."""
        if not rows.outside and not rows.has_arrays():
            return []
        found = find_coordinates(rows)
        typed = list(filter(rows.keeps, found.typed))
        for op in self._ops:
            refuse_plain(found, op.name)
            if typed:
                op.check_moves(title_of(typed[0]))
        return typed

    def stages(
        self, rows: RowBatch, draws: Draws, coordinates: Sequence[str] = ()
    ) -> Mapping[str, list[Stage]]:
        """How each image and mask moves, and each of the columns named in `coordinates`."""
        sizes = {name: sizes_of(rows.columns[name]) for name in rows.named(*SPATIAL_KINDS)}
        if not sizes:
            return {}
        for name in coordinates:
            sizes[name] = canvas_sizes(values_of(rows.columns[name]))
        first, *others = sizes.values()
        geometry = Geometry(first, _common_grid(first, others) if others else None)
        for op in self._ops:
            op.apply(op.sample_params(draws.of(op), geometry.sizes), geometry)
        for stage in geometry.stages:
            stage.like_pillow = rows.like_pillow
        return {
            name: geometry.stages if own is first else _scaled_stages(geometry.stages, first, own)
            for name, own in sizes.items()
        }


def _multiples(sizes: Indices, others: Indices) -> NDArray[np.bool_]:
    """For each row, whether one size is the other times a small whole number."""
    large, small = np.maximum(sizes, others), np.minimum(sizes, others)
    factors, left_over = np.divmod(large, small)
    alike = (sizes[:, 0] * others[:, 1] == sizes[:, 1] * others[:, 0]) & ~left_over.any(axis=1)
    multiples: NDArray[np.bool_] = alike & (factors[:, 0] <= _COARSEST_GRID)
    return multiples


def _common_grid(sizes: Indices, others: list[Indices]) -> Indices | None:
    """The step in pixels that is a whole number of pixels in the other images too, if not 1."""
    grid = np.ones_like(sizes)
    for other in others:
        factors = np.where(_multiples(sizes, other)[:, None], sizes // other, 1)
        grid = np.lcm(grid, np.maximum(factors, 1))
    return grid if (grid > 1).any() else None


def _scaled_stages(stages: list[Stage], first: Indices, sizes: Indices) -> list[Stage]:
    """Scale the stages of a record's first image, of size `first`, for one of size `sizes`.

    An image whose size is a whole factor from the first keeps that factor through a resize. Any
    other is resized to the same size as the first image.
    """
    if np.array_equal(first, sizes):
        return stages
    keeps_factor = _multiples(first, sizes)[:, None]
    factors = sizes / first
    scaled = []
    for stage in stages:
        if stage.interpolation is None:
            box, size = whole_boxes(sizes), sizes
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
