"""An image whose pixels are made only when, and only where, they are needed."""

from typing import NamedTuple, Protocol

from dataserver_client.common.schema import Array

EXIF_ORIENTATION = 0x112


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


class ArrayImage:
    """Pixels that exist already, as (height, width, channels)."""

    __slots__ = ("array", "size")

    def __init__(self, array: Array) -> None:
        self.array = array
        self.size = (array.shape[1], array.shape[0])

    def pixels(self, box: Box) -> Array:
        left, top, width, height = box
        return self.array[top : top + height, left : left + width]
