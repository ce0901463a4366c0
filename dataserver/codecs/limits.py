"""Decides from an image's header whether it may be decoded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from dataserver_client.common.checks import byte_text
from dataserver_client.errors import BadRecordError

# About what an idle worker takes. A smaller image is never refused for want of memory.
SMALL_BYTES = 64 << 20
# No decoder takes more bytes a pixel than this, so smaller images need no estimate.
SMALL_PIXELS = SMALL_BYTES // 32


class ImageSettings(NamedTuple):
    """A dataset's settings that hold for every image file in it, and in its parts."""

    max_pixels: int | None = None
    ignores_exif: bool = False


class ImageMemory(NamedTuple):
    most: int  # for one image; fixed while the daemon runs, so a replay finds the same records bad
    left: Callable[[], int]  # what this process could allocate now


image_settings: ContextVar[ImageSettings | None] = ContextVar("image_settings", default=None)
_memory: ImageMemory | None = None


@contextmanager
def applying(settings: ImageSettings) -> Iterator[None]:
    """What `settings` leaves open stays as the dataset around this one has it."""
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
