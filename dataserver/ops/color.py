"""Changes between RGB, BGR and grey. Only making grey costs a pass over the pixels."""

import numpy as np

from dataserver.codecs.base import Box, Image, StoredJpeg, recolored_jpeg
from dataserver_client.common.schema import Array, Color, Column
from dataserver_client.errors import UsageError

_LUMA = (19595, 38470, 7471)  # ITU-R 601 in 16 fractional bits, which is Pillow's "L"


def recolor(pixels: Array, stored: Color | None, wanted: Color) -> Array:
    """Channels are the last axis. A fourth one is alpha, and is dropped."""
    channels = pixels.shape[-1]
    if channels == 1:
        return pixels if wanted == "gray" else np.broadcast_to(pixels, (*pixels.shape[:-1], 3))
    if channels not in (3, 4):
        raise UsageError(
            f'images of {channels} channels cannot be converted to color="{wanted}". Leave out '
            "`color`"
        )
    rgb = pixels[..., 2::-1] if stored == "bgr" else pixels[..., :3]
    if wanted != "gray":
        return rgb[..., ::-1] if wanted == "bgr" else rgb
    if not rgb.strides[-1]:
        return rgb[..., :1]
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        total = sum(rgb[..., c : c + 1] * np.uint32(weight) for c, weight in enumerate(_LUMA))
        return np.asarray((total + 0x8000) >> 16, pixels.dtype)
    weighted = sum(rgb[..., c : c + 1] * (weight / 65536) for c, weight in enumerate(_LUMA))
    return np.asarray(weighted if pixels.dtype.kind == "f" else np.rint(weighted), pixels.dtype)


class _Recolored:
    def __init__(self, image: Image, stored: Color | None, wanted: Color) -> None:
        self.size = image.size
        self.inner = image
        self._stored = stored
        self._wanted = wanted

    def pixels(self, box: Box) -> Array:
        return recolor(self.inner.pixels(box), self._stored, self._wanted)

    @property
    def channels(self) -> int:
        return 1 if self._wanted == "gray" else 3

    def stored_jpeg(self) -> StoredJpeg | None:
        return recolored_jpeg(self.inner, self._stored or "rgb", self._wanted)


def recolor_column(column: Column, stored: Color | None, wanted: Color) -> Column:
    if isinstance(column, np.ndarray):
        return recolor(column, stored, wanted)
    return [_Recolored(image, stored, wanted) for image in column]
