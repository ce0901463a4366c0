"""The general route: any common image file, through Pillow."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np
import PIL.Image

from dataserver.codecs import notes
from dataserver.codecs.base import EXIF_ORIENTATION, Box, StoredJpeg
from dataserver.codecs.headers import BITS_PER_SAMPLE, sample_bits
from dataserver.codecs.heif import is_heif, register_heif
from dataserver.codecs.pillow_tiff import tiff_facts
from dataserver.codecs.signatures import SIGNATURES, image_format
from dataserver.codecs.tiff import TiffSamples, no_range
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import BadRecordError

UPRIGHT_FORMATS = ("TIFF", "HEIF")  # Their decoders always apply the orientation.
_STRIP_PIXELS = 1 << 20
# What these decoders hold besides Pillow's image, in bytes for each channel of a pixel.
_DECODER_BYTES = {
    "WEBP": 4,
    "HEIF": 4,
    "AVIF": 4,
    "JPEG2000": 6,
    "PPM": 2,
    "TIFF": 2,
    "GIF": 2,
    "BMP": 1,
}
_COEFFICIENT_BYTES = 2  # a progressive JPEG keeps all coefficients until its last scan

# Pillow refuses images of twice this size. So open_image's own limit decides about real images,
# while this one still guards the readers that allocate as they open a file.
PIL.Image.MAX_IMAGE_PIXELS = 1 << 29


class PillowImage:
    """The first frame as RGB. `size`, if given, is what another reader of the header found."""

    ignores_exif = False
    clips = False

    def __init__(self, data: Bytes, size: tuple[int, int] | None = None) -> None:
        self.data = data
        self.format = format_of(data)
        with self.opened() as image:
            self.size, self.bands = image.size, len(image.getbands())
            self.bits = sample_bits(data, image)
            self.tiff = tiff_facts(image) if self.format == "TIFF" else None
        if size not in (None, self.size):
            raise BadRecordError(f"the {self.format} image is damaged: it gives two sizes")

    def pixel_bytes(self) -> int:
        """About the most memory that decoding takes for each pixel."""
        with self.opened() as image:
            return decoding_bytes(image)

    def orientation(self) -> int:
        """The EXIF orientation that is still to be applied, from 1 to 8."""
        if self.format in UPRIGHT_FORMATS:  # Pillow has applied it
            return 1
        try:
            with self.opened() as image:
                orientation = image.getexif().get(EXIF_ORIENTATION)
        except BadRecordError:  # damaged tags need not mean damaged pixels
            return 1
        return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1

    def pixels(self, box: Box) -> Array:
        with self.opened() as image:
            pixels = self.converted(image, box, _as_rgb if self.clips else _eight_bit(image))
        if self.bits > 8:
            notes.pending.add(notes.CUT_TO_8_BITS)
        if self.tiff and not self.tiff.has_all_bands:
            notes.pending.add(notes.DROPPED_BANDS)
        self.note_pages()
        if pixels.ndim == 2:
            pixels = np.broadcast_to(pixels[..., None], (*pixels.shape, 3))
        return pixels

    def note_pages(self) -> None:
        """Leave a note if it is a TIFF whose further pages are more than thumbnails."""
        if self.tiff and self.tiff.may_have_pages:
            with suppress(BadRecordError):  # Damage after the first page need not harm that one.
                if note := TiffSamples(self.data).note:
                    notes.pending.add(note)

    def stored_jpeg(self) -> StoredJpeg | None:
        return StoredJpeg(self.data, "rgb", 1, self.size) if self.format == "JPEG" else None

    def converted(
        self, image: PIL.Image.Image, box: Box, convert: Callable[[PIL.Image.Image], Array]
    ) -> Array:
        """Convert the box. A large image goes in strips, as conversions make several copies."""
        image.load()
        if image.size != self.size:
            raise BadRecordError(f"the {self.format} image is not the size that its header says")
        left, top, width, height = box
        if image.width * image.height <= _STRIP_PIXELS:
            return convert(image)[top : top + height, left : left + width]
        step, pixels = max(_STRIP_PIXELS // width, 1), None
        for row in range(0, height, step):
            bottom = top + min(row + step, height)
            strip = convert(image.crop((left, top + row, left + width, bottom)))
            if pixels is None:
                pixels = np.empty((height, *strip.shape[1:]), strip.dtype)
            pixels[row : row + step] = strip
        assert pixels is not None
        return pixels

    def opened(self) -> AbstractContextManager[PIL.Image.Image]:
        return opened(self.data)


def format_of(data: Bytes) -> str | None:
    head = data[:32].tobytes()
    return "HEIF" if is_heif(head) else image_format(head)


@contextmanager
def opened(data: Bytes) -> Iterator[PIL.Image.Image]:
    format = format_of(data)
    if format == "HEIF":
        register_heif()
    if not len(data):
        raise BadRecordError("the image file is empty")
    if format is None:
        raise BadRecordError(
            f"it is not an image of a known kind ({', '.join(SIGNATURES)}): "
            f"it starts with {data[:16].tobytes()!r}"
        )
    # Set each time, as catch_warnings is not thread-safe and other code may reset the filters.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        with PIL.Image.open(io.BytesIO(data.data), formats=[format]) as image:
            yield image
    except (BadRecordError, MemoryError):
        raise
    except PIL.UnidentifiedImageError:
        raise BadRecordError(
            f"the {format} image has a damaged header, or is of an unusual kind"
        ) from None
    except Exception as error:  # each of Pillow's readers fails in its own way
        raise BadRecordError(f"the {format} image cannot be decoded: {error}") from None


def decoding_bytes(image: PIL.Image.Image) -> int:
    """Estimate the bytes a pixel needed to load the image: Pillow's, its decoder's and ours."""
    channels = len(image.getbands())
    stored = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    progressive = "progressive" in image.info
    working = _COEFFICIENT_BYTES if progressive else _DECODER_BYTES.get(image.format or "", 0)
    return stored + working * max(channels, stored) + max(stored if channels != 3 else 0, 3)


def _as_rgb(part: PIL.Image.Image) -> Array:
    return np.asarray(part if part.mode in ("L", "RGB") else part.convert("RGB"))


def _eight_bit(image: PIL.Image.Image) -> Callable[[PIL.Image.Image], Array]:
    """Makes a part of this image (height, width) for grey, or else (height, width, 3)."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        bits = getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, (16,))[0]
        return lambda part: (np.asarray(part) >> (bits - 8)).astype(np.uint8)
    if image.mode in ("I", "F"):
        raise no_range("floats" if image.mode == "F" else "signed integers")
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return lambda part: np.asarray(part if part.mode == mode else part.convert(mode))
