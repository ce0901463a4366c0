"""Crops, pads and flips a whole batch."""

from typing import Literal

import numpy as np

from dataserver.native import extension
from dataserver_client.common.schema import Array, Indices

Padding = Literal["constant", "edge", "reflect", "symmetric"]

_PADDINGS = {"constant": 0, "edge": 1, "reflect": 2, "symmetric": 3}
_FARTHEST_CORNER = 1 << 40


def cut(
    source: Array,
    target: Array,
    corners: Indices,
    flips: Array,
    mode: Padding = "constant",
    fill: Array | None = None,
) -> None:
    """Copy one window of each image in `source` (N, H, W, C) to `target` (N, h, w, C).

    The arrays have one dtype and any strides. `corners` (N, 2) holds each window's (x, y). What
    lies outside the image is padded as by `numpy.pad` with `mode`; the constant is `fill`, one
    value a channel, or zero. `flips` (N, 2) then mirrors the window (horizontally, vertically).
    """
    padding = _PADDINGS.get(mode)
    if padding is None:
        raise ValueError(f"mode must be one of {sorted(_PADDINGS)}: {mode!r}")
    if source.dtype != target.dtype:
        raise ValueError(f"the source is {source.dtype} but the target is {target.dtype}")
    if source.ndim != 4 or target.ndim != 4 or source.shape[::3] != target.shape[::3]:
        raise ValueError("source and target must be (N, height, width, C), with N and C alike")
    corners = np.ascontiguousarray(corners, np.int64)
    flips = np.ascontiguousarray(flips, np.bool_)
    if not corners.shape == flips.shape == (len(source), 2):
        raise ValueError("corners and flips must have the shape (N, 2)")
    constant = np.zeros(source.shape[3], source.dtype)
    if fill is not None:
        constant[...] = fill
    if extension.compiled and not source.dtype.hasobject:
        extension.compiled.cut(source, target, corners, flips, padding, constant)
        return
    if (corners < -_FARTHEST_CORNER).any() or (corners > _FARTHEST_CORNER).any():
        raise ValueError("a corner is out of range")
    if not target.size:
        return
    if not source.size:
        raise ValueError("the source images are empty")
    _cut_in_python(source, target, corners, flips, mode, constant)


def _cut_in_python(
    source: Array, target: Array, corners: Indices, flips: Array, mode: Padding, constant: Array
) -> None:
    height, width = target.shape[1:3]
    inside = (corners >= 0) & (corners <= (source.shape[2] - width, source.shape[1] - height))
    if inside.all():
        for i, (x, y, across, down) in enumerate(np.hstack([corners, 1 - 2 * flips]).tolist()):
            target[i] = source[i, y : y + height, x : x + width][::down, ::across]
        return
    columns, outside_columns = _positions(corners[:, 0], flips[:, 0], width, source.shape[2], mode)
    rows, outside_rows = _positions(corners[:, 1], flips[:, 1], height, source.shape[1], mode)
    target[...] = source[np.arange(len(source))[:, None, None], rows[:, :, None], columns[:, None]]
    if mode == "constant":
        target[outside_rows[:, :, None] | outside_columns[:, None]] = constant


def _positions(
    starts: Indices, flips: Array, count: int, length: int, mode: Padding
) -> tuple[Indices, Array]:
    """Return the source index of each window's rows or columns, and which are padding."""
    steps = np.arange(count)
    positions = starts[:, None] + np.where(flips[:, None], steps[::-1], steps)
    outside = (positions < 0) | (positions >= length)
    if mode in ("constant", "edge"):
        return positions.clip(0, length - 1), outside
    repeat = int(mode == "symmetric")
    period = max(2 * (length - 1 + repeat), 1)
    positions %= period
    return np.where(positions < length, positions, period - repeat - positions), outside
