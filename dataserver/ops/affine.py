"""The ops that rotate, shift, scale and shear. Each row's parameters are torchvision's keywords."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dataserver.ops.base import Draws, Path
from dataserver.ops.geometry import AffineStage, GeometricOp, Geometry, Keywords
from dataserver.ops.portable_math import sin_cos, tan
from dataserver.ops.rotation import rotation
from dataserver_client import transforms as T
from dataserver_client.common.schema import Array, Indices
from dataserver_client.usercode.provenance import is_from_v2

_Matrix: TypeAlias = Sequence[float]


class _MatrixOp(GeometricOp):
    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self.padding = self.make_padding()

    def _stage(self, matrices: Sequence[_Matrix], sizes: Any, rows: list[Keywords]) -> AffineStage:
        assert self.padding is not None
        stacked, kernel = np.array(matrices, np.float64), self.transform.interpolation
        return AffineStage(stacked, np.array(sizes), kernel, self.padding, self.source, rows)

    def apply(self, stage: AffineStage, geometry: Geometry) -> None:
        geometry.warp(stage)


class RotationOp(_MatrixOp, runs=T.RandomRotation):
    def sample_params(self, draws: Draws, sizes: Indices) -> AffineStage:
        expand, center = self.transform.expand, self.transform.center
        angles = _between(draws.uniform(1), self.transform.degrees)[:, 0].tolist()
        turns = [
            rotation(x, size, expand, center)
            for x, size in zip(angles, sizes.tolist(), strict=True)
        ]
        matrices, turned = zip(*turns, strict=True)
        center = center and list(center)
        rows = [{"angle": angle, "expand": expand, "center": center} for angle in angles]
        stage = self._stage(matrices, turned, rows)
        if expand and center is None:
            # torchvision puts the outermost corners at 0, which is up to a pixel from Pillow's.
            extents = (abs(stage.forward()[:, :, :2]) * sizes[:, None]).sum(axis=2)
            stage.nudges = (extents - stage.size) / 2
        return stage


class AffineOp(_MatrixOp, runs=T.RandomAffine):
    def sample_params(self, draws: Draws, sizes: Indices) -> AffineStage:
        step, drawn = self.transform, draws.uniform(6)
        shear = (*(step.shear or ()), 0, 0, 0, 0)[:4]
        values = _between(drawn[:, :4], (*step.degrees, *(step.scale or (1, 1)), *shear))
        shifts = np.rint((2 * drawn[:, 4:] - 1) * sizes * (step.translate or 0))
        center = step.center and list(step.center)
        rows: list[Keywords] = [
            {"angle": angle, "translate": shift, "scale": scale, "shear": slant, "center": center}
            for (angle, scale, *slant), shift in zip(values.tolist(), shifts.tolist(), strict=True)
        ]
        is_v1 = bool(self.source) and not is_from_v2(self.source)
        middles = (sizes / 2).tolist()
        matrices = [
            _inverse_matrix(is_v1, **{**row, "center": center or middle})
            for row, middle in zip(rows, middles, strict=True)
        ]
        return self._stage(matrices, sizes, rows)


def _between(drawn: Array, bounds: Sequence[float]) -> Array:
    """Scale each column to its pair of bounds, in single precision as torchvision draws it."""
    least, most = np.array(bounds[::2]), np.array(bounds[1::2])
    values: Array = (least + drawn * (most - least)).astype(np.float32)
    return values


def _inverse_matrix(
    is_v1: bool,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: Sequence[float],
    center: Sequence[float],
) -> _Matrix:
    """Return the matrix from the result to the source.

    torchvision's v1 and v2 round differently, which can change which pixel is nearest.
    """
    turn, slant_x, slant_y = map(math.radians, (angle, *shear))
    sine, cosine = sin_cos(turn)
    slanted_sine, slanted_cosine = sin_cos(turn - slant_y) if slant_y else (sine, cosine)
    stretch, slope = sin_cos(slant_y)[1], tan(slant_x)
    a, c = slanted_cosine / stretch, slanted_sine / stretch
    if is_v1:
        b, d = -slanted_cosine * slope / stretch - sine, -slanted_sine * slope / stretch + cosine
    else:
        b, d = -(a * slope + sine), cosine - c * slope
    x, y = center[0] + translate[0], center[1] + translate[1]
    matrix: list[float] = []
    for middle, (across, down) in zip(center, ((d, -b), (-c, a)), strict=True):
        across, down = across / scale, down / scale
        shift = across * -x + down * -y + middle if is_v1 else middle - across * x - down * y
        matrix += across, down, shift
    return matrix
