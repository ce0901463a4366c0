"""Geometric ops first work out where each output pixel comes from. Pixels are made later.

Crops and flips fold into the stage before them. A resize starts a new stage whenever folding it
would change a pixel, so the result is always that of applying the transforms one by one.
"""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataserver.ops.base import Draws, Op
from dataserver.ops.coordinates import (
    cannot_move,
)
from dataserver.ops.rows import zero_columns
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import UsageError
from dataserver_client.usercode.provenance import is_from_v2

# The name of a resize's filter, or one name for each row.
Filters: TypeAlias = str | list[str]
Keywords: TypeAlias = dict[str, Any]


class Padding(NamedTuple):
    """Says how a crop fills the part of its window that lies outside the image."""

    mode: Any  # as numpy.pad names it
    fill: Any  # one value, or one for each channel
    mask_fill: float
    clips: bool = False  # whether a fill beyond uint8 is clipped, as by Pillow, or refused

    def value(self, pixels: Array, is_mask: bool) -> Array:
        """The fill for these pixels: one value of their dtype for each channel."""
        values = (self.mask_fill,) if is_mask else self.fill
        if self.clips and not is_mask and pixels.dtype == np.uint8:
            values = tuple(min(max(value, 0), 255) for value in values)
        return _fill(values, pixels.shape[-1], pixels.dtype)


@functools.lru_cache(16)
def _fill(values: tuple[float, ...], channels: int, dtype: np.dtype[Any]) -> Array:
    if len(values) not in (1, channels):
        raise UsageError(f"a transform's fill has {len(values)} values for {channels} channels")
    with np.errstate(all="ignore"):
        typed = np.resize(values, channels).astype(dtype)
    if dtype.kind in "iu" and (typed != np.trunc(values)).any():
        raise UsageError(f"a transform's fill {values} is outside the range of {dtype}")
    return typed


@dataclass
class Stage:
    """Cut out `box`, resize it to `size`, cut out `window`, and flip.

    Each array has one row for each record, with x before y.
    """

    box: Indices  # left, top, width, height
    size: Indices
    window: Indices  # it may reach outside only if there is `padding`
    flips: NDArray[np.bool_]
    interpolation: str | None = None  # None means no resize, and that the box is the whole source.
    padding: Padding | None = None
    cropped: bool = False
    flipped: bool = False
    source: tuple[str, ...] = ()  # the torchvision step that the resize was translated from
    like_pillow: bool = False  # the resize goes vertically first where Pillow's does
    filters: list[str] | None = None  # If given, each row's filter replaces `interpolation`.

    def filter_of(self, row: int) -> str | None:
        return self.filters[row] if self.filters else self.interpolation

    def forward(self) -> Array:
        """The (2, 3) matrices from the source to the result."""
        scale = self.size / self.box[:, 2:]
        shift = -self.box[:, :2] * scale - self.window[:, :2]
        matrices = np.zeros((len(scale), 2, 3))
        matrices[:, [0, 1], [0, 1]] = np.where(self.flips, -scale, scale)
        matrices[:, :, 2] = np.where(self.flips, self.window[:, 2:] - shift, shift)
        return matrices


@dataclass
class AffineStage:
    """Pillow's affine transform, with a matrix for each record."""

    matrices: Array  # six numbers, which take a point of the result to the source
    size: Indices
    interpolation: str
    padding: Padding
    source: tuple[str, ...]
    rows: list[Keywords]  # the arguments of torchvision's `rotate` or `affine` for each row
    nudges: Array | float = 0.0  # how much further boxes and keypoints move than the pixels

    @property
    def window(self) -> Indices:
        return whole_boxes(self.size)

    def forward(self) -> Array:
        """Return the (2, 3) matrices from the source to the result.

        They are inverted by hand, because LAPACK's results depend on the CPU.
        """
        a, b, x, c, d, y = self.matrices.T
        adjugates = np.array([[d, -b, b * y - d * x], [-c, a, c * x - a * y]])
        return np.asarray(adjugates / (a * d - b * c)).transpose(2, 0, 1)


AnyStage: TypeAlias = Stage | AffineStage


def whole_boxes(sizes: Indices) -> Indices:
    boxes = zero_columns(len(sizes), 4)
    boxes[:, 2:] = sizes
    return boxes


def _identity(sizes: Indices) -> Stage:
    whole = whole_boxes(sizes)
    return Stage(whole, sizes, whole, np.zeros((len(sizes), 2), bool))


