"""Turns a batch of pixels into floating-point values."""

import numpy as np

from dataserver.native import extension
from dataserver_client.common.schema import Array


def lookup(source: Array, table: Array, target: Array) -> None:
    """Set `target` to `table[channel, source]`.

    `source` is uint8 (N, H, W, C), `table` is (C, 256) with items of 2 or 4 bytes, and `target`
    has the source's shape and the table's dtype. All may have any strides.
    """
    _check_shapes(source, target)
    if source.dtype != np.uint8 or table.dtype != target.dtype or table.itemsize not in (2, 4):
        raise ValueError("need a uint8 source, and a table and target of one 2- or 4-byte dtype")
    if table.shape != (source.shape[3], 256):
        raise ValueError("the table must have the shape (C, 256)")
    if extension.compiled:
        extension.compiled.lookup(source, np.ascontiguousarray(table), target)
        return
    for channel, levels in enumerate(table):
        target[..., channel] = levels[source[..., channel]]


def subtract_scale(source: Array, mean: Array, scale: float, target: Array) -> None:
    """Set `target` to `(source - mean) * scale`, rounding to float32 after each operation.

    `source` is uint8 or float32 (N, H, W, C); `mean` and `target` are float32 of that shape. All
    may have any strides.
    """
    _check_shapes(source, mean, target)
    if source.dtype not in (np.uint8, np.float32) or not mean.dtype == target.dtype == np.float32:
        raise ValueError("need a uint8 or float32 source, and a float32 mean and target")
    if extension.compiled:
        extension.compiled.subtract_scale(source, mean, scale, target)
        return
    with np.errstate(all="ignore"):
        np.subtract(source, mean, out=target)
        target *= np.float32(scale)


def _check_shapes(*arrays: Array) -> None:
    if any(array.ndim != 4 or array.shape != arrays[0].shape for array in arrays):
        raise ValueError("the arrays must have one shape, (N, height, width, C)")
