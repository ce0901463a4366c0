"""Checks an Ogg file's pages. libsndfile skips a bad one, and joins the samples around it."""

import struct
import zlib
from collections.abc import Sequence

from dataserver.codecs.audio_damage import cut_short
from dataserver_client.errors import BadRecordError

_HEADER = struct.Struct("<4sxB12xI4xB")
_CONTINUED, _LAST = 1, 4
_HEADER_PAGES = 3
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_FIRST_CELT = 0x80  # An Opus packet that starts with a lower byte uses the speech codec, SILK.


def ogg_pages(data: memoryview) -> list[memoryview]:
    """Raises BadRecordError if a page is damaged, missing or cut short."""
    # Ogg's checksum is zlib's with the bits in the other order.
    mirrored, at, expected = memoryview(bytes(data).translate(_REVERSED_BITS)), 0, 0
    pages: list[memoryview] = []
    while at < len(data):
        if at + _HEADER.size > len(data):
            raise cut_short(len(data), at + _HEADER.size)
        magic, flags, number, count = _HEADER.unpack_from(data, at)
        body = at + _HEADER.size + count
        end = body + sum(data[body - count : body])
        if magic == b"OggS" and end > len(data):
            raise cut_short(len(data), end)
        checksum = zlib.crc32(mirrored[at : at + 22], 0xFFFFFFFF)
        checksum = zlib.crc32(mirrored[at + 26 : end], zlib.crc32(bytes(4), checksum)) ^ 0xFFFFFFFF
        # A recording of a live stream has a gap in the numbers after its headers.
        is_in_order = number == expected or len(pages) <= _HEADER_PAGES
        if checksum != int.from_bytes(mirrored[at + 22 : at + 26]) or not is_in_order:
            raise BadRecordError(f"its audio file is damaged at byte {at:,}")
        pages.append(data[at:end])
        if flags & _LAST:
            if bytes(data[end : end + 4]) == b"OggS":
                raise BadRecordError("its Ogg file holds several streams; save each on its own")
            break
        at, expected = end, number + 1
    return pages


def uses_silk(pages: Sequence[memoryview]) -> bool:
    """Whether any packet of an Opus stream is coded as speech."""
    packets = 0
    for page in pages:
        _, flags, _, count = _HEADER.unpack_from(page)
        at, starts_packet = _HEADER.size + count, not flags & _CONTINUED
        for size in page[_HEADER.size : at]:
            packets += starts_packet
            if starts_packet and size and packets > 2 and page[at] < _FIRST_CELT:
                return True
            at, starts_packet = at + size, size < 255
    return False
