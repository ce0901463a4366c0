"""Finds the damage to an audio file that libsndfile passes over, or that a window would miss."""

import re

from dataserver.codecs.waveform import Waveform
from dataserver_client.errors import BadRecordError

# libsndfile only logs that a header declares more bytes than the file has.
_WRONG_SIZE = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_SPHERE_COUNT = re.compile(rb"NIST_1A.*?sample_count -i (\d+)", re.S)
# A program that writes to a pipe cannot know the size, and declares about 2 or 4 GiB.
_PLACEHOLDERS = range(0x7F000000, 0x80001000), range(0xFFFF0000, 1 << 32), range(1 << 62, 1 << 64)
_HEADER_BYTES = 44  # Some programs count a WAV's header as data.


def cut_short(has: int, declared: int, unit: str = "bytes") -> BadRecordError:
    return BadRecordError(f"its audio file is cut short: it has {has:,} of {declared:,} {unit}")


def check_sizes(data: memoryview, log: str, length: int) -> None:
    """Check a file of plain samples, such as WAV, by libsndfile's log of its header."""
    for sizes in _WRONG_SIZE.findall(log):
        declared, has = map(int, sizes)
        if declared > has + _HEADER_BYTES and not any(declared in x for x in _PLACEHOLDERS):
            raise cut_short(has, declared)
    if (count := _SPHERE_COUNT.match(data[:1024])) and int(count[1]) > length:
        raise cut_short(length, int(count[1]), "samples")


def check_last_sample(waveform: Waveform) -> None:
    try:
        waveform.samples(waveform.length - 1, waveform.length)
    except BadRecordError:
        raise BadRecordError("its audio file is cut short, or damaged at its end") from None
