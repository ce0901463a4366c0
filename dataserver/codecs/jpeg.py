"""The fast path, for the JPEGs on which simplejpeg and Pillow agree."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dataserver import native
from dataserver.codecs.base import Box, StoredJpeg
from dataserver_client.common.schema import Array, Bytes

try:
    from simplejpeg import decode_jpeg, decode_jpeg_header

    HAS_SIMPLEJPEG = True
except ImportError:  # its wheels lag behind new Pythons, and it is hard to build
    HAS_SIMPLEJPEG = False

SLOW_NOTICE = "simplejpeg is not installed, so JPEGs decode more slowly, through Pillow"

# What to ask the decoder for, by the file's colour space. CMYK would differ from Pillow's.
_OUTPUTS = {"YCbCr": "RGB", "RGB": "RGB", "Gray": "GRAY"}
# Indexing a scan costs half a decode, so it is put off for a box that covers more than this.
_INDEXED_UP_TO = 0.9
_PIXELS_PER_MARK_BYTE = 20


class JpegImage:
    """A JPEG whose header has been read. It is decoded when its pixels are asked for."""

    __slots__ = ("_output", "data", "ignores_exif", "size")

    def __init__(self, data: Bytes, size: tuple[int, int], output: str) -> None:
        self.data = data
        self.size = size
        self.ignores_exif = False
        self._output = output

    def pixel_bytes(self) -> int:
        """Return Pillow's memory estimate, because Pillow takes over if the file has a flaw."""
        from dataserver.codecs.unusual import open_general

        return open_general(self.data).pixel_bytes()

    def pixels(self, box: Box) -> Array:
        try:
            whole = self.decode(self.data)
        except ValueError:  # Pillow decides: it accepts some flaws, and says what the others are
            from dataserver.codecs.unusual import open_general

            return open_general(self.data, self.size).pixels(box)
        left, top, width, height = box
        return whole[top : top + height, left : left + width]

    def stored_jpeg(self) -> StoredJpeg:
        return StoredJpeg(self.data, "rgb", 1, self.size)

    def decode(self, data: Bytes) -> Array:
        """Decode a whole JPEG with this one's colour space to RGB. Raises ValueError for a flaw."""
        pixels: Array = decode_jpeg(data, self._output)
        if self._output == "RGB":
            return pixels
        return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


class IndexedJpeg:
    """Decodes only the box that is asked for, with the same pixels as a full decode.

    `entry[number]` is the file's index (its marks), False if it can have none, or None if that is
    not known yet. An unknown index is made and put there if `has_room` accepts its size.
    """

    __slots__ = ("_entry", "_has_room", "_image", "_number", "size")

    def __init__(
        self, image: JpegImage, entry: list[Any], number: int, has_room: Callable[[int], bool]
    ) -> None:
        self.size = image.size
        self._image = image
        self._entry = entry
        self._number = number
        self._has_room = has_room

    def pixels(self, box: Box) -> Array:
        image, marks = self._image, self._entry[self._number]
        area = self.size[0] * self.size[1]
        if box.width * box.height > _INDEXED_UP_TO * area:
            return image.pixels(box)
        if marks is None and self._has_room(area // _PIXELS_PER_MARK_BYTE):
            found = native.jpeg_marks(image.data)
            marks = self._entry[self._number] = np.frombuffer(found, np.uint8) if found else False
        spliced = isinstance(marks, np.ndarray) and native.jpeg_splice(image.data, marks, *box)
        if not spliced:
            return image.pixels(box)
        small, left, top = spliced
        try:
            pixels = image.decode(np.frombuffer(small, np.uint8))
        except ValueError:
            return image.pixels(box)
        return pixels[top : top + box.height, left : left + box.width]


def open_jpeg(data: Bytes) -> JpegImage | None:
    """Read the header, or return None for a file that Pillow should decode."""
    if not HAS_SIMPLEJPEG:
        return None
    try:
        height, width, space, _ = decode_jpeg_header(data)
        return JpegImage(data, (width, height), _OUTPUTS[space])
    except (ValueError, KeyError):
        return None
