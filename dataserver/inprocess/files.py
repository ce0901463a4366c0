"""Opens an image file so that a crop of it need not decode the rest."""

import functools
import io
import os
from typing import Any, BinaryIO

import numpy as np
import PIL.features
import PIL.Image

from dataserver import native
from dataserver.codecs.base import ArrayImage, Box, StoredJpeg
from dataserver.codecs.images import SMALL_PIXELS, check_memory
from dataserver.codecs.jpeg import JpegImage, open_jpeg
from dataserver.inprocess.lazy_image import LazyImage
from dataserver_client.common.schema import Array
from dataserver_client.errors import UsageError

_START = b"\xff\xd8\xff"
# Indexing a scan saves time if an image's crops together cover less than this share of it.
_INDEXED_UP_TO = 0.65
_DECODED_FROM = 1.5  # An image that is cropped again and again is decoded once, and kept.
_BYTES_PER_PIXEL = 13  # This covers a progressive file's coefficients, our pixels and Pillow's.
_MEMORY = 0.9  # This is the decay of the running mean of the cropped share.


def open_image(file: Any) -> PIL.Image.Image:
    """Return what `PIL.Image.open(file).convert("RGB")` gives, for a path, a file or bytes.

    For a JPEG, only the part that a later crop keeps is decoded. A damaged file raises Pillow's
    error here.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb", buffering=0) as raw:
            return _lazily(raw) or _by_pillow(io.BufferedReader(raw))
    if hasattr(file, "read"):
        return _open(file if file.seekable() else io.BytesIO(file.read()))
    try:
        is_flat = memoryview(file).ndim == 1
    except TypeError:
        is_flat = False
    if not is_flat:
        raise UsageError(
            f"open_image takes a path, an open file or a file's bytes, not a {type(file).__name__}"
        )
    return _open(io.BytesIO(file))


def _open(stream: BinaryIO) -> PIL.Image.Image:
    stream.seek(0)
    return _lazily(stream) or _by_pillow(stream)


def _lazily(stream: BinaryIO) -> LazyImage | None:
    if stream.read(len(_START)) == _START and _decoders_agree():
        stream.seek(0)
        content = stream.read()
        header = open_jpeg(np.frombuffer(content, np.uint8))
        # Pillow warns of, or refuses, a larger image.
        most = PIL.Image.MAX_IMAGE_PIXELS or float("inf")
        if header and header.size[0] * header.size[1] <= most:
            if header.size[0] * header.size[1] > SMALL_PIXELS:
                check_memory(header.size, _BYTES_PER_PIXEL)
            source = JpegSource(header, content)
            if source.is_sound():
                return LazyImage(source, source.info)
    return None


def _by_pillow(stream: BinaryIO) -> PIL.Image.Image:
    stream.seek(0)
    return PIL.Image.open(stream).convert("RGB")


@functools.cache
def _decoders_agree() -> bool:
    """A Pillow that was built with another libjpeg upsamples colours differently."""
    return bool(PIL.features.check_feature("libjpeg_turbo"))


class JpegSource:
    """A JPEG's pixels, from crop-only decodes or from one full decode. Both give the same bytes."""

    # This is the mean share of recent images that was used. It only chooses the faster way to
    # decode.
    _recent_share = 0.0
    checks_scan = True

    def __init__(self, header: JpegImage, content: bytes) -> None:
        self.header, self.size, self._content = header, header.size, content
        self._marks: bytes | None = None
        self._whole: ArrayImage | None = None
        self._share = 0.0  # This much of the image has been asked for so far.

    def is_sound(self) -> bool:
        """Whether the scan is undamaged. This reads all of it, to index it or to decode it."""
        if not self.checks_scan:
            return True
        if JpegSource._recent_share < _INDEXED_UP_TO:
            self._marks = native.jpeg_marks(self._content)
        JpegSource._recent_share *= _MEMORY
        if self._marks is None:
            self._whole = self._decoded(self._content)
        return bool(self._marks or self._whole)

    def stored_jpeg(self) -> StoredJpeg:
        return self.header.stored_jpeg()

    def info(self) -> Any:
        with PIL.Image.open(io.BytesIO(self._content)) as image:
            return image.info

    def pixels(self, box: Box) -> Array:
        share = box.width * box.height / (self.size[0] * self.size[1])
        JpegSource._recent_share += (1 - _MEMORY) * share
        self._share += share
        if self._marks and not self._whole and self._share < _DECODED_FROM:
            spliced = native.jpeg_splice(self._content, self._marks, *box)
            if spliced and (part := self._decoded(spliced[0])):
                return part.pixels(Box(spliced[1], spliced[2], box.width, box.height))
        self._whole = self._whole or self._decoded(self._content) or self._decoded_by_pillow()
        return self._whole.pixels(box)

    def _decoded(self, content: bytes) -> ArrayImage | None:
        try:
            return ArrayImage(self.header.decode(np.frombuffer(content, np.uint8)))
        except ValueError:
            return None

    def _decoded_by_pillow(self) -> ArrayImage:
        return ArrayImage(np.asarray(PIL.Image.open(io.BytesIO(self._content)).convert("RGB")))
