"""Writes small videos with PyAV, and decodes them whole as the reference."""

import io
from fractions import Fraction

import av
import numpy as np

_X264 = "keyint=12:scenecut=0:b-adapt=0:threads=1"
_X265 = "keyint=12:scenecut=0:log-level=none:pools=none:frame-threads=1"
_FAST = {"deadline": "realtime", "cpu-used": "8", "g": "12"}
# For each name: the container, the codec, its options, and further arguments of `encoded`.
KINDS = {
    "h264.mp4": ("mp4", "libx264", {"x264-params": _X264}, {}),
    "open-gop.mp4": ("mp4", "libx264", {"x264-params": f"{_X264}:open-gop=1:keyint=10"}, {}),
    "no-b-frames.mov": ("mov", "libx264", {"x264-params": f"{_X264}:bframes=0"}, {}),
    "intra-refresh.mp4": ("mp4", "libx264", {"x264-params": f"{_X264}:intra-refresh=1"}, {}),
    "interlaced.mp4": ("mp4", "libx264", {"x264-params": f"{_X264}:interlaced=1"}, {}),
    "edit-list.mp4": ("mp4", "libx264", {"x264-params": _X264}, {"first_time": -5}),
    "variable-rate.mkv": ("matroska", "libx264", {"x264-params": _X264}, {"is_uneven": True}),
    "ten-bits.mp4": ("mp4", "libx264", {"x264-params": _X264}, {"pixel_format": "yuv420p10le"}),
    "h264.ts": ("mpegts", "libx264", {"x264-params": f"{_X264}:open-gop=1"}, {"first_time": 90}),
    "h264.avi": ("avi", "libx264", {"x264-params": _X264}, {}),
    "h264.flv": ("flv", "libx264", {"x264-params": _X264}, {}),
    "hevc.mp4": ("mp4", "libx265", {"x265-params": _X265, "preset": "ultrafast"}, {}),
    "vp9.webm": ("webm", "libvpx-vp9", _FAST, {}),
    "vp8.webm": ("webm", "libvpx", _FAST, {}),
    "mpeg4.avi": ("avi", "mpeg4", {"bf": "2", "g": "12"}, {}),
    "mpeg2.mpg": ("mpeg", "mpeg2video", {"bf": "2", "g": "12"}, {}),
    "mjpeg.avi": ("avi", "mjpeg", {}, {"pixel_format": "yuvj420p"}),
}


def moving_pictures(count, size=(64, 48), seed=0):
    """A pattern that slides, so that no two frames are alike."""
    width, height = size
    blocks = np.random.default_rng(seed).integers(0, 256, (height, width + count, 3), np.uint8)
    pattern = blocks.repeat(6, 0).repeat(6, 1)
    return np.stack([pattern[n % 5 : n % 5 + height, 2 * n : 2 * n + width] for n in range(count)])


def encoded(
    pictures, container, codec, options, pixel_format="yuv420p", first_time=0, is_uneven=False,
    rotation=0, mirrors=False,
):  # fmt: skip
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 25, options)
        encoder = stream.codec_context
        encoder.height, encoder.width = pictures[0].shape[:2]
        encoder.pix_fmt = pixel_format
        if rotation or mirrors:
            stream.set_display_rotation(rotation, hflip=mirrors)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.time_base = Fraction(1, 25)
            frame.pts = first_time + number + is_uneven * (number // 3) ** 2
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def video_bytes(kind="h264.mp4", count=30, size=(64, 48), seed=0, **more):
    container, codec, options, arguments = KINDS[kind]
    pictures = moving_pictures(count, size, seed)
    return encoded(pictures, container, codec, options, **arguments, **more)


def full_decode(content):
    """All frames as (frames, height, width, 3), in the way that PyAV's users get them."""
    with av.open(io.BytesIO(content)) as container:
        return np.stack([x.to_ndarray(format="rgb24") for x in container.decode(video=0)])
