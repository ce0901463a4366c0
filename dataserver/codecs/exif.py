"""The EXIF tags of an image file, read without decoding it."""

import re
from collections.abc import Mapping
from typing import Any

from dataserver.codecs.base import EXIF_ORIENTATION, Image
from dataserver_client.errors import BadRecordError

# The keys of a PIL image's `info` in which Pillow looks for tags.
_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_PNG_CHUNK = re.compile(b"eXIf")


def tags_of(image: Image) -> dict[str, Any]:
    """Return the tags as in a PIL image's `info`, or none if they are applied or ignored."""
    from dataserver.codecs.pillow import UPRIGHT_FORMATS, opened

    file: Any = image
    while hasattr(file, "inner"):  # such a wrapper changes only the values of the pixels
        file = file.inner
    if getattr(file, "ignores_exif", True):
        return {}
    try:
        with opened(file.data) as found:
            if found.format in UPRIGHT_FORMATS:
                return {}
            if found.format == "PNG" and _PNG_CHUNK.search(file.data.data):
                found.getexif()  # this finds a chunk that follows the pixels too
            return {key: found.info[key] for key in _KEYS if key in found.info}
    except BadRecordError:  # damaged tags need not mean damaged pixels
        return {}


def orientation_in(info: Mapping[str, Any]) -> int:
    """Return the EXIF orientation, from 1 to 8."""
    if not any(key in info for key in _KEYS):
        return 1
    import PIL.Image

    holder = PIL.Image.Image()
    holder.info = dict(info.items())
    try:
        orientation = holder.getexif().get(EXIF_ORIENTATION)
    except Exception:  # Pillow fails in many ways on damaged tags
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
