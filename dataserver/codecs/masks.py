"""A mask file's stored values: palette indices and samples, with no expansion or rescaling."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from dataserver.codecs.base import Image
from dataserver.codecs.headers import netpbm_largest
from dataserver.codecs.stored import reopened
from dataserver_client.common.schema import Array

# Pillow's name for how grey samples are stored: the bits of each, and whether it inverts them.
_NARROW_GREY = re.compile(r"[1L];([24]?)(I?)R?")


def as_stored(image: Image) -> Image:
    """The same image, as (height, width, stored channels) of the stored type."""
    while hasattr(image, "as_opened"):  # `depth` has wrapped it
        image = image.as_opened
    return reopened(image, _stored_values)


def _stored_values(image: Any) -> Callable[[Any], Array]:
    """Undoes, for a part of this image, what Pillow does to make samples fit for display."""
    arguments = image.tile[0][3] if image.tile else ""
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    largest = netpbm_largest(image) if image.format == "PPM" else 255
    narrow = _NARROW_GREY.fullmatch(raw_mode)
    if narrow and narrow[1]:
        largest = 2 ** int(narrow[1]) - 1
    elif image.mode == "1":
        largest = 1

    def convert(part: Any) -> Array:
        values: Array = np.asarray(part)
        if image.mode == "1":
            values = (values.view(np.uint8) != 0).view(np.uint8) * np.uint8(255)
        if narrow and narrow[2]:
            values = ~values
        return values if largest == 255 else np.rint(values * (largest / 255)).astype(np.uint8)

    return convert
