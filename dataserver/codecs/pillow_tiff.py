"""What Pillow would make of a TIFF, as its tags tell."""

import re
from typing import Any, NamedTuple

from dataserver.codecs.headers import BITS_PER_SAMPLE

_COMPRESSION, _PHOTOMETRIC, _DESCRIPTION, _SAMPLES_PER_PIXEL, _PLANAR = 259, 262, 270, 277, 284
_EXTRA_SAMPLES, _SAMPLE_FORMAT, _IMAGE_DEPTH = 338, 339, 32997
_SIGNED = 2
_USUAL_COMPRESSIONS = (*range(1, 9), 32771, 32773, 32809, 32946, 34925, 50000)
_STACK = re.compile(r'\nimages=|"truncated"')  # as ImageJ and tifffile describe one


class TiffFacts(NamedTuple):
    is_exact: bool  # Pillow also opens some files that it misreads.
    has_all_bands: bool
    is_premultiplied: bool  # Pillow divides such colours by their alpha.
    is_inverted: bool  # Zero is white.
    may_have_pages: bool


def tiff_facts(image: Any) -> TiffFacts:
    """`image` is a TIFF that Pillow has opened."""
    tags = image.tag_v2
    bits, is_signed = max(tags.get(BITS_PER_SAMPLE, (1,))), _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    compression, bands = tags.get(_COMPRESSION, 1), tags.get(_SAMPLES_PER_PIXEL, 1)
    has_all_bands = len(image.getbands()) >= bands
    is_premultiplied, is_inverted = 1 in tags.get(_EXTRA_SAMPLES, ()), tags.get(_PHOTOMETRIC) == 0
    if compression not in _USUAL_COMPRESSIONS or tags.get(_IMAGE_DEPTH, 1) != 1:
        is_exact = False
    elif tags.get(_PLANAR) == 2 and bands > 1:
        is_exact = image.mode in ("RGB", "RGBA", "CMYK") and has_all_bands
        is_exact &= compression != 1 or (bits == 8 and not is_premultiplied)
    elif image.mode in ("I", "F"):
        is_swapped = tags.prefix == b"MM" and compression != 1
        is_exact = not is_swapped and (image.mode == "F" or is_signed)
    else:
        is_exact = not is_signed and not (bits > 8 and is_inverted)
    may_have_pages = image.is_animated or bool(_STACK.search(str(tags.get(_DESCRIPTION))))
    return TiffFacts(is_exact, has_all_bands, is_premultiplied, is_inverted, may_have_pages)
