"""Opens audio files with soundfile, and decodes only the samples that are asked for."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataserver.codecs.audio_damage import check_last_sample, check_sizes
from dataserver.codecs.audio_ffmpeg import decode_with_ffmpeg
from dataserver.codecs.buffer_file import BufferFile
from dataserver.codecs.flac_frames import FlacFrames
from dataserver.codecs.mp3_frames import after_tags, mp3_frames
from dataserver.codecs.ogg_pages import ogg_pages, uses_silk
from dataserver.codecs.waveform import ArrayWaveform, Waveform
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import BadRecordError, DatasetError

# soundfile reads none of MP4, Matroska, ASF, AMR and bare AAC.
_FOR_FFMPEG = re.compile(rb"....ftyp|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|#!AMR|\xff[\xf1\xf9]", re.S)
# A lossy decoder needs the samples before a window to reach the state of a full decode.
_LEAD_IN_S = 0.5
_SILK_LEAD_IN_S = (
    30  # Opus's speech codec never quite reaches it, so most files are decoded from 0.
)
_UNKNOWN_LENGTH = 1 << 62
_MOST_SAMPLES = 1 << 30  # These are 4 GiB as float32.
_BLOCK = 1 << 18
_MP3_SLACK = 4 * 1152  # A decoder drops a header's frame, a partial one and the encoder's delay.


@functools.cache
def _sound_file() -> Any:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise DatasetError(
            f"reading audio needs soundfile ({error}). Install the extra `audio`, as in "
            "`pip install '.[audio]'` in dataserver's folder"
        ) from None

    class SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Otherwise soundfile seeks after each read, which is slow and resets MP3's state."""
            return False

    return SequentialSoundFile


def open_audio(content: Bytes | bytes | None) -> Waveform:
    """Read a file's header, and check that the file is whole. Raises BadRecordError if not."""
    if content is None or not len(content):
        raise BadRecordError("its audio file is empty")
    data = memoryview(content)  # type: ignore[arg-type]
    if _FOR_FFMPEG.match(data, after_tags(data, 0)):
        return decode_with_ffmpeg(data)
    sound_file = _sound_file()
    if flac := FlacFrames.of(data):
        return _FlacWaveform(flac)
    try:
        file = sound_file(BufferFile(data))
        can_seek = super(sound_file, file).seekable() and 0 < file.frames < _UNKNOWN_LENGTH
        format, lead_in_s = file.format, 0.0
        if format == "OGG":
            pages = ogg_pages(data)
            is_speech = file.subtype == "OPUS" and uses_silk(pages)
            lead_in_s = _SILK_LEAD_IN_S if is_speech else _LEAD_IN_S
        elif format == "MP3":
            frames = mp3_frames(data)
            lead_in_s = max(_LEAD_IN_S, frames.reach / file.samplerate)
            if file.frames < frames.samples - _MP3_SLACK:  # libsndfile would stop at its guess.
                return decode_with_ffmpeg(memoryview(b"".join(frames.runs)))
            can_seek &= frames.declared
        elif format != "FLAC":
            check_sizes(data, file.extra_info, file.frames)
        if can_seek:
            waveform = _FileWaveform(data, file, lead_in_s)
            if format == "FLAC":
                check_last_sample(waveform)
            return waveform
        samples = _rest_of(file)
    except RuntimeError as error:
        raise _unreadable(error) from None
    if format == "MP3" and len(samples) < frames.samples - _MP3_SLACK:
        raise BadRecordError(f"its audio file is damaged after sample {len(samples):,}")
    if not len(samples):
        raise BadRecordError("its audio file holds no samples")
    return ArrayWaveform(samples.T, file.samplerate)


def _unreadable(error: Exception) -> BadRecordError:
    reason = getattr(error, "error_string", str(error)).removeprefix("Error : ").rstrip(".")
    return BadRecordError(f"its audio file is damaged or of an unknown format: {reason}")


def _rest_of(file: Any) -> Array:
    blocks = [file.read(_BLOCK, "float32", always_2d=True)]
    while len(blocks[-1]) == _BLOCK:
        _check_count(len(blocks) * _BLOCK * file.channels)
        blocks.append(file.read(_BLOCK, "float32", always_2d=True))
    return np.concatenate(blocks)


def _check_count(samples: int) -> None:
    if samples > _MOST_SAMPLES:
        raise BadRecordError("its audio is too long to decode whole, at over 4 GiB")


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """After a seek in a valid MP3, mpg123 prints errors about the frames that it skips."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb", 0) as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


class _FileWaveform(Waveform):
    """A file that tells its length, and in which libsndfile can seek."""

    def __init__(self, data: memoryview, file: Any, lead_in_s: float) -> None:
        self.sample_rate, self.channels = file.samplerate, file.channels
        self.length = self.padded_length = file.frames
        self._data, self._unused, self._is_mp3 = data, file, file.format == "MP3"
        self._lead_in = int(lead_in_s * self.sample_rate)

    def samples(self, start: int, stop: int) -> Array:
        _check_count((stop - start) * self.channels)
        first = max(start - self._lead_in, 0)
        result = np.empty((stop - first, self.channels), np.float32)
        # A lossy decoder's state depends on earlier reads, so each read has a decoder of its own.
        unused, self._unused = self._unused, None
        try:
            file = _sound_file()(BufferFile(self._data)) if unused is None else unused
            with file, _without_stderr() if first and self._is_mp3 else contextlib.nullcontext():
                if first:
                    file.seek(first)
                count = file.buffer_read_into(result, "float32")
        except RuntimeError as error:
            raise _unreadable(error) from None
        if count < len(result):
            raise BadRecordError(
                f"its audio file is damaged or cut short: it should have {self.length:,} samples, "
                f"but has none at {first + count:,}"
            )
        return result[start - first :].T


class _FlacWaveform(Waveform):
    """A FLAC file of the usual kind, of which soundfile sees only the frames that are needed."""

    def __init__(self, flac: FlacFrames) -> None:
        self._flac, self.sample_rate, self.channels = flac, flac.sample_rate, flac.channels
        self.length = self.padded_length = flac.length

    def samples(self, start: int, stop: int) -> Array:
        _check_count((stop - start) * self.channels)
        if excerpt := self._flac.excerpt(start, stop):
            content, first = excerpt
            result = np.empty((stop - first, self.channels), np.float32)
            with contextlib.suppress(RuntimeError), _sound_file()(io.BytesIO(content)) as file:
                if file.buffer_read_into(result, "float32") == len(result):
                    return result[start - first :].T
        # Only a seek in the whole file tells damage from a frame that was not found.
        try:
            file = _sound_file()(BufferFile(self._flac.data))
        except RuntimeError as error:
            raise _unreadable(error) from None
        return _FileWaveform(self._flac.data, file, 0).samples(start, stop)
