"""Converts decoded video frames to RGB, with the same bytes on every CPU.

FFmpeg converts the usual 8-bit frames in one way on x86 and in others elsewhere, which differ by
up to three levels. The x86 bytes are the reference, and NumPy makes them where FFmpeg does not.
"""

import functools
from typing import Any

import numpy as np

from dataserver.codecs import notes
from dataserver_client.common.schema import Array

# The formats that FFmpeg has that shortcut for, with the rows that share one row of colour.
_SHORTCUTS = {"yuv420p": 2, "yuvj420p": 2, "yuva420p": 2, "yuv422p": 1, "yuvj422p": 1}
# By a frame's colour space: what V adds to red, U to blue, and U and V to green, in 16 bits.
_BT601 = 104597, 132201, -25675, -53279
_BT2020 = 110013, 140363, -12277, -42626
_MATRICES = {
    1: (117489, 138438, -13975, -34925),  # BT.709
    4: (104448, 132798, -24759, -53109),  # FCC
    7: (117579, 136230, -16907, -35559),  # SMPTE 240M
    9: _BT2020,
    10: _BT2020,
}
_FULL_RANGE = 2


def to_rgb(frame: Any) -> Array:
    """A frame as (height, width, 3) uint8, as PyAV's `to_ndarray(format="rgb24")` on x86."""
    if frame.format.name not in _SHORTCUTS and frame.format.components[0].bits > 8:
        notes.pending.add(notes.VIDEO_CUT_TO_8_BITS)
    if frame.format.name in _SHORTCUTS and frame.height % 2 == 0 and not _ffmpeg_agrees():
        return portable_rgb(frame)
    return _ffmpeg_rgb(frame)


def portable_rgb(frame: Any) -> Array:
    """Fixed-point arithmetic on a frame of one of the usual formats, with the nearest colour."""
    luma, *chroma = (
        np.frombuffer(x, np.uint8).reshape(-1, x.line_size)[: x.height, : x.width].astype(np.int32)
        for x in frame.planes[:3]
    )
    matrix = _MATRICES.get(frame.colorspace, _BT601)
    if frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj"):
        black, factors = 0, (1 << 16, *(int(x * 224 / 255) for x in matrix))
    else:
        black, factors = 16, ((255 << 16) // 219, *matrix)
    gain, red_v, blue_u, green_u, green_v = ((x + 4) >> 3 for x in factors)
    u, v = (plane - 128 for plane in chroma)
    luma = (luma - black) * gain >> 13
    shifts = v * red_v >> 13, (u * green_u >> 13) + (v * green_v >> 13), u * blue_u >> 13
    planes = np.empty((3, *luma.shape), np.uint8)
    for plane, shift in zip(planes, shifts, strict=True):
        spread = shift.repeat(2, 1).repeat(_SHORTCUTS[frame.format.name], 0)
        plane[...] = (luma + spread[:, : frame.width]).clip(0, 255)
    return planes.transpose(1, 2, 0)


def _ffmpeg_rgb(frame: Any) -> Array:
    pixels: Array = _reformatter().reformat(frame, format="rgb24", threads=1).to_ndarray()
    return pixels


@functools.cache
def _reformatter() -> Any:
    """One serves all frames, since setting it up costs more than converting a small frame."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


@functools.cache
def _ffmpeg_agrees() -> bool:
    import av

    noise = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
    frame = av.VideoFrame.from_ndarray(noise, format="yuv420p")
    return np.array_equal(_ffmpeg_rgb(frame), portable_rgb(frame))
