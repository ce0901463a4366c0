"""Decodes samples of more than 8 bits, which Pillow cuts or rescales. TIFF has its own module."""

import io
import re
from typing import Any

import numpy as np

from dataserver.codecs.headers import jpeg2000_header, netpbm_largest
from dataserver.codecs.pillow import opened
from dataserver.codecs.tiff import INSTALL_CODECS, has_imagecodecs
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import BadRecordError

_PNG_BANDS, _PNG_COLOR_TYPE_AT = {0: 1, 2: 3, 4: 2, 6: 4}, 25
_IMAGECODECS = {"PNG": "png", "JPEG": "jpeg8", "JPEG2000": "jpeg2k", "AVIF": "avif"}


def deep_samples(data: Bytes, format: str, size: tuple[int, int]) -> Array:
    """The whole first frame, as (height, width, bands) of the stored values."""
    decode = {"PNG": _png, "PPM": _netpbm, "HEIF": _heif, "JPEG2000": _jpeg2000}.get(format)
    try:
        samples = decode(data) if decode else _by_imagecodecs(data, format)
    except (BadRecordError, MemoryError):
        raise
    except Exception as error:  # each library fails in its own way
        raise BadRecordError(f"the {format} image cannot be decoded: {error}") from None
    if samples.shape[1::-1] != size or samples.ndim > 3:
        raise BadRecordError(f"the {format} image is not the size that its header says")
    return samples.reshape(*size[::-1], -1).astype(samples.dtype.newbyteorder("="), copy=False)


def _by_imagecodecs(data: Bytes, format: str) -> Array:
    if not has_imagecodecs():
        raise BadRecordError(f"to read this {format} image's samples as stored, {INSTALL_CODECS}")
    import imagecodecs

    options: Any = {"JPEG2000": {"planar": False}, "AVIF": {"index": 0}}.get(format, {})
    decode = getattr(imagecodecs, f"{_IMAGECODECS[format]}_decode")
    return np.asarray(decode(data.tobytes(), **options))


def _png(data: Bytes) -> Array:
    bands = _PNG_BANDS[int(data[_PNG_COLOR_TYPE_AT])]
    if bands == 1:
        return _by_pillow(data).astype(np.uint16, copy=False)
    if bands == 2:  # Its four bytes a pixel pass for 8-bit RGBA.
        return _by_pillow(data, "RGBA").view(">u2")
    if has_imagecodecs():
        return _by_imagecodecs(data, "PNG")[..., :bands]  # It makes alpha of a transparent colour.
    # Pillow keeps each sample's high byte, so it gives the low one if told the other byte order.
    high, low = _by_pillow(data), _by_pillow(data, "RGBA"[:bands] + ";16L")
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _by_pillow(data: Bytes, raw_mode: str | None = None) -> Array:
    with opened(data) as image:
        file: Any = image
        if raw_mode:
            file.tile = [tile._replace(args=raw_mode) for tile in file.tile]
        return np.asarray(image)


def _netpbm(data: Bytes) -> Array:
    with opened(data) as image:
        file: Any = image
        codec, _, offset, _ = file.tile[0]
        shape, largest = (image.height, image.width, len(image.getbands())), netpbm_largest(image)
    count = int(np.prod(shape))
    if codec != "ppm_plain":
        return np.frombuffer(data.data, ">u2", count, offset).reshape(shape)
    words = re.sub(rb"#[^\r\n]*", b" ", data[offset:].tobytes()).split()[:count]
    samples = np.array(list(map(int, words)), np.uint16).reshape(shape)
    if samples.max() > largest:
        raise ValueError(f"a sample exceeds its largest value, {largest}")
    return samples


def _heif(data: Bytes) -> Array:
    import pillow_heif

    file = io.BytesIO(data.data)
    return np.array(pillow_heif.open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False))


def _jpeg2000(data: Bytes) -> Array:
    header = jpeg2000_header(data)
    if header and header.bands == 1 and not header.signed and 9 < header.bits <= 16:
        return _by_pillow(data) >> (16 - header.bits)  # Pillow has moved them to the top.
    return _by_imagecodecs(data, "JPEG2000")
