"""The general route: any common image file, through Pillow."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import PIL.Image

from dataserver.codecs.base import ArrayImage, Box
from dataserver.codecs.signatures import SIGNATURES, image_format
from dataserver_client.errors import BadRecordError
from dataserver_client.schema import Array, Bytes

_ORIENTATION, _BITS_PER_SAMPLE = 0x112, 0x102
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}

# Pillow refuses at twice this. That leaves the verdict on real images to open_image's own limit,
# and still guards the readers that allocate while they open a file.
PIL.Image.MAX_IMAGE_PIXELS = 1 << 29


class PillowImage:
    """The first frame as RGB. `size`, if given, is what another reader of the header found."""

    def __init__(self, data: Bytes, size: tuple[int, int] | None = None) -> None:
        self.data = data
        self.format = image_format(data[:32].tobytes())
        with self.opened() as image:
            self.size = image.size
        if size not in (None, self.size):
            raise BadRecordError(f"the {self.format} image is damaged: it gives two sizes")

    def orientation(self) -> int:
        """The EXIF orientation that is still to be applied, from 1 to 8."""
        if self.format == "TIFF":  # Pillow has applied it
            return 1
        try:
            with self.opened() as image:
                orientation = image.getexif().get(_ORIENTATION)
        except BadRecordError:  # damaged tags need not mean damaged pixels
            return 1
        return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1

    def pixels(self, box: Box) -> Array:
        with self.opened() as image:
            pixels = _eight_bit(image)
        if pixels.ndim == 2:
            pixels = np.broadcast_to(pixels[..., None], (*pixels.shape, 3))
        whole = ArrayImage(pixels)
        if whole.size != self.size:
            raise BadRecordError(f"the {self.format} image is not the size that its header says")
        return whole.pixels(box)

    @contextmanager
    def opened(self) -> Iterator[PIL.Image.Image]:
        if not len(self.data):
            raise BadRecordError("the image file is empty")
        if self.format is None:
            raise BadRecordError(
                f"it is not an image of a known kind ({', '.join(SIGNATURES)}): "
                f"it starts with {self.data[:16].tobytes()!r}"
            )
        # Set each time, as catch_warnings is not thread-safe and other code may reset the filters.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        try:
            with PIL.Image.open(io.BytesIO(self.data.data), formats=[self.format]) as image:
                yield image
        except (BadRecordError, MemoryError):
            raise
        except PIL.UnidentifiedImageError:
            if self.format == "JPEG" and (bits := _jpeg_precision(self.data)) in (12, 16):
                raise BadRecordError(
                    f"the JPEG image has {bits}-bit samples; save it with 8 bits, or as a PNG"
                ) from None
            raise BadRecordError(
                f"the {self.format} image has a damaged header, or is of an unusual kind"
            ) from None
        except Exception as error:  # each of Pillow's readers fails in its own way
            raise BadRecordError(f"the {self.format} image cannot be decoded: {error}") from None


def _jpeg_precision(data: Bytes) -> int | None:
    """The bits a sample, if whole segments lead up to a frame header."""
    content, at = data.data, 2
    while at + 4 < len(content) and content[at] == 0xFF:
        if content[at + 1] in _JPEG_FRAMES:
            return content[at + 4]
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return None


def _eight_bit(image: PIL.Image.Image) -> Array:
    """(height, width) for grey, or else (height, width, 3)."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
        scaled: Array = np.asarray(image) >> (bits - 8)
        return scaled.astype(np.uint8)
    if image.mode in ("I", "F"):
        raise BadRecordError(
            "the image holds floats or signed or 32-bit integers, which have no set range "
            "to scale from; save it with 8 or 16 bits"
        )
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))
