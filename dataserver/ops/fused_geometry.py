"""Runs neighbouring geometric ops as one step, which moves all the fields of a record alike."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataserver.ops.base import Draws
from dataserver.ops.class_masks import widen_class_mask
from dataserver.ops.column_names import title_of
from dataserver.ops.coordinates import (
    canvas_of,
    canvas_sizes,
    find_coordinates,
    is_plain_array,
    like,
    plain_coordinates,
    put_objects,
    refuse_plain,
    values_of,
)
from dataserver.ops.geometry import AffineStage, AnyStage, GeometricOp, Geometry, Stage, whole_boxes
from dataserver.ops.move_coordinates import move_arrays, move_tv_tensors
from dataserver.ops.originals import OriginalSteps
from dataserver.ops.render import render
from dataserver.ops.rows import RowBatch, images_of, sizes_of
from dataserver_client.common.schema import SPATIAL_KINDS, Indices

_COARSEST_GRID = 16
_ALL = slice(None)

# Each piece is a slice of a column's rows, with the stages for those rows.
_Pieces: TypeAlias = list[tuple[slice, list[AnyStage]]]


class FusedGeometry:
    """Runs neighbouring geometric ops on one Geometry, and then renders each column once."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self._ops: Sequence[GeometricOp] = ops
        self._originals = OriginalSteps(ops, FusedGeometry)

    def run(self, rows: RowBatch, draws: Draws) -> None:
        if self._originals.ran(rows, draws):
            return
        typed, plain = self._coordinates(rows)
        if rows.roles:
            self._widen_class_masks(rows)
        for name, pieces in self._pieces(rows, draws, typed, plain).items():
            if name in typed:
                values = values_of(rows.columns[name])
                put_objects(
                    rows, name, [x for n, s in pieces for x in move_tv_tensors(values[n], s)]
                )
            elif name in plain:
                _move_plain(rows, name, pieces)
            else:
                _render_column(rows, name, pieces)

    def _coordinates(self, rows: RowBatch) -> tuple[list[str], list[str]]:
        """The columns of tv_tensors, and of plain arrays. Raises UsageError if one cannot move."""
        if not rows.outside and not rows.has_arrays():
            return [], []
        found = find_coordinates(rows)
        # Plain arrays move even if this loader leaves them out, since the cache may keep them.
        plain = [name for name in found.typed if is_plain_array(rows, name)]
        kept = list(filter(rows.keeps, found.typed))
        for op in self._ops:
            refuse_plain(found, op.name)
            for name in kept:
                op.check_moves(title_of(name), name not in plain)
        return [name for name in kept if name not in plain], plain

    def _widen_class_masks(self, rows: RowBatch) -> None:
        if any(op.padding and not 0 <= op.padding.mask_fill <= 255 for op in self._ops):
            for name in rows.named("mask"):
                if rows.role_of(name) == "class_mask":
                    widen_class_mask(rows, name)

    def stages(self, rows: RowBatch, draws: Draws) -> list[list[AnyStage]]:
        """The stages of each image and mask."""
        return [each for pieces in self._pieces(rows, draws, (), ()).values() for _, each in pieces]

    def _pieces(
        self, rows: RowBatch, draws: Draws, typed: Sequence[str], plain: Sequence[str]
    ) -> dict[str, _Pieces]:
        """The stages of each column, for all rows at once if possible and else for each row."""
        sizes = {name: sizes_of(rows.columns[name]) for name in rows.named(*SPATIAL_KINDS)}
        if not sizes:
            return {}
        sizes |= {name: canvas_sizes(values_of(rows.columns[name])) for name in typed}
        canvases = {name: canvas_of(rows, name) for name in plain}
        stages, inexact = self._plan(sizes, canvases, draws, rows.like_pillow)
        pieces = {name: [] if name in inexact else [(_ALL, x)] for name, x in stages.items()}
        for row in range(len(draws.positions)) if inexact else ():
            part = slice(row, row + 1)
            own = {name: each[part] for name, each in sizes.items()}
            alone = draws._replace(positions=draws.positions[part])
            stages, _ = self._plan(own, canvases, alone, rows.like_pillow)
            for name in inexact:
                pieces[name].append((part, stages[name]))
        return pieces

    def _plan(
        self,
        sizes: Mapping[str, Indices],
        canvases: Mapping[str, str],
        draws: Draws,
        like_pillow: bool,
    ) -> tuple[dict[str, list[AnyStage]], list[str]]:
        """Return each column's stages, and the columns that must be planned row by row."""
        first, *others = sizes.values()
        geometry = Geometry(first, _common_grid(first, others) if others else None)
        # Coordinates get one stage per transform, so that they round as they do in torchvision.
        unfolded = Geometry(first, geometry.grid, folds=False) if canvases else None
        for op in self._ops:
            params = op.sample_params(draws.of(op), geometry.sizes)
            op.apply(params, geometry)
            if unfolded:
                op.apply(params, unfolded)
        for stage in geometry.stages:
            if like_pillow and isinstance(stage, Stage):
                stage.like_pillow = True
        stages = {
            name: geometry.stages if own is first else _scaled_stages(geometry.stages, first, own)
            for name, own in sizes.items()
        }
        for name, canvas in canvases.items():
            stages[name] = (
                unfolded.stages if unfolded and sizes[canvas] is first else stages[canvas]
            )
        if not geometry.is_uneven or len(first) == 1:
            return stages, []
        # Scaled stages and folded moves are rounded at each stage, so their number matters.
        scaled = [name for name, own in sizes.items() if not np.array_equal(first, own)]
        return stages, scaled + [name for name, x in canvases.items() if sizes[x] is not first]


