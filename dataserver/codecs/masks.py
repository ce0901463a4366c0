"""An image file's stored values: palette indices and samples, with no expansion or rescaling."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from dataserver.codecs.base import Box, Image
from dataserver.codecs.images import OrientedImage
from dataserver.codecs.jpeg import JpegImage
from dataserver.codecs.pillow import PillowImage
from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError

# Pillow's name for how grey samples are stored: the bits of each, and whether it inverts them.
_NARROW_GREY = re.compile(r"[1L];([24]?)(I?)R?")
_WIDE_COLOUR = re.compile(r"(LA|RGB[AXa]?|CMYK);16[BLN]")


def as_stored(image: Image) -> Image:
    """The same image, as (height, width, stored channels) of the stored type."""
    if isinstance(image, OrientedImage):
        return OrientedImage(as_stored(image.stored), image.orientation)
    if isinstance(image, JpegImage | PillowImage):
        mask = _Mask(image.data, image.size)
        mask.ignores_exif = image.ignores_exif
        return mask
    return image


class _Mask(PillowImage):
    def pixels(self, box: Box) -> Array:
        with self.opened() as image:
            values = self.converted(image, box, _stored_values(image))
        return values.reshape(*values.shape[:2], -1)


def _stored_values(image: Any) -> Callable[[Any], Array]:
    """Undoes, for a part of this image, what Pillow does to make samples fit for display."""
    codec, _, _, arguments = image.tile[0] if image.tile else ("", 0, 0, "")
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    # Netpbm files name their largest value, which Pillow stretches to the type's.
    largest = int(arguments[-1]) if codec.startswith("ppm") and image.mode != "1" else 0
    if _WIDE_COLOUR.fullmatch(raw_mode) or (image.mode == "RGB" and largest > 255):
        raise BadRecordError(
            "the mask has several channels of 16 bits, which cannot be read without loss; "
            "save it with one channel, or with 8 bits"
        )
    narrow = _NARROW_GREY.fullmatch(raw_mode)
    if narrow and narrow[1]:
        largest = 2 ** int(narrow[1]) - 1
    elif image.mode == "1":
        largest = 1

    def convert(part: Any) -> Array:
        values: Array = np.asarray(part)
        if image.mode == "1":
            values = (values.view(np.uint8) != 0).view(np.uint8) * np.uint8(255)
        elif image.mode == "I" and image.format != "TIFF":
            values = values.astype(np.uint16)
        if narrow and narrow[2]:
            values = ~values
        if largest:
            values = np.rint(values * (largest / np.iinfo(values.dtype).max)).astype(values.dtype)
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    return convert
