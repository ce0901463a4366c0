"""An image file's own sample type and bands: for `depth="stored"`, and for masks."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.codecs.deep import deep_samples
from dataserver.codecs.headers import BITS_PER_SAMPLE, jpeg2000_header, jpeg_header
from dataserver.codecs.images import OrientedImage, check_memory
from dataserver.codecs.jpeg import JpegImage
from dataserver.codecs.pillow import PillowImage
from dataserver.codecs.pillow_tiff import tiff_facts
from dataserver.codecs.tiff import TiffSamples
from dataserver.codecs.unusual import UnusualImage, open_general
from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError

# Given an image that Pillow has opened, it returns what turns a part of that into an array.
Values: TypeAlias = Callable[[Any], Callable[[Any], Array]]
_File: TypeAlias = JpegImage | PillowImage | UnusualImage

_BAND_MODES = {"1": "L", "L": "L", "LA": "LA", "RGBA": "RGBA"}
_DEEP_BYTES = 8  # for each sample at most: the decoder's 32 bits, its result and our copy


def reopened(image: Image, mask_values: Values | None = None) -> Image:
    """The same file with its own bands and sample type. Anything but a file stays as it is.

    An image's palette gives its colours, and a TIFF's pages are bands. Neither holds for a mask.
    """
    if isinstance(image, OrientedImage):
        return OrientedImage(reopened(image.stored, mask_values), image.orientation)
    if not isinstance(image, _File):
        return image
    if isinstance(image, JpegImage) and (header := jpeg_header(image.data)) and header.bits > 8:
        ignores_exif, image = image.ignores_exif, open_general(image.data)
        image.ignores_exif = ignores_exif
    stored = _by_tifffile(image, bool(mask_values)) or _StoredSamples(image, mask_values)
    check_memory(stored.size, stored.pixel_bytes())
    return stored


def _by_tifffile(image: _File, is_mask: bool) -> TiffSamples | None:
    """None for other formats, and for a TIFF that Pillow should read."""
    if isinstance(image, UnusualImage):
        if not isinstance(first := image.content, TiffSamples):
            return None
        return TiffSamples(image.data, all_pages=True) if first.note and not is_mask else first
    if isinstance(image, JpegImage) or not image.tiff:
        return None
    is_lossless = image.tiff.has_all_bands and not image.tiff.is_premultiplied
    is_lossless = is_lossless and (image.bits <= 8 or image.bands == 1)
    if is_mask:
        return None if is_lossless else TiffSamples(image.data)
    try:
        tiff = TiffSamples(image.data, all_pages=True)
    except BadRecordError:
        if is_lossless:
            return None
        raise
    by_pillow = is_lossless and (tiff.is_coded or not tiff.has_codec)
    return None if by_pillow and tiff.channels == tiff.page.samplesperpixel else tiff


class _StoredSamples:
    def __init__(self, file: _File, mask_values: Values | None) -> None:
        self.data, self.size, self.ignores_exif = file.data, file.size, file.ignores_exif
        self._file, self._mask_values = file, mask_values
        self._deep_bands = 0 if isinstance(file, JpegImage) else _deep_bands(file)

    def pixel_bytes(self) -> int:
        """What 8-bit samples need was checked when the file was opened."""
        return _DEEP_BYTES * self._deep_bands

    def pixels(self, box: Box) -> Array:
        file = self._file
        if isinstance(file, JpegImage):
            if not self._mask_values:
                pixels = file.pixels(box)
                return pixels if pixels.strides[2] else pixels[..., :1]
            file = PillowImage(file.data, file.size)
        if isinstance(file, UnusualImage) or self._deep_bands:
            return ArrayImage(deep_samples(file.data, file.format or "", file.size)).pixels(box)
        file.note_pages()
        with file.opened() as image:
            values = file.converted(image, box, (self._mask_values or _image_values)(image))
        values = values.reshape(*values.shape[:2], -1)
        return values.astype(values.dtype.newbyteorder("="), copy=False)


def _deep_bands(file: PillowImage | UnusualImage) -> int:
    """The bands of a file whose samples Pillow would change, and 0 for any other."""
    if isinstance(file, UnusualImage):
        return file.bands
    header = jpeg2000_header(file.data) if file.format == "JPEG2000" else None
    is_deep = (file.bits > 8 and file.format != "TIFF") or (header and header.signed)
    return file.bands if is_deep else 0


def _image_values(image: Any) -> Callable[[Any], Array]:
    if image.mode[0] in "IF":
        is_widened = image.mode == "I" and image.tag_v2.get(BITS_PER_SAMPLE) == (16,)
        return lambda part: np.asarray(part, np.int16 if is_widened else None)
    is_bytes = image.format == "TIFF" and image.tag_v2.get(BITS_PER_SAMPLE) == (8,)
    if is_bytes and tiff_facts(image).is_inverted:
        return lambda part: ~np.asarray(part)
    is_bands = image.mode == "CMYK" and image.format == "TIFF"
    mode = image.mode if is_bands else _BAND_MODES.get(image.mode, "RGB")
    return lambda part: np.asarray(part if part.mode == mode else part.convert(mode))
