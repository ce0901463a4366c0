"""Resizes as torchvision does, where the extension's resize would give other pixels.

That is so for images other than 8-bit grey and RGB, for tensors, and for the masks of v2.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from dataserver.usercode.call import blaming_record
from dataserver.usercode.traits import (
    CODED_MODES,
    NATIVE_MODES,
    TENSOR,
    Traits,
    as_input,
    as_pil,
    pixels_of_pil,
)
from dataserver_client.common.schema import Array
from dataserver_client.usercode.provenance import ALIASED, is_from_v2

# It resizes a whole image to (width, height).
Resizer: TypeAlias = Callable[[Array, Sequence[int]], Array]


def resizer_for(
    kernel: str | None, source: Sequence[str], traits: Traits, is_mask: bool
) -> Resizer | None:
    """Returns None where the extension's resize is right."""
    if not kernel:
        return None
    if is_mask:
        return _resize_mask if is_from_v2(source) else None
    if source and traits.form == TENSOR:
        return functools.partial(_resize_tensor, kernel, source)
    if traits.mode in CODED_MODES or (source and traits.mode not in NATIVE_MODES):
        return functools.partial(_resize_pil, kernel, traits)
    return None


def _resize_mask(pixels: Array, size: Sequence[int]) -> Array:
    """Resize as torch does. It takes the pixel under a new pixel's corner, not its centre."""

    def nearest(length: int, new_length: int) -> Array:
        places = np.arange(new_length, dtype=np.float32) * (np.float32(length) / new_length)
        return np.minimum(places.astype(np.intp), length - 1)

    rows, columns = nearest(pixels.shape[0], size[1]), nearest(pixels.shape[1], size[0])
    return pixels[rows].take(columns, axis=1)


def _resize_pil(kernel: str, traits: Traits, pixels: Array, size: Sequence[int]) -> Array:
    from PIL import Image

    resampling = Image.Resampling[kernel.upper()]
    with blaming_record():
        return pixels_of_pil(as_pil(pixels, traits).resize(tuple(size), resampling))


def _resize_tensor(kernel: str, source: Sequence[str], pixels: Array, size: Sequence[int]) -> Array:
    from torchvision.transforms import InterpolationMode, functional, v2

    resize = v2.functional.resize if is_from_v2(source) else functional.resize
    resized = resize(
        as_input(pixels, "tensor"),
        [size[1], size[0]],
        InterpolationMode(kernel),
        antialias=ALIASED not in source,
    )
    planes: Array = resized.numpy()
    return planes.transpose(1, 2, 0)
