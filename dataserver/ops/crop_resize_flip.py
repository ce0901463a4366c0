"""The ops that crop, resize and flip.

Saved states replay these draws, so how they are used must never change. Only correctly rounded
arithmetic is allowed, because `exp` and `log` differ between CPUs.
"""

import functools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataserver.ops.base import Draws, Path
from dataserver.ops.geometry import Filters, GeometricOp, Geometry, draw_filters
from dataserver_client import transforms as T
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import BadRecordError

_Boxes: TypeAlias = tuple[Indices, Indices, Filters]  # each row's corner, size and filter

_ATTEMPTS = 10
_RATIO_HALVINGS = 12


class ResizeOp(GeometricOp, runs=T.Resize):
    is_random = False

    def sample_params(self, draws: Draws, sizes: Indices) -> Indices:
        size, max_size = self.transform.size, self.transform.max_size
        if not isinstance(size, int):
            return _width_height(size)
        target: Indices = size * sizes // np.minimum(sizes[:, :1], sizes[:, 1:])
        if max_size is not None:
            long = np.maximum(target[:, :1], target[:, 1:])
            target = np.maximum(target * np.minimum(long, max_size) // long, 1)
        return target

    def apply(self, sizes: Indices, geometry: Geometry) -> None:
        geometry.resize(sizes, self.transform.interpolation, self.source)


class CenterCropOp(GeometricOp, runs=T.CenterCrop):
    is_random = False

    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self._size, self.padding = _width_height(transform.size), self.make_padding()

    def sample_params(self, draws: Draws, sizes: Indices) -> tuple[Indices, bool]:
        spare = sizes - self._size
        corners, pads = np.rint(spare / 2).astype(np.int64), bool(spare.min() < 0)
        return np.where(spare < 0, -(-spare // 2), corners) if pads else corners, pads

    def apply(self, params: tuple[Indices, bool], geometry: Geometry) -> None:
        # Padding needs a stage of its own, so it is left out if all images are large enough.
        corners, pads = params
        geometry.crop(corners, self._size, self.padding if pads else None)
        geometry.is_uneven |= pads


class RandomCropOp(GeometricOp, runs=T.RandomCrop):
    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        left, top, right, bottom = transform.padding
        self._before, self._added = np.array([left, top]), np.array([left + right, top + bottom])
        self._size = _width_height(transform.size)
        if transform.pad_if_needed or any(transform.padding):
            self.padding = self.make_padding()

    def sample_params(self, draws: Draws, sizes: Indices) -> Indices:
        before, padded = self._before, sizes + self._added
        if self.transform.pad_if_needed:
            missing = np.maximum(self._size - padded, 0)
            before, padded = before + missing, padded + 2 * missing
        spare = _spare(padded, self._size, self.name)
        corners: Indices = (draws.uniform(2) * (spare + 1)).astype(np.int64) - before
        return corners

    def apply(self, corners: Indices, geometry: Geometry) -> None:
        geometry.crop(corners, self._size, self.padding)


class RandomResizedCropOp(GeometricOp, runs=T.RandomResizedCrop):
    def sample_params(self, draws: Draws, sizes: Indices) -> _Boxes:
        drawn = draws.uniform(2 * _ATTEMPTS + 2)
        (least, most), (narrowest, widest) = self.transform.scale, self.transform.ratio
        shares = least + (most - least) * drawn[:, 2 : 2 + _ATTEMPTS]
        sides = np.sqrt(sizes[:, :1] * sizes[:, 1:] * shares)
        roots = root_ratios(narrowest, widest)
        roots = roots[(drawn[:, 2 + _ATTEMPTS :] * len(roots)).astype(np.intp)]
        tried = np.empty((2, *sides.shape))
        np.multiply(sides, roots, out=tried[0])
        np.divide(sides, roots, out=tried[1])
        np.rint(tried, out=tried)
        within = (tried > 0) & (tried <= sizes.T[:, :, None])
        fits = within[0] & within[1]
        rows, first = np.arange(len(sizes)), fits.argmax(axis=1)
        crops, found = tried[:, rows, first].T.astype(np.int64), fits[rows, first]
        corners = (drawn[:, :2] * (sizes - crops + 1)).astype(np.int64)
        if not found.all():
            # Where no attempt fitted, take the largest central box whose ratio is allowed.
            allowed = np.rint([sizes[:, 1] * widest, sizes[:, 0] / narrowest]).T
            crops = np.where(found[:, None], crops, np.clip(allowed, 1, sizes).astype(np.int64))
            corners = np.where(found[:, None], corners, (sizes - crops) // 2)
        return corners, crops, draw_filters(self.transform.interpolation, draws, drawn.shape[1])

    def apply(self, boxes: _Boxes, geometry: Geometry) -> None:
        corners, crops, filters = boxes
        if geometry.grid is not None:
            crops = np.maximum(crops - crops % geometry.grid, np.minimum(crops, geometry.grid))
        geometry.crop(corners, crops)
        size = _width_height(self.transform.size)
        geometry.resize(size, filters, self.source, like_pillow=not isinstance(filters, str))


class HorizontalFlipOp(GeometricOp, runs=T.RandomHorizontalFlip):
    _axis = 0

    def sample_params(self, draws: Draws, sizes: Indices) -> Array:
        chosen: Array = draws.uniform(1)[:, 0] < self.transform.p
        return chosen

    def apply(self, chosen: Array, geometry: Geometry) -> None:
        geometry.flip(self._axis, chosen)


class VerticalFlipOp(HorizontalFlipOp, runs=T.RandomVerticalFlip):
    _axis = 1


@functools.lru_cache(64)
def _width_height(size: tuple[int, int]) -> Indices:
    array = np.array(size[::-1], np.int64)
    array.flags.writeable = False
    return array


def _spare(sizes: Indices, crop: Indices, name: str) -> Indices:
    """Return by how many pixels each image is wider and taller than the crop."""
    spare = sizes - crop
    if spare.min() < 0:
        width, height = sizes[spare.min(axis=1).argmin()]
        raise BadRecordError(
            f"{name} needs {crop[0]}x{crop[1]} pixels, but the image is only {width}x{height} "
            "(width x height). Put a Resize before it, or use a smaller crop"
        )
    return spare


@functools.lru_cache(16)
def root_ratios(least: float, most: float) -> NDArray[np.float64]:
    """The square roots of ratios that are evenly spread on a logarithmic scale."""
    half_step = most / least
    for _ in range(_RATIO_HALVINGS + 1):
        half_step = math.sqrt(half_step)
    factors = np.full(1 << _RATIO_HALVINGS, half_step * half_step)
    factors[0] = least * half_step
    roots: NDArray[np.float64] = np.sqrt(np.cumprod(factors))
    return roots
