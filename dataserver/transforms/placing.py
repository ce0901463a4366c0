"""What each crop, resize and flip does to a Geometry.

Saved states replay these draws, so how they are used must never change. Only correctly rounded
arithmetic is allowed: `exp` and `log` differ between CPUs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from dataserver.transforms.geometry import Geometry, Padding
from dataserver_client import transforms as T
from dataserver_client.errors import BadRecordError
from dataserver_client.schema import Indices

# Gives each row that many uniform numbers, which belong to this transform and that position.
Draw: TypeAlias = Callable[[int], NDArray[np.float64]]
Placer: TypeAlias = Callable[[Any, Geometry, Draw], None]
P = TypeVar("P", bound=Placer)

PLACERS: dict[type[T.Transform], Placer] = {}
# These draw nothing, so what they make can be cached.
FIXED = (T.Resize, T.CenterCrop)

_ATTEMPTS = 10
_RATIO_HALVINGS = 12


def _places(*kinds: type[T.Transform]) -> Callable[[P], P]:
    def register(placer: P) -> P:
        PLACERS.update(dict.fromkeys(kinds, placer))
        return placer

    return register


def _width_height(size: Any) -> Indices:
    return np.array(size[::-1], np.int64)


def _spare(sizes: Indices, crop: Indices, name: str) -> Indices:
    spare = sizes - crop
    if spare.min() < 0:
        width, height = sizes[spare.min(axis=1).argmin()]
        raise BadRecordError(
            f"{name} wants {crop[0]}x{crop[1]} pixels, but the image is only {width}x{height} "
            "(width x height), so it needs a Resize first, or a smaller crop"
        )
    return spare


@_places(T.Resize)
def _resize(transform: T.Resize, geometry: Geometry, draw: Draw) -> None:
    if isinstance(transform.size, int):
        sizes = geometry.sizes
        short, long = sizes.min(axis=1, keepdims=True), sizes.max(axis=1, keepdims=True)
        new_short, new_long = np.full_like(short, transform.size), transform.size * long // short
        if transform.max_size is not None:
            capped = np.maximum(transform.max_size * new_short // new_long, 1)
            new_short = np.where(new_long > transform.max_size, capped, new_short)
            new_long = np.minimum(new_long, transform.max_size)
        target = np.where(sizes == short, new_short, new_long)
    else:
        target = _width_height(transform.size)
    geometry.resize(target, transform.interpolation)


@_places(T.CenterCrop)
def _center_crop(transform: T.CenterCrop, geometry: Geometry, draw: Draw) -> None:
    crop = _width_height(transform.size)
    spare = _spare(geometry.sizes, crop, "CenterCrop")
    geometry.crop(np.rint(spare / 2).astype(np.int64), crop)


@_places(T.RandomCrop)
def _random_crop(transform: T.RandomCrop, geometry: Geometry, draw: Draw) -> None:
    crop = _width_height(transform.size)
    before, after = margins = np.array(transform.padding, np.int64).reshape(2, 2)
    padded = geometry.sizes + before + after
    if transform.pad_if_needed:
        missing = np.maximum(crop - padded, 0)
        before, padded = before + missing, padded + 2 * missing
    corners = (draw(2) * (_spare(padded, crop, "RandomCrop") + 1)).astype(np.int64) - before
    padding = Padding(transform.padding_mode, transform.fill, transform.mask_fill)
    geometry.crop(corners, crop, padding if transform.pad_if_needed or np.any(margins) else None)


@functools.lru_cache(16)
def _root_ratios(least: float, most: float) -> NDArray[np.float64]:
    """The square roots of ratios that are evenly spread on a logarithmic scale."""
    half_step = most / least
    for _ in range(_RATIO_HALVINGS + 1):
        half_step = math.sqrt(half_step)
    factors = np.full(1 << _RATIO_HALVINGS, half_step * half_step)
    factors[0] = least * half_step
    roots: NDArray[np.float64] = np.sqrt(np.cumprod(factors))
    return roots


@_places(T.RandomResizedCrop)
def _random_resized_crop(transform: T.RandomResizedCrop, geometry: Geometry, draw: Draw) -> None:
    sizes, draws = geometry.sizes, draw(2 * _ATTEMPTS + 2)
    (least, most), (narrowest, widest) = transform.scale, transform.ratio
    shares = least + (most - least) * draws[:, 2 : 2 + _ATTEMPTS]
    sides = np.sqrt(sizes[:, :1] * sizes[:, 1:] * shares)
    roots = _root_ratios(narrowest, widest)
    roots = roots[(draws[:, 2 + _ATTEMPTS :] * len(roots)).astype(np.intp)]
    tried = np.rint(np.stack([sides * roots, sides / roots], axis=2)).astype(np.int64)
    fits = ((tried > 0) & (tried <= sizes[:, None])).all(axis=2)
    crops = tried[np.arange(len(sizes)), fits.argmax(axis=1)]
    corners = (draws[:, :2] * (sizes - crops + 1)).astype(np.int64)
    for row in np.flatnonzero(~np.any(fits, axis=1)):
        # No attempt fitted: take the largest central box whose ratio is allowed.
        width, height = sizes[row].tolist()
        crops[row] = (
            max(min(width, round(height * widest)), 1),
            max(min(height, round(width / narrowest)), 1),
        )
        corners[row] = (sizes[row] - crops[row]) // 2
    if geometry.grid is not None:
        crops = np.maximum(crops - crops % geometry.grid, np.minimum(crops, geometry.grid))
    geometry.crop(corners, crops)
    geometry.resize(_width_height(transform.size), transform.interpolation)


@_places(T.RandomHorizontalFlip, T.RandomVerticalFlip)
def _flip(transform: T.RandomHorizontalFlip, geometry: Geometry, draw: Draw) -> None:
    geometry.flip(int(isinstance(transform, T.RandomVerticalFlip)), draw(1)[:, 0] < transform.p)
