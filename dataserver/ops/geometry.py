"""Geometric ops: first where each output pixel comes from, and only then the pixels.

Crops and flips fold into the stage before them. A resize starts a new stage whenever folding it
would change a pixel, so the result is always that of applying the transforms one by one.
"""

import functools
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataserver import native
from dataserver.codecs.base import Box, Image
from dataserver.ops.base import (
    Allocator,
    DecodeTimer,
    Draws,
    Op,
    OutputRows,
    RowBatch,
    images_of,
    sizes_of,
    title_of,
    zero_columns,
)
from dataserver.ops.coordinates import (
    cannot_move,
    canvas_sizes,
    find_coordinates,
    refuse_plain,
    values_of,
)
from dataserver.ops.torchvision_resize import resizer_for
from dataserver.usercode.columns import column_of
from dataserver.usercode.traits import PLAIN, Traits
from dataserver_client.common.pillow_order import is_vertical_first
from dataserver_client.common.schema import SPATIAL_KINDS, Array, Column, Indices
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.usercode.nesting import place_of
from dataserver_client.usercode.provenance import is_from_v2

MAX_OUTPUT_PIXELS = 1 << 29
_LONGEST_SIDE = 1 << 24
_COARSEST_GRID = 16


class Padding(NamedTuple):
    """What a crop puts where its window lies outside the image."""

    mode: Any  # as numpy.pad names it
    fill: Any  # one value, or one for each channel
    mask_fill: float
    clips: bool = False  # whether a fill beyond uint8 is clipped, as by Pillow, or refused


@dataclass
class Stage:
    """Cut out `box`, resize it to `size`, cut out `window`, and flip.

    Each array has one row for each record, with x before y.
    """

    box: Indices  # left, top, width, height
    size: Indices
    window: Indices  # it may reach outside only if there is `padding`
    flips: NDArray[np.bool_]
    interpolation: str | None = None  # None: no resize, and the box is the whole source
    padding: Padding | None = None
    cropped: bool = False
    flipped: bool = False
    source: tuple[str, ...] = ()  # the torchvision step that the resize was translated from
    like_pillow: bool = False  # the resize goes vertically first where Pillow's does


def _whole(sizes: Indices) -> Indices:
    boxes = zero_columns(len(sizes), 4)
    boxes[:, 2:] = sizes
    return boxes


def _identity(sizes: Indices) -> Stage:
    whole = _whole(sizes)
    return Stage(whole, sizes, whole, np.zeros((len(sizes), 2), bool))


class Geometry:
    """The crops, resizes and flips of each record's first image. It holds no pixels.

    `grid` keeps the corners of crops on whole pixels of the record's smaller images.
    """

    def __init__(self, sizes: Indices, grid: Indices | None = None) -> None:
        self.stages = [_identity(sizes)]
        self.grid = grid

    @property
    def sizes(self) -> Indices:
        return self.stages[-1].window[:, 2:]

    def crop(self, corners: Indices, sizes: Indices, padding: Padding | None = None) -> None:
        stage = self.stages[-1]
        if padding and (stage.cropped or stage.flipped or stage.interpolation):
            stage = self._next_stage()
        if self.grid is not None:
            corners = corners - corners % self.grid
        if stage.flipped:
            corners = np.where(stage.flips, self.sizes - corners - sizes, corners)
        window = np.empty_like(stage.window)
        window[:, :2], window[:, 2:] = stage.window[:, :2] + corners, sizes
        stage.window, stage.cropped, stage.padding = window, True, padding or stage.padding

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

    def matrix(self) -> NDArray[np.float64]:
        """For each record, the 3x3 matrix that takes a point (x, y, 1) of the source to the result.

        Pixel (0, 0) spans 0 to 1. Masks, boxes and keypoints follow this matrix, though they are
        moved stage by stage, so that they are rounded and clamped as torchvision does it.
        """
        scale, shift = np.ones(self.sizes.shape), np.zeros(self.sizes.shape)
        for stage in self.stages:
            factors = stage.size / stage.box[:, 2:]
            scale, shift = scale * factors, (shift - stage.box[:, :2]) * factors
            shift -= stage.window[:, :2]
            scale = np.where(stage.flips, -scale, scale)
            shift = np.where(stage.flips, stage.window[:, 2:] - shift, shift)
        matrix = np.tile(np.eye(3), (len(scale), 1, 1))
        matrix[:, [0, 1], [0, 1]], matrix[:, :2, 2] = scale, shift
        return matrix

    def _next_stage(self) -> Stage:
        self.stages.append(_identity(self.sizes))
        return self.stages[-1]


