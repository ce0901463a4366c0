"""Decodes the audio that soundfile cannot, such as AAC, whole and with PyAV."""

from typing import Any

import numpy as np

from dataserver.codecs.ffmpeg import open_container
from dataserver.codecs.waveform import ArrayWaveform, Waveform
from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError

# FFmpeg's other formats include playlists, which would make it open the files that they name.
_OPTIONS = {"format_whitelist": "mov,matroska,asf,amr,aac,mp3", "protocol_whitelist": "none"}
_TIMED_FORMATS = ("mov", "matroska", "asf")  # The durations of the others are guesses.
_SLACK_S = 0.25


def decode_with_ffmpeg(data: memoryview) -> Waveform:
    try:
        import av
    except ImportError:
        raise BadRecordError(
            "its audio file is of a kind that needs PyAV, such as AAC. Install the extra `video`, "
            "as in `pip install '.[video]'` in dataserver's folder"
        ) from None
    try:
        with open_container(data, options=_OPTIONS) as file:
            if not file.streams.audio:
                raise BadRecordError("its file has no audio")
            waveform = _decoded(file, file.streams.audio[0])
            if (declared := _declared_seconds(file)) > _SLACK_S + (
                seconds := waveform.length / waveform.sample_rate
            ):
                raise BadRecordError(
                    f"its audio file is cut short: it has {seconds:.2f} of {declared:.2f} seconds"
                )
            return waveform
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadRecordError(f"its audio file is damaged: {reason}") from None


def _decoded(file: Any, stream: Any) -> Waveform:
    blocks: list[Array] = []
    forms = set()
    for packet in file.demux(stream):
        if packet.is_corrupt:
            raise BadRecordError("its audio file is damaged or cut short")
        for frame in packet.decode():
            block, channels = frame.to_ndarray(), frame.layout.nb_channels
            blocks.append(block if frame.format.is_planar else block.reshape(-1, channels).T)
            forms.add((frame.sample_rate, channels, block.dtype))
    if not blocks:
        raise BadRecordError("its audio file holds no samples")
    if len(forms) > 1:
        raise BadRecordError("its audio changes its sample rate or channels on the way")
    return ArrayWaveform(np.concatenate(blocks, axis=1), forms.pop()[0])


def _declared_seconds(file: Any) -> float:
    stream = file.streams.audio[0]
    if not file.format.name.startswith(_TIMED_FORMATS):
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    is_alone = len(file.streams) == 1
    return float((file.duration or 0) - (file.start_time or 0)) / 1e6 if is_alone else 0
