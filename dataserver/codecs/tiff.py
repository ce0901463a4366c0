"""TIFF files through tifffile: those that Pillow cannot read or misreads, and stored samples."""

import itertools
import logging.config
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dataserver.codecs import notes
from dataserver.codecs.base import EXIF_ORIENTATION, Box, turned
from dataserver.codecs.buffer_file import BufferFile
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import BadRecordError

INSTALL_CODECS = "install the extra `tiff`, as in `pip install '.[tiff]'` in dataserver's folder"

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_JPEG_COMPRESSIONS = (6, 7)
_BUILT_IN_COMPRESSIONS = (1, 8, 32773, 32946, 34925)  # none, Deflate, PackBits and LZMA
_MOST_PAGES = 1 << 16
_FEW_BANDS = 16

# These libraries log what is wrong with a file, which the error for its record says already.
_SILENT = {x: {"level": "CRITICAL"} for x in ("tifffile", "imagecodecs", "PIL.TiffImagePlugin")}
logging.config.dictConfig({"version": 1, "incremental": True, "loggers": _SILENT})


class UnsupportedSamples(BadRecordError):
    """The file is sound, but its samples are no real numbers."""


@contextmanager
def _as_bad_record() -> Iterator[None]:
    try:
        yield
    except (BadRecordError, MemoryError):
        raise
    except Exception as error:  # tifffile and each of its codecs fail in their own ways
        lacks_codec = isinstance(error, ImportError) or "imagecodecs" in str(error)
        advice = f"; {INSTALL_CODECS}" if lacks_codec and not has_imagecodecs() else ""
        raise BadRecordError(f"the TIFF image cannot be decoded: {error}{advice}") from None