class GeometricOp(Op):
    """Moves pixels by changing a Geometry, which all of a record's images and masks follow."""

    is_geometric = True

    @abstractmethod
    def apply(self, params: Any, geometry: Geometry) -> None: ...

    def check_moves(self, title: str) -> None:
        """Raises UsageError unless the op can move these tv_tensors boxes or keypoints."""
        if not is_from_v2(self.source):
            owner = "torchvision's v1" if self.source else "the built-in"
            raise cannot_move(f"{owner} {self.name}", title)


class FusedGeometry:
    """Runs neighbouring geometric ops on one Geometry, and then renders each column once."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self._ops: Sequence[GeometricOp] = ops

    def run(self, rows: RowBatch, draws: Draws) -> None:
        for name, stages in self.stages(rows, draws, self._coordinates(rows)).items():
            column = rows.columns[name]
            if rows.kinds[name] == "array":
                values = _move_coordinates(values_of(column), stages)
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


def _move_coordinates(values: Sequence[Any], stages: Sequence[Stage]) -> list[Any]:
    """Use torchvision's own functions, so that its rounding and clamping hold for any format."""
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.v2 import functional

    def cut(value: Any, box: Sequence[int]) -> Any:
        left, top, width, height = box
        if [left, top, height, width] == [0, 0, *functional.get_size(value)]:
            return value
        return functional.crop(value, top, left, height, width)

    results = []
    for row, value in enumerate(values):
        for stage in stages:
            if stage.interpolation:
                size, kernel = stage.size[row, ::-1].tolist(), stage.interpolation
                value = cut(value, stage.box[row].tolist())
                value = functional.resize(value, size, InterpolationMode(kernel))
            value = cut(value, stage.window[row].tolist())
            if stage.flips[row, 0]:
                value = functional.horizontal_flip(value)
            if stage.flips[row, 1]:
                value = functional.vertical_flip(value)
        results.append(value)
    return results


def render(
    column: Column,
    stages: list[Stage],
    allocate: Allocator,
    clock: DecodeTimer,
    is_mask: bool = False,
    traits: Sequence[Traits] = (),
) -> Column:
    """Make the pixels that the stages describe. Only the last one writes to `allocate`."""
    for stage in stages[:-1]:
        column = _render_stage(column, stage, np.empty, clock, is_mask, traits)
    return _render_stage(column, stages[-1], allocate, clock, is_mask, traits)


def _render_stage(
    column: Column,
    stage: Stage,
    allocate: Allocator,
    clock: DecodeTimer,
    is_mask: bool,
    traits: Sequence[Traits],
) -> Column:
    sizes = stage.window[:, 2:]
    alike = sizes.tobytes() == sizes[0].tobytes() * len(sizes)
    _check_sizes(stage.size if stage.interpolation else sizes[:1] if alike else sizes)
    kernel: Any = "nearest" if is_mask else stage.interpolation or "nearest"
    if is_mask and not traits and resizer_for(stage.interpolation, stage.source, PLAIN, True):
        traits = [PLAIN] * len(column)
    # The traits of the rows for which the extension's resize or fill would be wrong.
    special = {
        row: own
        for row, own in enumerate(traits)
        if resizer_for(stage.interpolation, stage.source, own, is_mask)
        or (own.mode == "1" and not is_mask)
    }
    by_rows = not alike or stage.like_pillow or special
    if not isinstance(column, np.ndarray) or by_rows or not column.size:
        output = OutputRows(len(column), allocate if alike else None)
        _render_rows(images_of(column), stage, output, clock, kernel, is_mask, special)
        return output.column()
    width, height = sizes[0].tolist()
    target = allocate((len(column), height, width, column.shape[3]), column.dtype)
    corners = stage.window[:, :2]
    if stage.interpolation:
        plan = np.concatenate([stage.box, stage.size, corners], axis=1)
        native.resize_batch(column, target, plan, stage.flips, kernel)
    else:
        native.cut(column, target, corners, stage.flips, *_pad(stage.padding, column, is_mask))
    return target


