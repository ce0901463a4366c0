"""An image whose pixels are made only when, and only where, they are needed."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from dataserver_client.common.schema import Array, Bytes, Color
from dataserver_client.errors import BadRecordError

EXIF_ORIENTATION = 0x112
# For each EXIF orientation: swap the axes, then step through rows and columns this way.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Image(Protocol):
    """A lazily decoded image. Every way of getting its pixels gives the same values."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""

    def pixels(self, box: Box) -> Array:
        """Decode the box as (height, width, channels), with any strides. Do not write to it."""


class StoredJpeg(NamedTuple):
    """An image that is just a JPEG's pixels, in some channel order and EXIF orientation."""

    data: Bytes
    order: Color
    orientation: int
    size: tuple[int, int]  # as stored


def stored_jpeg(image: Image) -> StoredJpeg | None:
    """An image that has such a file says so with a method of this name."""
    method = getattr(image, "stored_jpeg", None)
    return method() if method else None


def recolored_jpeg(image: Image, stored: Color, wanted: Color) -> StoredJpeg | None:
    """The file of an image whose channels are changed from one order to another."""
    file = stored_jpeg(image)
    if file is None or file.order != stored or stored == "gray" != wanted:
        return None
    return StoredJpeg(file.data, wanted, file.orientation, file.size)


def turned(pixels: Array, orientation: int) -> Array:
    """A view of stored pixels, upright as the EXIF orientation says."""
    swap, row_step, column_step = _ORIENTATIONS.get(orientation, (False, 1, 1))
    return (pixels.swapaxes(0, 1) if swap else pixels)[::row_step, ::column_step]


class ArrayImage:
    """Pixels that exist already, as (height, width, channels)."""

    __slots__ = ("array", "size")

    def __init__(self, array: Array) -> None:
        self.array = array
        self.size = (array.shape[1], array.shape[0])

    def pixels(self, box: Box) -> Array:
        left, top, width, height = box
        return self.array[top : top + height, left : left + width]


class WidenedMask:
    """Gives a mask its field's dtype, whichever narrower one its file was saved with."""

    def __init__(self, mask: Image, dtype: np.dtype[Any], channels: int | None = None) -> None:
        self.size = mask.size
        self.inner, self._dtype, self._channels = mask, dtype, channels

    def pixels(self, box: Box) -> Array:
        values = self.inner.pixels(box)
        channels = values.shape[2]
        if self._channels not in (None, channels) or not np.can_cast(values.dtype, self._dtype):
            raise BadRecordError(
                f"its mask is {values.dtype} with {channels} channel(s), but the others are "
                f"{self._dtype} with {self._channels or channels}; save them all alike"
            )
        return values.astype(self._dtype, copy=False)
