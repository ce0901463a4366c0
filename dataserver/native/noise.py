"""Erases rectangles in images of any dtype, and makes the noise that may fill them."""

from typing import Any

import numpy as np

from dataserver.native import extension
from dataserver_client.common.augmenting import ErasingMode
from dataserver_client.common.schema import Array


def erase(pixels: Array, instruction: Any, bfloat16: bool = False) -> None:
    """Run an ERASE instruction in place, on (height, width, channels).

    With `bfloat16`, the pixels are uint16 that hold such bits.
    """
    left, top, width, height, mode, count, *key = instruction["ints"].tolist()
    planes = pixels[top : top + height, left : left + width].transpose(2, 0, 1)
    if mode == ErasingMode.VALUES:
        values = instruction["reals"][:count, None, None].astype(np.float32)
    else:
        shape = planes.shape if mode == ErasingMode.NOISE else (len(planes), 1, 1)
        values = noise(shape, *key)
    if bfloat16:
        bits = values.view(np.uint32)
        values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest, ties to even
    elif pixels.dtype.kind in "iu":
        values = values.astype(np.int64)  # Negative noise then wraps round, as it does in torch.
    planes[...] = values.astype(pixels.dtype, copy=False)


def noise(shape: tuple[int, ...], first_key: int, second_key: int) -> Array:
    """Standard normal float32 values, which depend only on the two 31-bit keys and their place."""
    values = np.empty(shape, np.float32)
    if extension.compiled:
        extension.compiled.noise(values, first_key, second_key)
        return values
    places = np.arange(values.size, dtype=np.uint32)
    bits = _mixed(_mixed(places + np.uint32(first_key)) ^ np.uint32(second_key))
    return normal_of(bits).reshape(shape)


def _mixed(bits: Array) -> Array:
    bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
    bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
    mixed: Array = bits ^ bits >> 16
    return mixed


def normal_of(bits: Array) -> Array:
    """A standard normal value for each uint32, by the same arithmetic as `normal_of` in C."""
    fraction, exponent = np.frexp((bits & 0xFFFFFF | 1).astype(np.float32))
    ratio = (1 - fraction) / (1 + fraction)
    square = ratio * ratio
    series = ratio * (4 + square * (1.3333333 + square * (0.8 + square * 0.62)))
    root = np.sqrt((25 - exponent).astype(np.float32) * 1.3862944 + series)
    above = 2.515517 + root * (0.802853 + root * 0.010328)
    below = 1 + root * (1.432788 + root * (0.189269 + root * 0.001308))
    value = root - above / below
    signed: Array = np.where(bits >> 31, -value, value)
    return signed
