"""An image file's stored values: palette indices and samples, with no expansion or rescaling."""

import re
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.codecs.images import _Turned
from dataserver.codecs.jpeg import JpegImage
from dataserver.codecs.pillow import PillowImage
from dataserver_client.errors import BadRecordError
from dataserver_client.schema import Array

# Pillow's name for how grey samples are stored: the bits of each, and whether it inverts them.
_NARROW_GREY = re.compile(r"[1L];([24]?)(I?)R?")
_WIDE_COLOUR = re.compile(r"(LA|RGB[AXa]?|CMYK);16[BLN]")


def as_stored(image: Image) -> Image:
    """The same image, as (height, width, stored channels) of the stored type."""
    if isinstance(image, _Turned):
        return _Turned(as_stored(image.stored), image.orientation)
    if isinstance(image, JpegImage | PillowImage):
        return _Mask(image.data, image.size)
    return image


class _Mask(PillowImage):
    def pixels(self, box: Box) -> Array:
        with self.opened() as image:
            values = _stored_values(image)
        whole = ArrayImage(values.reshape(*values.shape[:2], -1))
        if whole.size != self.size:
            raise BadRecordError(f"the {self.format} image is not the size that its header says")
        return whole.pixels(box)


def _stored_values(image: Any) -> Array:
    """Undoes what Pillow does to make samples fit for display."""
    codec, _, _, arguments = image.tile[0] if image.tile else ("", 0, 0, "")
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    # Netpbm files name their largest value, which Pillow stretches to the type's.
    largest = int(arguments[-1]) if codec.startswith("ppm") and image.mode != "1" else 0
    if _WIDE_COLOUR.fullmatch(raw_mode) or (image.mode == "RGB" and largest > 255):
        raise BadRecordError(
            "the mask has several channels of 16 bits, which cannot be read without loss; "
            "save it with one channel, or with 8 bits"
        )
    values: Array = np.asarray(image)
    if image.mode == "1":
        values = (values.view(np.uint8) != 0).view(np.uint8) * np.uint8(255)
        largest = 1
    elif image.mode == "I" and image.format != "TIFF":
        values = values.astype(np.uint16)
    if narrow := _NARROW_GREY.fullmatch(raw_mode):
        largest = 2 ** int(narrow[1]) - 1 if narrow[1] else largest
        values = ~values if narrow[2] else values
    if largest:
        values = np.rint(values * (largest / np.iinfo(values.dtype).max)).astype(values.dtype)
    return values.astype(values.dtype.newbyteorder("="), copy=False)