class TiffSamples:
    """A TIFF's stored samples, upright. Only the tiles or strips that a box touches are decoded.

    With `all_pages`, the pages that are like the first are further bands.
    """

    def __init__(self, data: Bytes, all_pages: bool = False) -> None:
        import tifffile

        self.data = data
        with _as_bad_record():
            # Without its flavours' rules, tifffile reads every page's own tags and no other file.
            flavours: Any = dict.fromkeys(("is_ome", "is_lsm", "is_ndpi", "is_scanimage"), False)
            stream: Any = BufferFile(data.data)
            self._file: Any = tifffile.TiffFile(stream, **flavours)
            self.page = page = self._file.pages.first
            if page.dtype is None or page.dtype.kind not in "biuf":
                raise UnsupportedSamples(
                    f"the TIFF image's samples are {page.dtype or 'of an unknown type'}, not real "
                    "numbers; save them as an array, in a NumPy or HDF5 file"
                )
            self._pages, self.note = self._chosen_pages(all_pages)
            _, depth, height, width, _ = map(int, page.shaped)
            bands = len(self._pages) * depth * int(page.samplesperpixel)
            self._bands_last, doubt = self._find_bands(bands, height, width)
            self._tile_samples = math.prod(map(int, page.chunks))
            orientation = page.tags.valueof(EXIF_ORIENTATION, 1)
        self.note = doubt or self.note
        if self._bands_last:
            height, width, bands = bands, height, width
        self._orientation = int(orientation) if orientation in range(1, 9) else 1
        self._whole = Box(0, 0, width, height)
        self.size = (height, width) if self._orientation > 4 else (width, height)
        self.channels = bands
        self.dtype = np.dtype(np.uint8 if page.dtype.kind == "b" else page.dtype.name)

    def _chosen_pages(self, all_pages: bool) -> tuple[list[Any], str]:
        """The pages to serve, and a note if that leaves out any but thumbnails and the like."""
        first, later = self.page, itertools.islice(self._file.pages, 1, _MOST_PAGES)
        others = (page for page in later if not page.is_reduced and not page.is_mask)
        # A very large stack has tags for its first page alone.
        untagged = not self._file.pages.is_multipage and (
            '"truncated": true' in first.description
            or (self._file.imagej_metadata or {}).get("images", 1) > 1
        )
        if not all_pages:
            return [first], notes.DROPPED_PAGES if untagged or next(others, None) else ""
        pages = [first, *others]
        alike = [x for x in pages if (x.shaped, x.dtype) == (first.shaped, first.dtype)]
        return alike, notes.UNLIKE_PAGES if untagged or len(alike) < len(pages) else ""

    def _find_bands(self, pages: int, height: int, width: int) -> tuple[bool, str]:
        """Whether the bands are the pages' columns, and a note if that is a guess.

        By default, tifffile writes each row of a (height, width, bands) array as a page.
        """
        if pages == 1 or pages != len(self._pages):
            return False, ""
        described = (self._file.shaped_metadata or [{}])[0]
        if axes := described.get("axes"):
            return len(axes) == 3 and axes.upper().startswith("YX"), ""
        is_shortest = width < min(pages, height)
        if described.get("shape") != [pages, height, width]:
            is_bare = not self.page.description and self.page.software == "tifffile.py"
            if not is_bare:
                return False, ""
        if (is_shortest and width <= _FEW_BANDS) or pages == height != width:
            return True, notes.BANDS_LAST
        return False, notes.BANDS_FIRST if is_shortest else ""

    @property
    def is_coded(self) -> bool:
        """Whether the samples need a palette, a scale or a conversion to be levels or colours."""
        page = self.page
        is_coded = page.photometric in (_PALETTE, _YCBCR) or np.min(page.bitspersample) < 8
        return bool(is_coded or page.compression in _JPEG_COMPRESSIONS)

    @property
    def has_codec(self) -> bool:
        page = self.page
        is_whole_bytes = page.bitspersample == 8 * self.dtype.itemsize
        is_built_in = page.compression in _BUILT_IN_COMPRESSIONS and page.predictor <= 2
        return bool(is_built_in and is_whole_bytes) or has_imagecodecs()

    def pixel_bytes(self) -> int:
        """A tile is decoded whole, however little of it lies in the image."""
        tile = self._tile_samples // max(math.prod(self.size), 1)
        return (2 * self.channels + max(self.channels, tile)) * self.dtype.itemsize

    def pixels(self, box: Box) -> Array:
        if self.note:
            notes.pending.add(self.note)
        with _as_bad_record():
            if self._orientation == 1 and not self._bands_last:
                return self._stored(box)
            if self._bands_last:
                whole = self._stored(Box(0, 0, self.channels, self._whole.width)).transpose(2, 0, 1)
            else:
                whole = self._stored(self._whole)
        left, top, width, height = box
        return turned(whole, self._orientation)[top : top + height, left : left + width]

    def _stored(self, box: Box) -> Array:
        planes, depth, _, _, samples = self.page.shaped
        shape = len(self._pages), depth, planes, box.height, box.width, samples
        target = np.empty(shape, self.dtype)
        for page, own in zip(self._pages, target, strict=True):
            self._decode(page, box, own.swapaxes(0, 1))
        return target.transpose(3, 4, 0, 1, 2, 5).reshape(box.height, box.width, -1)

    def _decode(self, page: Any, box: Box, target: Array) -> None:
        """Fill `target`, which is (planes, depth, height, width, samples), with the page's box."""
        left, top, width, height = box
        _, depth, rows, columns, _ = page.shaped
        if page.is_final:
            stored = self._bytes(page.dataoffsets[0], page.nbytes)
            whole = stored.view(page.dtype.newbyteorder(self._file.byteorder)).reshape(page.shaped)
            target[...] = whole[:, :, top : top + height, left : left + width]
            return
        tall, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (0, columns)
        tall = tall or page.rowsperstrip or rows
        grid = len(target), -(-depth // page.tiledepth), -(-rows // tall), -(-columns // wide)
        if min(len(page.dataoffsets), len(page.databytecounts)) < np.prod(grid):
            raise BadRecordError("the TIFF image is damaged: it lists too few strips or tiles")
        down = slice(top // tall, -(-(top + height) // tall))
        across = slice(left // wide, -(-(left + width) // wide))
        for number in np.arange(np.prod(grid)).reshape(grid)[..., down, across].ravel().tolist():
            offset, count = page.dataoffsets[number], page.databytecounts[number]
            content = self._bytes(offset, count).tobytes() if offset and count else None
            part, (plane, z, y, x, _), _ = page.decode(
                content, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader
            )
            y, x = y - top, x - left
            room = target[plane, z : z + page.tiledepth, max(y, 0) : y + tall, max(x, 0) : x + wide]
            if part is None:  # A sparse file leaves out the tiles that hold no data.
                room[...] = page.nodata
                continue
            part = part[: len(room), max(-y, 0) :, max(-x, 0) :][
                :, : room.shape[1], : room.shape[2]
            ]
            if part.shape != room.shape:
                raise BadRecordError("the TIFF image is damaged: a strip or tile is too small")
            room[...] = part

    def _bytes(self, offset: int, count: int) -> Bytes:
        if offset + count > len(self.data):
            raise BadRecordError("the TIFF image is truncated")
        return self.data[offset : offset + count]


def tiff_as_rgb(file: TiffSamples, box: Box) -> Array:
    """The box as 8-bit RGB. Raises BadRecordError if the samples do not say how it looks."""
    page, bands = file.page, file.channels
    has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] > 0
    is_grey = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
    is_rgb = page.photometric in (_RGB, _YCBCR) or (is_grey and bands - has_alpha == 3)
    if not (is_rgb and bands >= 3) and not (is_grey and bands - has_alpha == 1):
        raise BadRecordError(
            f"the TIFF image has {bands} band(s) of {file.dtype}, which are neither grey nor RGB; "
            'set depth="stored" to keep them'
        )
    if file.dtype.kind != "u" or file.dtype.itemsize > 2:
        raise no_range(f"samples of {file.dtype}")
    if page.photometric == _YCBCR and page.compression not in _JPEG_COMPRESSIONS:
        raise BadRecordError("the TIFF image holds YCbCr in an unusual form; save it as RGB")
    if bands - has_alpha > 3:
        notes.pending.add(notes.DROPPED_BANDS)
    pixels, bits = file.pixels(box)[..., : 3 if is_rgb else 1], int(np.max(page.bitspersample))
    if bits > 8:
        notes.pending.add(notes.CUT_TO_8_BITS)
        pixels = (pixels >> (bits - 8)).astype(np.uint8)
    elif bits < 8 and np.ndim(page.bitspersample) == 0:
        pixels = np.rint(pixels * (255 / (2**bits - 1))).astype(np.uint8)
    if page.photometric == _WHITE_IS_ZERO:
        pixels = ~pixels
    return pixels if is_rgb else np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def no_range(what: str) -> BadRecordError:
    return BadRecordError(
        f"the image holds {what}, which have no set range to scale to 8 bits; set "
        'depth="stored" to keep them'
    )


def has_imagecodecs() -> bool:
    try:
        import imagecodecs  # noqa: F401
    except ImportError:
        return False
    return True
