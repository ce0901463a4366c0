"""Chooses the reader of a file that is no ordinary JPEG: Pillow, unless it fails or misreads."""

from dataserver.codecs.base import Box
from dataserver.codecs.headers import jpeg2000_header, jpeg_header
from dataserver.codecs.pillow import PillowImage, format_of
from dataserver.codecs.tiff import TiffSamples, UnsupportedSamples, tiff_as_rgb
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import BadRecordError

_MOST_PILLOW_BANDS = 4
_RGB_BYTES = 9  # for each pixel, to cut three samples to 8 bits


def open_general(data: Bytes, size: tuple[int, int] | None = None) -> "PillowImage | UnusualImage":
    """Raises Pillow's BadRecordError for a file that no other reader can open either."""
    format = format_of(data)
    try:
        image = PillowImage(data, size)
    except BadRecordError:
        if format and (unusual := _unusual(data, format)):
            return unusual
        raise
    if image.tiff and not image.tiff.is_exact:
        return _unusual(data, "TIFF") or image
    return image


def _unusual(data: Bytes, format: str) -> "UnusualImage | None":
    if format == "TIFF":
        try:
            tiff = TiffSamples(data)
        except UnsupportedSamples:
            raise
        except BadRecordError:
            return None
        return UnusualImage(data, format, tiff.size, tiff.channels, tiff)
    if format == "JPEG" and (header := jpeg_header(data)) and 8 < header.bits <= 16:
        return UnusualImage(data, format, header.size, header.bands, f"{header.bits}-bit samples")
    header = jpeg2000_header(data) if format == "JPEG2000" else None
    if header and header.bands > _MOST_PILLOW_BANDS:
        return UnusualImage(data, format, header.size, header.bands, f"{header.bands} bands")
    return None


class UnusualImage:
    """A sound file that Pillow cannot give. `content` is its samples, or why it is not RGB."""

    ignores_exif = False
    clips = False

    def __init__(
        self,
        data: Bytes,
        format: str,
        size: tuple[int, int],
        bands: int,
        content: TiffSamples | str,
    ) -> None:
        self.data, self.format, self.size, self.bands = data, format, size, bands
        self.content = content

    def pixel_bytes(self) -> int:
        return 0 if isinstance(self.content, str) else self.content.pixel_bytes() + _RGB_BYTES

    def orientation(self) -> int:
        return 1

    def pixels(self, box: Box) -> Array:
        if self.clips:  # The drop-in gives what torch's loader would, or fails where that would.
            image = PillowImage(self.data, self.size)
            image.clips = True
            return image.pixels(box)
        if isinstance(self.content, str):
            raise BadRecordError(
                f'the {self.format} image has {self.content}; set depth="stored" to keep them'
            )
        return tiff_as_rgb(self.content, box)
