"""Finds a FLAC file's frames by their numbers, so that soundfile need not seek.

libFLAC seeks by decoding each frame that it tries, which costs about as much as a short window.
Samples may look like a frame's header here, but then they fail the decoder's checksums.
"""

import functools
import re
from typing import NamedTuple

# The first block tells the least and most samples of a frame, which are equal, and its most bytes.
_START = re.compile(rb"fLaC[\0\x80]\0\0\x22(..)\1...(...)(.{8}).{16}", re.S)
_FIRST_FRAME = re.compile(rb"\xff\xf8(.).\0", re.S)
# FLAC codes a frame's number as UTF-8 codes a character.
_NUMBER = rb"[\0-\x7f]|(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]|[\xf0-\xf3][\x80-\xbf]{2})[\x80-\xbf]"
_MOST_FRAMES = 0xD800  # UTF-8 has a gap here. That is an hour at 48 kHz.
_MOST_TRIES = 64


@functools.cache
def _headers(third_byte: bytes | None) -> re.Pattern[bytes]:
    """The third byte tells a frame's length and sample rate, and None stands for any."""
    third = re.escape(third_byte) if third_byte else b"."
    return re.compile(rb"\xff\xf8%b(?=.(%b))" % (third, _NUMBER), re.S)


def _number_of(header: re.Match[bytes]) -> int:
    return ord(str(header[1], "utf-8", "replace")[0])


class FlacFrames(NamedTuple):
    """A FLAC file whose frames are numbered from 0, and hold equally many samples."""

    data: memoryview
    head: bytes  # The file would start with these bytes if it had no tags and no cover.
    headers: re.Pattern[bytes]  # This matches every frame but a short last one.
    first_at: int
    frame_length: int
    most_frame_bytes: int
    sample_rate: int
    channels: int
    length: int

    @classmethod
    def of(cls, data: memoryview) -> "FlacFrames | None":
        """Returns None for any other file, and for one that does not end in its last frame."""
        if not (start := _START.match(data)):
            return None
        each, most_bytes, form = map(int.from_bytes, start.groups())
        rate, channels, length = form >> 44, (form >> 41 & 7) + 1, form & (1 << 36) - 1
        at, is_last = 4, False
        while not is_last and at < len(data):
            is_last, at = data[at] > 0x7F, at + 4 + int.from_bytes(data[at + 1 : at + 4])
        first = _FIRST_FRAME.match(data, at)
        if not (first and rate and 0 < length <= each * _MOST_FRAMES):
            return None
        last_headers = _headers(None).finditer(data, max(len(data) - most_bytes, at))
        if (length - 1) // each not in map(_number_of, last_headers):
            return None
        head = b"fLaC\x80" + start[0][5:]
        return cls(data, head, _headers(first[1]), at, each, most_bytes, rate, channels, length)

    def excerpt(self, start: int, stop: int) -> tuple[bytes, int] | None:
        """A shorter FLAC file that holds these samples, and the sample with which it starts."""
        number = max(min(start, self.length - self.frame_length), 0) // self.frame_length
        if (at := self._place_of(number)) is None:
            return None
        count = (stop - 1) // self.frame_length + 1 - number
        frames = self.data[at : at + count * self.most_frame_bytes]
        return self.head + frames, number * self.frame_length

    def _place_of(self, number: int) -> int | None:
        """Search by interpolation. The frames from `low` up to `high` start between two places."""
        low, low_at = 0, self.first_at
        high, high_at = -(-self.length // self.frame_length), len(self.data)
        for tries in range(_MOST_TRIES):
            # Silence makes frames so unequal that only halving is sure to make progress.
            share = 0.5 if tries % 3 == 2 else max(number - low - 0.5, 0) / (high - low)
            guess = low_at + int((high_at - low_at) * share)
            header = self.headers.search(self.data, guess)
            if header is None or (found := _number_of(header)) > number:
                high, high_at = min(found, high) if header else high, guess
            elif found < number:
                low, low_at = max(found + 1, low), header.end()
            else:
                return header.start()
        return None