def _render_rows(
    images: Sequence[Image],
    stage: Stage,
    output: OutputRows,
    clock: DecodeTimer,
    kernel: Any,
    is_mask: bool,
    special: Mapping[int, Traits],
) -> None:
    boxes, sizes, windows = stage.box.tolist(), stage.size.tolist(), stage.window.tolist()
    if not stage.interpolation and not stage.padding:
        # Ask for the window alone, which may spare decoding. A resize to its own size copies it.
        boxes, sizes = windows, [window[2:] for window in windows]
        windows = [(0, 0, *size) for size in sizes]
    now = time.perf_counter
    for row, image, box, size, (left, top, width, height), flips in zip(
        range(len(images)), images, boxes, sizes, windows, stage.flips.tolist(), strict=True
    ):
        # A file is decoded here and no earlier: its decoder has read only the header. Now that
        # the box is known, a JPEG with an index decodes that part alone.
        began = now()
        pixels = image.pixels(Box(*box))
        clock.decode_s += now() - began
        target = output.next_row((height, width, pixels.shape[2]), pixels.dtype)
        if not target.size:  # This is a stack of masks for no object.
            continue
        own = special.get(row)
        if own and (resize := resizer_for(stage.interpolation, stage.source, own, is_mask)):
            pixels, box = resize(pixels, size).astype(pixels.dtype, copy=False), (0, 0, *size)
        if stage.padding:
            padding = _pad(stage.padding, pixels, is_mask)
            native.cut(
                pixels[None], target[None], np.array([[left, top]]), np.array([flips]), *padding
            )
            if own and stage.padding.clips and own.mode == "1":
                target[target != 0] = 255
            continue
        if flips[0] or flips[1]:
            target = target[:: -1 if flips[1] else 1, :: -1 if flips[0] else 1]
        if stage.like_pillow and kernel != "nearest" and is_vertical_first(*box[2:], *size):
            strip = np.empty((height, *pixels.shape[1:]), pixels.dtype)
            native.resize(pixels, strip, (box[2], size[1]), (0, top), kernel)
            pixels, size, top = strip, (size[0], height), 0
        native.resize(pixels, target, (size[0], size[1]), (left, top), kernel)


def _check_sizes(sizes: Indices) -> None:
    if len(sizes) > 1 and int(sizes.max()) ** 2 <= MAX_OUTPUT_PIXELS:
        return
    for width, height in sizes.tolist():
        if width * height > MAX_OUTPUT_PIXELS or max(width, height) > _LONGEST_SIDE:
            raise BadRecordError(
                f"the transforms make it {width}x{height}, and the limits are "
                f"{MAX_OUTPUT_PIXELS:,} pixels and {_LONGEST_SIDE:,} a side. Use a smaller size, "
                "or Resize's max_size"
            )


def _pad(padding: Padding | None, pixels: Array, is_mask: bool) -> tuple[Any, Array | None]:
    """The mode and the fill for `native.cut`."""
    if padding is None:
        return "constant", None
    values = (padding.mask_fill,) if is_mask else padding.fill
    if padding.clips and not is_mask and pixels.dtype == np.uint8:
        values = tuple(min(max(value, 0), 255) for value in values)
    return padding.mode, _fill(values, pixels.shape[-1], pixels.dtype)


@functools.lru_cache(16)
def _fill(values: tuple[float, ...], channels: int, dtype: np.dtype[Any]) -> Array:
    if len(values) not in (1, channels):
        raise UsageError(f"RandomCrop's fill has {len(values)} values for {channels} channels")
    with np.errstate(all="ignore"):
        typed = np.resize(values, channels).astype(dtype)
    if dtype.kind in "iu" and (typed != np.trunc(values)).any():
        raise UsageError(f"RandomCrop's fill {values} is outside the range of {dtype}")
    return typed
