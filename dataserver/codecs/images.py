"""Opens an image file of any common kind, if its header shows that it is within the limits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from dataserver.codecs.base import ArrayImage, Box, Image, StoredJpeg, stored_jpeg, turned
from dataserver.codecs.jpeg import open_jpeg
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import BadRecordError

MAX_PIXELS = 1 << 28  # 16,384 square; the largest camera sensors have 200 million

_PILLOW_MAX_PIXELS = 1 << 30  # beyond which Pillow opens no file

# An image that needs no more than an idle worker does is never refused for lack of memory.
SMALL_BYTES = 64 << 20
# No decoder of Pillow's takes more bytes a pixel than this, so smaller images need no estimate.
SMALL_PIXELS = SMALL_BYTES // 32


def open_image(data: Bytes, exif_orientation: bool = False) -> Image:
    """Read the header only; `data` must stay valid until the pixels have been asked for.

    Pixels are (height, width, 3) uint8 RGB: the first frame, without alpha, as Pillow converts it,
    but with 16-bit samples scaled. This and `pixels` raise BadRecordError for a bad file.
    """
    image: Any = open_jpeg(data) if data[:2].tobytes() == b"\xff\xd8" else None
    orientation = 1
    if image is None or exif_orientation:
        from dataserver.codecs.unusual import open_general

        general = open_general(data)
        image = image or general
    width, height = image.size
    most = MAX_PIXELS
    if settings := image_settings.get():
        most = min(settings.max_pixels or most, _PILLOW_MAX_PIXELS)
        image.ignores_exif = settings.ignores_exif
    if not 0 < width * height <= most:
        advice = "; `max_pixels` sets it" if 0 < width * height <= _PILLOW_MAX_PIXELS else ""
        raise BadRecordError(
            f"the image is {width}x{height}, and the limit is 1 to {most:,} pixels{advice}"
        )
    if width * height > SMALL_PIXELS or hasattr(image, "content"):  # That is an UnusualImage.
        check_memory(image.size, image.pixel_bytes())
    if exif_orientation:
        orientation = general.orientation()
    return image if orientation == 1 else OrientedImage(image, orientation)


def clip_deep_samples(image: Any) -> None:
    """Make the image clip samples of over 8 bits, as `convert("RGB")` does, and not scale them."""
    if hasattr(image, "clips"):
        image.clips = True


def all_pixels(image: Image) -> Array:
    return image.pixels(Box(0, 0, *image.size))


class OrientedImage:
    """A stored image, rotated or mirrored as its EXIF orientation says."""

    def __init__(self, stored: Image, orientation: int) -> None:
        self.stored, self.orientation = stored, orientation
        self.size = stored.size[::-1] if orientation > 4 else stored.size

    def pixels(self, box: Box) -> Array:
        return ArrayImage(turned(all_pixels(self.stored), self.orientation)).pixels(box)

    def stored_jpeg(self) -> StoredJpeg | None:
        file = stored_jpeg(self.stored)
        return file and file._replace(orientation=self.orientation)


class ImageSettings(NamedTuple):
    """A dataset's settings that hold for every image file in it, and in its parts."""

    max_pixels: int | None = None
    ignores_exif: bool = False


class ImageMemory(NamedTuple):
    most: int  # bytes for one image; it is fixed, so that a replay finds the same records bad
    left: Callable[[], int]  # what this process could allocate now


image_settings: ContextVar[ImageSettings | None] = ContextVar("image_settings", default=None)
_memory: ImageMemory | None = None


@contextmanager
def using_image_settings(settings: ImageSettings) -> Iterator[None]:
    """Apply `settings` within the block. Those that it leaves unset keep their outer values."""
    outer = image_settings.get() or ImageSettings()
    token = image_settings.set(
        ImageSettings(
            settings.max_pixels or outer.max_pixels, settings.ignores_exif or outer.ignores_exif
        )
    )
    try:
        yield
    finally:
        image_settings.reset(token)


def limit_memory(memory: ImageMemory | None) -> None:
    global _memory
    _memory = memory


def check_memory(size: tuple[int, int], pixel_bytes: int) -> None:
    """Raises BadRecordError if an image of this size cannot be given so many bytes a pixel."""
    needed = size[0] * size[1] * pixel_bytes
    if _memory is None or needed <= SMALL_BYTES:
        return
    room = _memory.most if needed > _memory.most else _memory.left()
    if needed > room:
        raise BadRecordError(
            f"the image is {size[0]}x{size[1]}, which takes {byte_text(needed)} of memory to "
            f"decode, and there is room for {byte_text(room)}. Store a smaller copy, or give the "
            "daemon more memory: its `memory` setting, its container's limit or its `ulimit -v`"
        )
