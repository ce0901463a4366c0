"""What Pillow makes of a TIFF. Each function takes an image that Pillow has opened."""

from contextlib import suppress
from typing import Any

from dataserver.codecs import notes
from dataserver.codecs.headers import BITS_PER_SAMPLE
from dataserver.codecs.tiff import TiffSamples
from dataserver_client.common.schema import Bytes
from dataserver_client.errors import BadRecordError

# These are TIFF's tags, and some of their values.
_COMPRESSION, _DESCRIPTION, _SAMPLES_PER_PIXEL, _PLANAR = 259, 270, 277, 284
_PHOTOMETRIC, _EXTRA_SAMPLES, _SAMPLE_FORMAT, _IMAGE_DEPTH, _SIGNED = 262, 338, 339, 32997, 2
_USUAL_COMPRESSIONS = (*range(1, 9), 32771, 32773, 32809, 32946, 34925, 50000)


def has_exact_samples(tiff: Any) -> bool:
    """Whether Pillow decodes a TIFF's samples rightly. It also opens some that it misreads."""
    tags = tiff.tag_v2
    bits, is_signed = max(tags.get(BITS_PER_SAMPLE, (1,))), _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    compression, bands = tags.get(_COMPRESSION, 1), tags.get(_SAMPLES_PER_PIXEL, 1)
    if compression not in _USUAL_COMPRESSIONS or tags.get(_IMAGE_DEPTH, 1) != 1:
        return False
    if tags.get(_PLANAR) == 2 and bands > 1:
        is_right = tiff.mode in ("RGB", "RGBA", "CMYK") and len(tiff.getbands()) == bands
        return is_right and (compression != 1 or (bits == 8 and not is_premultiplied(tiff)))
    if tiff.mode in ("I", "F"):
        is_swapped = tags.prefix == b"MM" and compression != 1
        return not is_swapped and (tiff.mode == "F" or is_signed)
    return not is_signed and not (bits > 8 and is_inverted(tiff))


def is_inverted(tiff: Any) -> bool:
    return bool(tiff.tag_v2.get(_PHOTOMETRIC) == 0)


def is_premultiplied(tiff: Any) -> bool:
    return 1 in tiff.tag_v2.get(_EXTRA_SAMPLES, ())


def has_all_bands(tiff: Any) -> bool:
    return bool(len(tiff.getbands()) >= tiff.tag_v2.get(_SAMPLES_PER_PIXEL, 1))


def note_pages(data: Bytes, image: Any) -> None:
    """Leave a note if the image is a TIFF whose further pages are more than thumbnails."""
    if image.format == "TIFF" and (image.is_animated or _DESCRIPTION in image.tag_v2):
        with suppress(BadRecordError):  # Damage after the first page need not harm that one.
            if note := TiffSamples(data).note:
                notes.pending.add(note)
