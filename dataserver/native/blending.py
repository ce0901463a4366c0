"""Blends one row of floats into another, as MixUp does."""

import numpy as np

from dataserver.native import extension
from dataserver_client.common.bfloat16 import to_bfloat16
from dataserver_client.common.schema import Array

_TYPES = {"<f4": 0, "<f2": 1, "<u2": 2}


def blend_row(target: Array, other: Array, weight: float) -> None:
    """Set `target` to `other * (1 - weight) + target * weight`, rounding after each operation.

    Both are contiguous floats of one shape and dtype, where uint16 stands for bfloat16. As in
    torch, the weights are rounded to float32 unless the items are wider than that.
    """
    if target.shape != other.shape or target.dtype != other.dtype:
        raise ValueError("the rows must have one shape and dtype")
    if target.dtype.kind != "f" and target.dtype != np.uint16:
        raise ValueError("the rows must hold floats")
    if not target.flags.c_contiguous or not other.flags.c_contiguous:
        raise ValueError("a buffer is not contiguous")
    target, other, done = target.reshape(-1), other.reshape(-1), 0
    if extension.compiled and target.dtype.str in _TYPES:
        done = extension.compiled.blend_row(
            target, other, _TYPES[target.dtype.str], weight, 1 - weight
        )
    if done < len(target):
        with np.errstate(all="ignore"):
            parts = _scaled(other[done:], 1 - weight), _scaled(target[done:], weight)
            target[done:] = _narrowed(_widened(parts[0]) + _widened(parts[1]), target.dtype)


def _scaled(values: Array, weight: float) -> Array:
    wide = _widened(values)
    return _narrowed(wide * wide.dtype.type(weight), values.dtype)


def _widened(values: Array) -> Array:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def _narrowed(values: Array, dtype: np.dtype[np.generic]) -> Array:
    return to_bfloat16(values) if dtype == np.uint16 else values.astype(dtype, copy=False)
