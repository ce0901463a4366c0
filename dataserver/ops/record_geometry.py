"""Turns a stage of a Geometry into instructions for a device."""

from typing import Any

import numpy as np

from dataserver import native
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.ops.geometry import AffineStage, Stage
from dataserver_client.common.instructions import Opcode, instructions
from dataserver_client.common.pillow_order import is_vertical_first
from dataserver_client.common.schema import Array, Indices

_PADDINGS = ("constant", "edge", "reflect", "symmetric")
_FILTERS = ("nearest", "bilinear", "bicubic")
_LONGEST_RESIZE = 1 << 16  # One thread finds the nearest pixels of a whole line.
_NEVER_FITS = 1 << 40


def record_stage(images: DeviceImages, stage: Stage, mode: str, fill: Array | None) -> Any:
    if stage.interpolation:
        return _resize(images, stage)
    if not stage.cropped and not stage.flipped:
        return images
    return record_cut(images, stage.window, stage.flips, mode if stage.padding else None, fill)


def record_affine(images: DeviceImages, stage: AffineStage) -> Any:
    if images.dtype != "uint8":
        raise NeedsHost
    kernel: Any = stage.interpolation
    fill = stage.padding.value(np.empty((0, images.channels), np.uint8), is_mask=False)
    return images.then(native.affine_instructions(stage.matrices, stage.size, kernel, fill))


def record_cut(
    images: DeviceImages,
    windows: Indices,
    flips: Array | bool = False,
    mode: str | None = None,
    fill: Array | None = None,
) -> Any:
    """Without a `mode` of padding, the windows must lie inside the images."""
    cut = instructions(Opcode.CUT, windows[:, 2:])
    cut["ints"][:, :2], cut["ints"][:, 2:4] = windows[:, :2], flips
    cut["ints"][:, 4] = _PADDINGS.index(mode or "constant")
    if fill is not None:
        cut["reals"][:, : len(fill)] = fill
    return images.then(cut, reads=None if mode else windows)


def _resize(images: DeviceImages, stage: Stage) -> Any:
    box, window = stage.box, stage.window
    first = np.zeros(len(box), np.intp)  # the axis that each row resizes first
    filters = np.array([_FILTERS.index(x) for x in stage.filters or [str(stage.interpolation)]])
    if stage.like_pillow:
        first[:] = [is_vertical_first(*x) for x in np.hstack([box[:, 2:], stage.size]).tolist()]
    rows, sizes = np.arange(len(box)), box[:, 2:].copy()
    for axis in (first, 1 - first):
        length, new_length = sizes[rows, axis], stage.size[rows, axis]
        sizes[rows, axis] = outputs = window[rows, 2 + axis]
        resample = instructions(Opcode.RESAMPLE_ACROSS, sizes)
        resample["op"] += axis
        ints = resample["ints"]
        ints[:, :2] = box[:, :2] if axis is first else 0
        ints[:, 2], ints[:, 3], ints[:, 4] = length, new_length, window[rows, axis]
        ints[:, 5], ints[:, 6] = stage.flips[rows, axis], filters
        # Each output pixel needs its range, and at most the weights of a bicubic filter.
        scratch = 8 * outputs * (4 * (length // new_length) + 8)
        scratch[new_length > _LONGEST_RESIZE] = _NEVER_FITS
        images = images.then(resample, reads=box if axis is first else None, scratch_bytes=scratch)
    return images.rounded()
