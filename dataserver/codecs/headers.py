"""What a file's header says of its samples, which Pillow does not tell."""

import re
import struct
from typing import Any, NamedTuple

from dataserver_client.common.schema import Bytes

BITS_PER_SAMPLE = 0x102  # a TIFF tag

_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG2000_SIZES = re.compile(rb"\xff\x4f\xff\x51.{39}", re.DOTALL)
_AV1_SETTINGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_AV1_DEEP, _AV1_TWELVE_BITS = 0x40, 0x20
_PNG_DEPTH_AT = 24


class SampleHeader(NamedTuple):
    size: tuple[int, int]
    bands: int
    bits: int
    signed: bool = False


def jpeg_header(data: Bytes) -> SampleHeader | None:
    """Read the frame header, if whole segments lead up to one."""
    content, at = data.data, 2
    while at + 9 < len(content) and content[at] == 0xFF:
        if content[at + 1] in _JPEG_FRAMES:
            bits, height, width, bands = struct.unpack_from(">BHHB", content, at + 4)
            return SampleHeader((width, height), bands, bits)
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return None


def jpeg2000_header(data: Bytes) -> SampleHeader | None:
    if not (segment := _JPEG2000_SIZES.search(data.data)):
        return None
    right, bottom, left, top, bands, depth = struct.unpack(">8x4I16xHB", segment[0])
    size = max(right - left, 0), max(bottom - top, 0)
    return SampleHeader(size, bands, (depth & 0x7F) + 1, depth > 0x7F)


def netpbm_largest(image: Any) -> int:
    """The largest value that a Netpbm file allows. Pillow stretches it to its own type's."""
    codec, _, _, arguments = image.tile[0]
    if image.mode == "1":
        return 1
    return int(arguments[-1]) if codec.startswith("ppm") else 65535 if image.mode == "I" else 255


def sample_bits(data: Bytes, image: Any) -> int:
    """The bits of a stored sample. `image` is Pillow's, and must not have been loaded."""
    match image.format:
        case "PNG":
            return int(data[_PNG_DEPTH_AT])
        case "TIFF":
            return int(max(image.tag_v2.get(BITS_PER_SAMPLE, (1,))))
        case "PPM":
            return netpbm_largest(image).bit_length()
        case "HEIF":
            return int(image.info["bit_depth"])
        case "JPEG2000" if header := jpeg2000_header(data):
            return header.bits
        case "AVIF" if (found := _AV1_SETTINGS.search(data.data)) and found[1][0] & _AV1_DEEP:
            return 12 if found[1][0] & _AV1_TWELVE_BITS else 10
    return 8
