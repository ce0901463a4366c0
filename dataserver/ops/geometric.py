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

from dataserver.ops.geometry import Geometry, Padding
from dataserver_client import transforms as T
from dataserver_client.common.schema import Indices
from dataserver_client.errors import BadRecordError
from dataserver_client.usercode.provenance import is_from_v2, source_of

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


@functools.lru_cache(64)
def _constant(*numbers: int) -> Indices:
    array = np.array(numbers, np.int64)
    array.flags.writeable = False
    return array


def _width_height(size: Any) -> Indices:
    return _constant(size[1], size[0])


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
        target = transform.size * sizes // np.minimum(sizes[:, :1], sizes[:, 1:])
        if transform.max_size is not None:
            long = np.maximum(target[:, :1], target[:, 1:])
            target = np.maximum(target * np.minimum(long, transform.max_size) // long, 1)
    else:
        target = _width_height(transform.size)
    geometry.resize(target, transform.interpolation, source_of(transform))


@_places(T.CenterCrop)
def _center_crop(transform: T.CenterCrop, geometry: Geometry, draw: Draw) -> None:
    crop = _width_height(transform.size)
    spare = _spare(geometry.sizes, crop, "CenterCrop")
    geometry.crop(np.rint(spare / 2).astype(np.int64), crop)


@_places(T.RandomCrop)
def _random_crop(transform: T.RandomCrop, geometry: Geometry, draw: Draw) -> None:
    crop = _width_height(transform.size)
    margins: Any = transform.padding
    left, top, right, bottom = margins
    before, padded = _constant(left, top), geometry.sizes + _constant(left + right, top + bottom)
    if transform.pad_if_needed:
        missing = np.maximum(crop - padded, 0)
        before, padded = before + missing, padded + 2 * missing
    corners = (draw(2) * (_spare(padded, crop, "RandomCrop") + 1)).astype(np.int64) - before
    fill: Any = transform.fill
    source = source_of(transform)
    mask_fill = fill[0] if is_from_v2(source) and len(fill) == 1 else transform.mask_fill
    padding = Padding(transform.padding_mode, fill, mask_fill, bool(source))
    geometry.crop(corners, crop, padding if transform.pad_if_needed or any(margins) else None)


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
    tried = np.empty((2, *sides.shape))
    np.multiply(sides, roots, out=tried[0])
    np.divide(sides, roots, out=tried[1])
    np.rint(tried, out=tried)
    within = (tried > 0) & (tried <= sizes.T[:, :, None])
    fits = within[0] & within[1]
    rows, first = np.arange(len(sizes)), fits.argmax(axis=1)
    crops, found = tried[:, rows, first].T.astype(np.int64), fits[rows, first]
    corners = (draws[:, :2] * (sizes - crops + 1)).astype(np.int64)
    if not found.all():
        # No attempt fitted: take the largest central box whose ratio is allowed.
        allowed = np.rint([sizes[:, 1] * widest, sizes[:, 0] / narrowest]).T
        crops = np.where(found[:, None], crops, np.clip(allowed, 1, sizes).astype(np.int64))
        corners = np.where(found[:, None], corners, (sizes - crops) // 2)
    if geometry.grid is not None:
        crops = np.maximum(crops - crops % geometry.grid, np.minimum(crops, geometry.grid))
    geometry.crop(corners, crops)
    geometry.resize(_width_height(transform.size), transform.interpolation, source_of(transform))


@_places(T.RandomHorizontalFlip, T.RandomVerticalFlip)
def _flip(transform: T.RandomHorizontalFlip, geometry: Geometry, draw: Draw) -> None:
    geometry.flip(int(isinstance(transform, T.RandomVerticalFlip)), draw(1)[:, 0] < transform.p)
