"""Counts an MP3's frames. The format has no checksums, and need not tell its length."""

import functools
import re
from typing import NamedTuple

from dataserver_client.errors import BadRecordError

_HEADER = re.compile(rb"\xff[\xfa\xfb\xf2\xf3\xe2\xe3]")  # of layer III
_XING = re.compile(rb".{13,38}?(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](....)", re.S)
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = 44100, 48000, 32000, 0
# These count a checksum and the side information, for stereo and for mono.
_HEADER_BYTES = {True: (38, 23), False: (23, 15)}
_RUN = 4  # So many headers in a row are no accident.


class Mp3Frames(NamedTuple):
    samples: int  # about as many as a decoder should give, before it trims the encoder's padding
    declared: bool  # whether a header tells that number, so that libsndfile need not guess it
    runs: list[memoryview]  # the frames, without the tags around them
    reach: int = 0  # A frame's bits may lie in the frames of this many samples before it.


@functools.cache
def _frame_bytes(second: int, third: int) -> int:
    """A frame's size by the second and third bytes of its header, or 0 if they make no sense."""
    if not _HEADER.match(bytes((0xFF, second))):
        return 0
    version = second >> 3 & 3
    rate = _RATES[third >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version]
    bits = 1000 * _KILOBITS[version == 3][third >> 4]
    return (144 if version == 3 else 72) * bits // rate + (third >> 1 & 1) if rate and bits else 0


def _run_of_frames(data: memoryview, at: int, most: int) -> tuple[list[int], int]:
    """Return the sizes of the frames that follow each other from here, and where they end."""
    sizes: list[int] = []
    last = len(data) - 3
    while len(sizes) < most and at < last and data[at] == 0xFF:
        if not (size := _frame_bytes(data[at + 1], data[at + 2])):
            break
        sizes.append(size)
        at += size
    return sizes, at


def _next_frames(data: memoryview, at: int) -> int | None:
    found = (header.start() for header in _HEADER.finditer(data, at))
    return next((x for x in found if len(_run_of_frames(data, x, _RUN)[0]) == _RUN), None)


def after_tags(data: memoryview, at: int) -> int:
    """Skip any ID3 tags at this place."""
    at += 128 * (bytes(data[at : at + 3]) == b"TAG")
    while bytes(data[at : at + 3]) == b"ID3":
        size = enumerate(reversed(data[at + 6 : at + 10]))
        at += 10 + sum(byte << 7 * place for place, byte in size)
    return at


def mp3_frames(data: memoryview) -> Mp3Frames:
    """Raises BadRecordError for a gap, which a decoder would close without a word."""
    start = _next_frames(data, after_tags(data, 0))
    if start is None:
        return Mp3Frames(0, False, [])
    sizes, at = _run_of_frames(data, start, len(data))
    runs = [data[start:at]]
    while (following := _next_frames(data, after := after_tags(data, at))) is not None:
        if following != after:  # Files that were joined end to end have only tags between them.
            raise BadRecordError(f"its audio file is damaged at byte {at:,}")
        more, at = _run_of_frames(data, following, len(data))
        sizes += more
        runs.append(data[following:at])
    count, header = len(sizes), _XING.match(data, start)
    declared = int.from_bytes(header[1]) if header else 0
    # The header lies in a frame of its own, which some programs count.
    if count < declared or (declared and at > len(data)):
        raise BadRecordError(
            f"its audio file is cut short: it has {count - 1 - (at > len(data)):,} of "
            f"{declared:,} frames"
        )
    is_mpeg1, is_mono = data[start + 1] >> 3 & 3 == 3, data[start + 3] >> 6 == 3
    each, reservoir = (1152, 511) if is_mpeg1 else (576, 255)
    room = max(min(sizes) - _HEADER_BYTES[is_mpeg1][is_mono], 1)
    return Mp3Frames(count * each, 0 < count - 1 <= declared, runs, (reservoir // room + 4) * each)
