"""Keeps what an image's pixels do not tell: Pillow's mode, palette and tags, or its type.

Between steps every image is an array. Its traits let it be turned back into what it was.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from dataserver.usercode.columns import is_pil, is_tensor
from dataserver_client.common.schema import Array
from dataserver_client.errors import UsageError

ARRAY, TENSOR = "array", "tensor"
MAX_CHANNELS = 4
# The modes that an array's dtype and channels imply.
IMPLIED_MODES = ("L", "LA", "RGB", "RGBA", "I", "I;16", "F")
# The modes for which our own code gives Pillow's pixels.
NATIVE_MODES = ("", "L", "RGB")
# Blending these modes' bytes gives nonsense, whichever step asks for it.
CODED_MODES = ("P", "PA", "LAB")


class Traits(NamedTuple):
    form: str = ""  # a mode of Pillow's, ARRAY or TENSOR; empty if the pixels tell all
    info: Mapping[Any, Any] = MappingProxyType({})
    palette: tuple[bytes, str] | None = None
    flat: bool = True  # whether one channel had no axis of its own

    @property
    def mode(self) -> str:
        return "" if self.form in (ARRAY, TENSOR) else self.form


PLAIN = Traits()


def traits_of(value: Any) -> Traits:
    if not is_pil(value):
        return Traits(TENSOR if is_tensor(value) else ARRAY, flat=value.ndim == 2)
    palette = None
    if value.mode in ("P", "PA") and value.palette:
        palette = bytes(value.getpalette(value.palette.mode) or ()), value.palette.mode
    return Traits(value.mode, value.info, palette)


def as_input(pixels: Array, form: str, traits: Traits = PLAIN) -> Any:
    """A copy that the user's function may change. `form` is a value of T.Python's `input`."""
    if form == "pil":
        return as_pil(pixels, traits)
    if form == "tensor":
        import torch

        planes = pixels.transpose(2, 0, 1)
        return torch.from_numpy(planes.astype(bool) if traits.mode == "1" else planes.copy())
    return pixels.copy()


def check_for_pil(pixels: Array, traits: Traits) -> None:
    channels = pixels.shape[2]
    known = ("uint8", "uint16", "int32", "float32") if channels == 1 else ("uint8",)
    if not traits.mode and (pixels.dtype.name not in known or channels > MAX_CHANNELS):
        raise UsageError(
            f"Pillow does not support images with {channels} channels of {pixels.dtype}. Wrap the "
            'function as T.Python(fn, input="numpy"), or with input="tensor"'
        )


def as_pil(pixels: Array, traits: Traits) -> Any:
    from PIL import Image

    height, width, channels = pixels.shape
    if traits.mode == "1":
        image = Image.fromarray(pixels[..., 0] != 0)
    elif traits.mode and traits.mode not in IMPLIED_MODES:
        stored = pixels.astype(">u2") if traits.mode == "I;16B" else pixels
        image = Image.frombytes(traits.mode, (width, height), stored.tobytes())
    elif channels == 1:
        image = Image.fromarray(pixels[..., 0].copy())
    elif pixels.strides[2] > pixels.strides[1]:  # planar, which Pillow interleaves faster
        bands = [Image.fromarray(pixels[..., channel]) for channel in range(channels)]
        image = Image.merge({2: "LA", 3: "RGB", 4: "RGBA"}[channels], bands)
    else:
        image = Image.fromarray(pixels if channels == 3 else pixels.copy())
    if traits.palette:
        image.putpalette(*traits.palette)
    image.info = dict(traits.info)
    return image


def pixels_of_pil(image: Any) -> Array:
    """The pixels as (height, width, channels). Mode "1" gives 0 and 255."""
    pixels = np.asarray(image.convert("L") if image.mode == "1" else image)
    return pixels[..., None] if pixels.ndim == 2 else pixels
