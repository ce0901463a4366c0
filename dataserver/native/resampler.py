"""Pillow's resize, between arrays of any strides."""

from typing import Literal

import numpy as np

from dataserver.native import extension
from dataserver_client.common.augmenting import FILTERS
from dataserver_client.common.schema import Array, Indices

Interpolation = Literal["bilinear", "bicubic", "nearest"]

_LONGEST_SIDE = 1 << 24  # Pillow holds lengths in float32, which is exact up to here.


def resize(
    source: Array,
    target: Array,
    size: tuple[int, int],
    origin: tuple[int, int],
    interpolation: Interpolation,
) -> None:
    """Resize `source` to `size` (width, height) and write the window at `origin` (x, y).

    Both arrays are (height, width, channels) of one dtype, with any strides; the window has the
    target's shape. The pixels are those of two Pillow calls on each channel, horizontal and then
    vertical. Types other than uint8 are filtered in float32; integers are then rounded and
    clipped.
    """
    kernel = _kernel(source, target, interpolation)
    if extension.compiled and source.dtype == np.uint8:
        extension.compiled.resize(source, target, *size, *origin, kernel)
        return
    _check(source, target, size, origin)
    if not target.size:
        return
    rows = slice(origin[1], origin[1] + target.shape[0])
    columns = slice(origin[0], origin[0] + target.shape[1])
    if size == (source.shape[1], source.shape[0]):
        target[...] = source[rows, columns]
    elif interpolation == "nearest":
        target[...] = source[_nearest(source.shape[0], size[1])[rows]][
            :, _nearest(source.shape[1], size[0])[columns]
        ]
    elif source.dtype == np.uint8 and source.shape[2] == 3:
        target[...] = _filter(source, size, interpolation)[rows, columns]
    else:
        for channel in range(source.shape[2]):
            plane = _filter(source[..., channel], size, interpolation)[rows, columns]
            target[..., channel] = rounded_like(plane, target)


def resize_batch(
    source: Array, target: Array, plan: Indices, flips: Array, interpolation: Interpolation
) -> None:
    """`resize` a box of each image in `source` (N, H, W, C) to `target` (N, h, w, C).

    A row of `plan` (N, 8) holds the box (left, top, width, height), its new size and the window's
    origin. `flips` (N, 2) then mirrors the window (horizontally, vertically).
    """
    kernel = _kernel(source, target, interpolation)
    plan, flips = np.ascontiguousarray(plan, np.int64), np.ascontiguousarray(flips, np.bool_)
    if source.ndim != 4 or target.ndim != 4 or source.shape[::3] != target.shape[::3]:
        raise ValueError("source and target must be (N, height, width, C), with N and C alike")
    if (plan.shape, flips.shape) != ((len(source), 8), (len(source), 2)):
        raise ValueError("the plan must have the shape (N, 8), and flips (N, 2)")
    if extension.compiled and source.dtype == np.uint8:
        extension.compiled.resize_batch(source, target, plan, flips, kernel)
        return
    for i, row in enumerate(np.hstack([plan, 1 - 2 * flips]).tolist()):
        left, top, width, height, new_width, new_height, x, y, across, down = row
        box = source[i, top : top + height, left : left + width]
        if min(left, top) < 0 or box.shape[:2] != (height, width):
            raise ValueError("a box lies outside its image")
        resize(box, target[i, ::down, ::across], (new_width, new_height), (x, y), interpolation)


def _kernel(source: Array, target: Array, interpolation: str) -> int:
    kernel = FILTERS.get(interpolation)
    if kernel is None:
        raise ValueError(f"interpolation must be one of {sorted(FILTERS)}: {interpolation!r}")
    if source.dtype != target.dtype:
        raise ValueError(f"the source is {source.dtype} but the target is {target.dtype}")
    return kernel


def _check(source: Array, target: Array, size: tuple[int, int], origin: tuple[int, int]) -> None:
    if source.ndim != 3 or target.ndim != 3 or source.shape[2] != target.shape[2]:
        raise ValueError("source and target must be (height, width, channels), channels alike")
    if not all(1 <= side <= _LONGEST_SIDE for side in (*size, *source.shape[:2])):
        raise ValueError(f"every side must be from 1 to {_LONGEST_SIDE}")
    height, width, _ = target.shape
    if not (0 <= origin[0] <= size[0] - width and 0 <= origin[1] <= size[1] - height):
        raise ValueError("the window lies outside the resized image")


def _nearest(length: int, new_length: int) -> Array:
    # Pillow uses a running sum too. A product would round differently at some pixel boundaries.
    steps = np.full(new_length, length / new_length)
    steps[0] /= 2
    indices: Array = np.minimum(np.cumsum(steps).astype(np.intp), length - 1)
    return indices


def _filter(pixels: Array, size: tuple[int, int], interpolation: str) -> Array:
    from PIL import Image

    kernel = Image.Resampling[interpolation.upper()]
    dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
    image = Image.fromarray(np.ascontiguousarray(pixels, dtype))
    return np.asarray(image.resize((size[0], image.height), kernel).resize(size, kernel))


def rounded_like(plane: Array, target: Array) -> Array:
    if plane.dtype == np.uint8 or target.dtype.kind not in "iub":
        return plane
    if target.dtype.kind == "b":
        return plane >= 0.5
    limits = np.iinfo(target.dtype)
    # As a double, the largest 64-bit integer rounds up and out of range.
    largest = np.nextafter(float(limits.max), 0) if limits.bits == 64 else limits.max
    clipped: Array = np.rint(plane.astype(np.float64)).clip(limits.min, largest)
    return clipped
