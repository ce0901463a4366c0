"""Turns the stored bytes of one field into a column."""

import io
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dataserver.codecs.images import open_image
from dataserver.codecs.plain import NUMBER_KINDS
from dataserver.codecs.signatures import image_format
from dataserver.datasets.media import HEAD_BYTES, common_media_role, media_field
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Array, Bytes, Column, Field
from dataserver_client.errors import BadRecordError

_ALWAYS_INFLATED_BYTES = 64 << 20
_MOST_EXPANSION = 20

# A parser turns bytes into a row's value. It is pickled to the workers, so it cannot be a lambda.
Parser: TypeAlias = Callable[[Bytes], Any]


def as_bytes(content: Bytes) -> bytes:
    return content.tobytes()


def as_view(content: Bytes) -> Bytes:
    """Return the bytes without a copy, so that audio and video are decoded in the read buffer."""
    return content


def as_text(content: Bytes) -> str:
    try:
        return str(content.data, "utf-8")
    except UnicodeDecodeError as error:
        raise BadRecordError(f"it is not UTF-8 text: {error.reason}") from None


def as_integer(content: Bytes) -> int:
    with suppress(ValueError):
        if abs(number := int(content.tobytes())) < 1 << 63:
            return number
    raise BadRecordError(f"it holds {content[:32].tobytes()!r}, not a whole number")


def as_npy(content: Bytes) -> Array:
    """Never loads a pickle, and allocates nothing that the header merely declares."""
    file, npy = io.BytesIO(content[: 1 << 16].data), np.lib.format
    try:
        old = npy.read_magic(file) == (1, 0)
        shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
            file
        )
        if dtype.kind not in NUMBER_KINDS:
            raise ValueError(f"its type is {dtype}")
        values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
        return values.reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # NumPy's parser of headers raises many kinds.
        raise BadRecordError(f"it is not a .npy file of numbers: {error}") from None


def inflated(content: Bytes, window_bits: int) -> Bytes:
    most = max(_ALWAYS_INFLATED_BYTES, _MOST_EXPANSION * len(content))
    stream = zlib.decompressobj(window_bits)
    try:
        result = stream.decompress(content.data, most + 1)
    except zlib.error as error:
        raise BadRecordError(f"its compressed data is damaged: {error}") from None
    if len(result) > most:
        raise BadRecordError(f"it unpacks to more than {byte_text(most)}, the limit for its size")
    if not stream.eof:
        raise BadRecordError("its compressed data is cut short")
    return np.frombuffer(result, np.uint8)


@dataclass(frozen=True)
class EncodedText:
    encoding: str

    def __call__(self, content: Bytes) -> str:
        try:
            return str(content.data, self.encoding)
        except UnicodeError:
            raise BadRecordError(f"it is not text in the encoding {self.encoding}") from None


@dataclass(frozen=True)
class Gzipped:
    parser: Parser

    def __call__(self, content: Bytes) -> Any:
        return self.parser(inflated(content, 16 + zlib.MAX_WBITS))


@dataclass(frozen=True)
class PictureParser:
    exif_orientation: bool

    def __call__(self, content: Bytes) -> Any:
        return open_image(content, self.exif_orientation)


def picture_field(name: str) -> Field:
    return Field(name, "image", "uint8", None, "rgb")


def are_pictures(sample: Sequence[Bytes]) -> bool:
    """Whether most values are image files. The least length rules out words such as "BMW"."""
    filled = [content for content in sample if len(content)]
    found = sum(len(x) > 32 and image_format(x[:32].tobytes()) is not None for x in filled)
    return 2 * found > len(filled)


def media_field_of(name: str, sample: Sequence[Bytes]) -> Field | None:
    """The field for values that are audio or video files, if most of the sample are."""
    role = common_media_role([content[:HEAD_BYTES].tobytes() for content in sample])
    return media_field(name, role) if role else None


def array_field(name: str, parser: Parser, contents: Sequence[Bytes]) -> Field:
    sample = []
    for content in contents:
        with suppress(BadRecordError):
            sample.append(parser(content))
    if not sample:
        return Field(name, "array", "float64")
    dtype = np.result_type(*{x.dtype for x in sample}).name
    return Field(name, "array", dtype, shared_shape(sample))


def shared_shape(sample: Sequence[Array]) -> tuple[int, ...] | None:
    shapes = {values.shape for values in sample}
    return shapes.pop() if len(shapes) == 1 else None


def column_of(field: Field, values: list[Any]) -> Column:
    if field.kind != "array":
        return values
    if field.shape == () and all(type(value) is int for value in values):
        return np.array(values, field.dtype)
    for value in map(np.asarray, values):
        if field.shape not in (None, value.shape) or not np.can_cast(value.dtype, field.dtype):
            raise BadRecordError(
                f"its {field.name} is {value.dtype} {value.shape}, but the other records have "
                f"{field.dtype} {'' if field.shape is None else field.shape}".rstrip()
            )
    if field.shape is not None or len({value.shape for value in values}) == 1:
        return np.array(values, field.dtype)
    return [np.asarray(value, field.dtype) for value in values]
