"""Opens an image file of any common kind, by its content."""

from typing import Any

from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.codecs.jpeg import open_jpeg
from dataserver.codecs.limits import SMALL_PIXELS, check_memory, image_settings
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import BadRecordError

MAX_PIXELS = 1 << 28  # 16,384 square; the largest camera sensors have 200 million

_MOST_PIXELS = 1 << 30  # beyond which Pillow opens no file

# For each EXIF orientation: swap the axes, then step through rows and columns this way.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def open_image(data: Bytes, exif_orientation: bool = False) -> Image:
    """Read the header only; `data` must stay valid until the pixels have been asked for.

    Pixels are (height, width, 3) uint8 RGB: the first frame, without alpha, as Pillow converts it,
    but with 16-bit samples scaled. This and `pixels` raise BadRecordError for a bad file.
    """
    image: Any = open_jpeg(data) if data[:2].tobytes() == b"\xff\xd8" else None
    orientation = 1
    if image is None or exif_orientation:
        from dataserver.codecs.pillow import PillowImage

        general = PillowImage(data)
        image = image or general
    width, height = image.size
    most = MAX_PIXELS
    if settings := image_settings.get():
        most = min(settings.max_pixels or most, _MOST_PIXELS)
        image.ignores_exif = settings.ignores_exif
    if not 0 < width * height <= most:
        advice = "; `max_pixels` sets it" if 0 < width * height <= _MOST_PIXELS else ""
        raise BadRecordError(
            f"the image is {width}x{height}, and the limit is 1 to {most:,} pixels{advice}"
        )
    if width * height > SMALL_PIXELS:
        check_memory(image.size, image.pixel_bytes())
    if exif_orientation:
        orientation = general.orientation()
    return image if orientation == 1 else _Turned(image, orientation)


def clip_deep_samples(image: Any) -> None:
    """Have samples of more than 8 bits clipped, as Pillow's `convert("RGB")` does, not scaled."""
    if hasattr(image, "clips"):
        image.clips = True


def all_pixels(image: Image) -> Array:
    return image.pixels(Box(0, 0, *image.size))


class _Turned:
    def __init__(self, stored: Image, orientation: int) -> None:
        self.stored, self.orientation = stored, orientation
        self._swap, self._row_step, self._column_step = _TURNS[orientation]
        self.size = stored.size[::-1] if self._swap else stored.size

    def pixels(self, box: Box) -> Array:
        whole = all_pixels(self.stored)
        whole = whole.swapaxes(0, 1) if self._swap else whole
        return ArrayImage(whole[:: self._row_step, :: self._column_step]).pixels(box)
