"""The encodings of the columns of Mosaic's MDS shards."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.datasets.shards import values
from dataserver_client.common.schema import Array, Bytes, Field
from dataserver_client.errors import BadRecordError

_NUMBERS = {"int": "int64"} | {
    name: name
    for bits in (8, 16, 32, 64)
    for name in (f"int{bits}", f"uint{bits}", f"float{max(bits, 16)}")
}
_KINDS = ("uint", "int", "float")  # The lowest bits of an array's first byte index this.
_PIL_HEADER = struct.Struct("<III")


@dataclass(frozen=True)
class _ArrayParser:
    """Parses an array. Its bytes start with its dtype and shape, unless the encoding has them."""

    dtype: str | None
    shape: tuple[int, ...] | None

    def __call__(self, content: Bytes) -> Array:
        dtype, shape, at = self.dtype, self.shape, 0
        try:
            if dtype is None:
                code, at = int(content[0]), 1
                dtype = _NUMBERS[f"{_KINDS[code & 7]}{code & ~7}"]
            if shape is None:
                axes, width = divmod(int(content[at]), 4)
                shape = tuple(np.frombuffer(content, f"<u{1 << width}", axes, at + 1).tolist())
                at += 1 + (axes << width)
            return content[at:].view(dtype).reshape(shape)
        except (LookupError, ValueError):
            raise BadRecordError("its bytes do not fit its type and shape") from None


def _raw_picture(content: Bytes) -> ArrayImage:
    from PIL import Image

    try:
        width, height, length = _PIL_HEADER.unpack_from(content.data)
        mode, pixels = np.split(content[_PIL_HEADER.size :], [length])
        if not 0 < width * height <= 8 * len(pixels):
            raise ValueError("it has too few pixels")
        if mode.tobytes() == b"RGB":
            return ArrayImage(pixels.reshape(height, width, 3))
        picture = Image.frombytes(mode.tobytes().decode(), (width, height), pixels.tobytes())
        return ArrayImage(np.asarray(picture.convert("RGB")))
    except (ValueError, struct.error) as error:
        raise BadRecordError(f"it is not a valid image: {error}") from None


def _as_float(content: Bytes) -> Array:
    try:
        return np.array(float(content.tobytes()))
    except ValueError:
        raise BadRecordError(f"it holds {content[:32].tobytes()!r}, not a number") from None


def field_of(
    name: str, encoding: str, sample: Callable[[], list[Bytes]], exif_orientation: bool
) -> tuple[Field, values.Parser]:
    """Return a column's field and parser. Pickles and unknown encodings come as bytes."""
    kind, *details = encoding.split(":")
    files = sample() if kind == "bytes" else []
    if kind in ("jpeg", "png") or values.are_pictures(files):
        return values.picture_field(name), values.PictureParser(exif_orientation)
    if media := values.media_field_of(name, files):
        return media, values.as_view
    if kind == "pil":
        return values.picture_field(name), _raw_picture
    if kind in ("str", "json", "str_decimal"):
        return Field(name, "text", "str"), values.as_text
    if kind == "str_int":
        return Field(name, "array", "int64", ()), values.as_integer
    if kind == "str_float":
        return Field(name, "array", "float64", ()), _as_float
    if kind in _NUMBERS:
        return Field(name, "array", _NUMBERS[kind], ()), _ArrayParser(_NUMBERS[kind], ())
    if kind == "ndarray" and not any(details):
        parser = _ArrayParser(None, None)
        return values.array_field(name, parser, sample()), parser
    if kind == "ndarray" and details[0] in _NUMBERS:
        sides = details[1].split(",") if details[1:] else []
        shape = tuple(map(int, sides)) if sides and all(map(str.isdecimal, sides)) else None
        parser = _ArrayParser(dtype := _NUMBERS[details[0]], shape)
        return Field(
            name, "array", dtype, shape or values.array_field(name, parser, sample()).shape
        ), parser
    return Field(name, "text", "bytes"), values.as_bytes
