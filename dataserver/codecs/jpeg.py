"""The quick route for the JPEGs on which simplejpeg and Pillow agree."""

import numpy as np

from dataserver.codecs.base import Box
from dataserver_client.common.schema import Array, Bytes

try:
    from simplejpeg import decode_jpeg, decode_jpeg_header

    QUICK = True
except ImportError:  # its wheels lag behind new Pythons, and it is hard to build
    QUICK = False

SLOW_NOTICE = "simplejpeg is not installed, so JPEGs decode more slowly, through Pillow"

# What to ask the decoder for, by the file's colour space. CMYK would differ from Pillow's.
_OUTPUTS = {"YCbCr": "RGB", "RGB": "RGB", "Gray": "GRAY"}


class JpegImage:
    __slots__ = ("_output", "data", "ignores_exif", "size")

    def __init__(self, data: Bytes, size: tuple[int, int], output: str) -> None:
        self.data = data
        self.size = size
        self.ignores_exif = False
        self._output = output

    def pixel_bytes(self) -> int:
        """Pillow's figure, since it takes over if the file has a flaw."""
        from dataserver.codecs.pillow import PillowImage

        return PillowImage(self.data).pixel_bytes()

    def pixels(self, box: Box) -> Array:
        try:
            whole = self.decode(self.data)
        except ValueError:  # Pillow decides: it accepts some flaws, and says what the others are
            from dataserver.codecs.pillow import PillowImage

            return PillowImage(self.data, self.size).pixels(box)
        left, top, width, height = box
        return whole[top : top + height, left : left + width]

    def decode(self, data: Bytes) -> Array:
        """All of a JPEG in this one's colour space, as RGB. Raises ValueError for any flaw."""
        pixels: Array = decode_jpeg(data, self._output)
        if self._output == "RGB":
            return pixels
        return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def open_jpeg(data: Bytes) -> JpegImage | None:
    """None for a file that is better left to Pillow."""
    if not QUICK:
        return None
    try:
        height, width, space, _ = decode_jpeg_header(data)
        return JpegImage(data, (width, height), _OUTPUTS[space])
    except (ValueError, KeyError):
        return None