class Geometry:
    """The crops, resizes, flips and warps of each record's first image. It holds no pixels.

    `grid` keeps the corners of crops on whole pixels of the record's smaller images. With
    `folds=False`, each operation gets a stage of its own.
    """

    def __init__(self, sizes: Indices, grid: Indices | None = None, folds: bool = True) -> None:
        self.stages: list[AnyStage] = [_identity(sizes)]
        self.grid = grid
        self.is_uneven = False  # whether a stage was added that only some rows need
        self._folds = folds

    @property
    def sizes(self) -> Indices:
        return self.stages[-1].window[:, 2:]

    def crop(self, corners: Indices, sizes: Indices, padding: Padding | None = None) -> None:
        stage = self._open_stage()
        if padding and (stage.cropped or stage.flipped or stage.interpolation):
            stage = self._next_stage()
        if self.grid is not None:
            corners = corners - corners % self.grid
        if stage.flipped:
            corners = np.where(stage.flips, self.sizes - corners - sizes, corners)
        window = np.empty_like(stage.window)
        window[:, :2], window[:, 2:] = stage.window[:, :2] + corners, sizes
        stage.window, stage.cropped, stage.padding = window, True, padding or stage.padding

    def resize(
        self,
        sizes: Indices,
        filters: Filters,
        source: tuple[str, ...] = (),
        like_pillow: bool = False,
    ) -> None:
        stage = self._open_stage()
        if stage.interpolation or stage.flipped or stage.padding:
            stage = self._next_stage()
        stage.box, stage.source, stage.like_pillow = stage.window, source, like_pillow
        if isinstance(filters, str):
            stage.interpolation = filters
        else:
            stage.interpolation, stage.filters = filters[0], filters
        stage.window = np.zeros_like(stage.box)
        stage.window[:, 2:] = sizes
        stage.size = stage.window[:, 2:]

    def flip(self, axis: int, chosen: NDArray[np.bool_]) -> None:
        stage = self._open_stage()
        stage.flips[:, axis] ^= chosen
        stage.flipped = True

    def warp(self, stage: AffineStage) -> None:
        last = self.stages[-1]
        if isinstance(last, Stage) and not (last.cropped or last.flipped or last.interpolation):
            self.stages.pop()
        self.stages.append(stage)

    def matrix(self) -> NDArray[np.float64]:
        """For each record, the 3x3 matrix that takes a point (x, y, 1) of the source to the result.

        Pixel (0, 0) spans 0 to 1. Masks, boxes and keypoints follow this matrix, though they are
        moved stage by stage, so that they are rounded and clamped as torchvision does it.
        """
        matrix = np.tile(np.eye(3), (len(self.sizes), 1, 1))
        for stage in self.stages:
            matrix[:, :2] = stage.forward() @ matrix
        return matrix

    def _open_stage(self) -> Stage:
        """The stage that the next move may fold into."""
        last = self.stages[-1]
        return last if self._folds and isinstance(last, Stage) else self._next_stage()

    def _next_stage(self) -> Stage:
        self.stages.append(stage := _identity(self.sizes))
        return stage


class GeometricOp(Op):
    """Moves pixels by changing a Geometry, which all of a record's images and masks follow."""

    is_geometric = has_kernel = True
    padding: Padding | None = None  # It is set if the op may show area outside the image.

    @abstractmethod
    def apply(self, params: Any, geometry: Geometry) -> None: ...

    def make_padding(self) -> Padding:
        """The Padding that the transform's `fill`, `mask_fill` and `padding_mode` ask for."""
        fill = tuple(np.ravel(self.transform.fill).tolist())
        pads_masks_alike = is_from_v2(self.source) and len(fill) == 1
        mask_fill = fill[0] if pads_masks_alike else self.transform.mask_fill
        mode = getattr(self.transform, "padding_mode", "constant")
        return Padding(mode, fill, mask_fill, bool(self.source))

    def check_moves(self, title: str, is_tv_tensor: bool) -> None:
        """Raises UsageError unless the op can move these boxes or keypoints."""
        if is_tv_tensor and self.source and not is_from_v2(self.source):
            raise cannot_move(f"torchvision's v1 {self.name}", title)
        if self.padding and self.padding.mode != "constant":
            raise UsageError(
                f'{self.name} cannot move {title} with padding_mode="{self.padding.mode}", which '
                'repeats objects. Use "constant"'
            )


def draw_filters(choices: str | Sequence[str], draws: Draws, used: int) -> Filters:
    """Draw each row's filter from several. The op's other parameters take `used` draws."""
    if isinstance(choices, str):
        return choices
    picks = (draws.uniform(used + 1)[:, used] * len(choices)).astype(np.intp)
    return [choices[pick] for pick in picks.tolist()]