def _render_column(rows: RowBatch, name: str, pieces: _Pieces) -> None:
    column, traits = rows.columns[name], rows.traits.get(name, ())
    is_mask, stages = rows.kinds[name] == "mask", pieces[0][1]
    if len(pieces) == 1:
        allocate = functools.partial(rows.allocate, name)
        rows.columns[name] = render(column, stages, allocate, rows.clock, is_mask, traits)
    else:
        images = list(images_of(column))
        made = (render(images[n], s, np.empty, rows.clock, is_mask, traits[n]) for n, s in pieces)
        rows.columns[name] = [image for each in made for image in images_of(each)]
    if traits and any(isinstance(x, Stage) and x.interpolation and not x.source for x in stages):
        # A built-in resize turns a black-and-white image into a grey one.
        rows.traits[name] = [x._replace(form="L") if x.mode == "1" else x for x in traits]


def _move_plain(rows: RowBatch, name: str, pieces: _Pieces) -> None:
    column, arrays = rows.columns[name], plain_coordinates(rows, name)
    are_boxes = rows.role_of(name) == "boxes"
    moved = [x for part, stages in pieces for x in move_arrays(arrays[part], stages, are_boxes)]
    if values := values_of(column):
        put_objects(rows, name, list(map(like, moved, values)))
    else:
        rows.columns[name] = np.stack(moved) if isinstance(column, np.ndarray) else moved


def _multiples(sizes: Indices, others: Indices) -> NDArray[np.bool_]:
    """For each row, whether one size is the other times a small whole number."""
    large, small = np.maximum(sizes, others), np.minimum(sizes, others)
    factors, left_over = np.divmod(large, small)
    alike = (sizes[:, 0] * others[:, 1] == sizes[:, 1] * others[:, 0]) & ~left_over.any(axis=1)
    multiples: NDArray[np.bool_] = alike & (factors[:, 0] <= _COARSEST_GRID)
    return multiples


def _common_grid(sizes: Indices, others: list[Indices]) -> Indices | None:
    """Return the pixel spacing that falls on whole pixels of all images, or None if it is 1."""
    grid = np.ones_like(sizes)
    for other in others:
        factors = np.where(_multiples(sizes, other)[:, None], sizes // other, 1)
        grid = np.lcm(grid, np.maximum(factors, 1))
    return grid if (grid > 1).any() else None


def _scaled_stages(stages: list[AnyStage], first: Indices, sizes: Indices) -> list[AnyStage]:
    """Scale the stages of a record's first image, of size `first`, for one of size `sizes`.

    An image whose size is a whole factor from the first keeps that factor through a resize. Any
    other is resized to the same size as the first image.
    """
    if np.array_equal(first, sizes):
        return stages
    keeps_factor = _multiples(first, sizes)[:, None]
    factors = sizes / first
    scaled: list[AnyStage] = []
    for stage in stages:
        if isinstance(stage, AffineStage):
            scaled.append(_scaled_affine(stage, factors, sizes))
            sizes = scaled[-1].size
            continue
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


def _scaled_affine(stage: AffineStage, factors: NDArray[np.float64], sizes: Indices) -> AffineStage:
    matrices = stage.matrices.reshape(-1, 2, 3) * factors[:, :, None]
    matrices[:, :, :2] /= factors[:, None]
    if stage.rows[0].get("expand"):
        sizes = np.maximum(np.rint(stage.size * factors).astype(np.int64), 1)
    rows = [
        row | {key: (own * row[key]).tolist() for key in ("translate", "center") if row.get(key)}
        for row, own in zip(stage.rows, factors, strict=True)
    ]
    nudges = stage.nudges * factors
    return replace(stage, matrices=matrices.reshape(-1, 6), size=sizes, rows=rows, nudges=nudges)


def _scaled(boxes: Indices, factors: NDArray[np.float64], within: Indices | None) -> Indices:
    scaled: Indices = np.rint(boxes * np.tile(factors, 2)).astype(np.int64)
    scaled[:, 2:] = np.clip(scaled[:, 2:], 1, within)
    if within is not None:
        scaled[:, :2] = np.clip(scaled[:, :2], 0, within - scaled[:, 2:])
    return scaled
