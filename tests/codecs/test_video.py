"""Chosen frames must be those of a full decode, and damage must be a bad record."""

import io
import platform
import socket

import av
import numpy as np
import pytest

from dataserver.codecs import notes, video, video_colors
from dataserver.codecs.images import all_pixels
from dataserver.codecs.video import VideoFile
from dataserver_client.errors import BadRecordError
from support.videos import KINDS, encoded, full_decode, moving_pictures, video_bytes

EVERY_START = ("open-gop.mp4", "edit-list.mp4", "h264.avi", "hevc.mp4")


def chosen(content, numbers, **settings):
    """The video's length, and these of its frames."""
    lengths = []

    def choose(length):
        lengths.append(length)
        return np.array(numbers)

    _, frames = VideoFile(content, **settings).frames(choose)
    return lengths[-1], np.stack(list(map(all_pixels, frames)))


def test_tags_need_not_be_utf_8():
    content = video_bytes()
    tagged = content.replace(b"VideoHandler", "Bilder für 1".encode("latin-1"))
    assert tagged != content
    np.testing.assert_array_equal(chosen(tagged, [3, 27])[1], full_decode(content)[[3, 27]])


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_those_of_a_full_decode(kind, capfd):
    content = video_bytes(kind)
    whole = full_decode(content)
    capfd.readouterr()
    for first in range(0, len(whole), 1 if kind in EVERY_START else 7):
        for stride, count in ((1, 1 + first % 3), (3 if first % 2 else 13, 3)):
            numbers = np.minimum(first + stride * np.arange(count), len(whole) - 1)
            length, frames = chosen(content, numbers)
            assert length == len(whole)
            np.testing.assert_array_equal(frames, whole[numbers], f"frames {numbers}")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["h264.mp4", "open-gop.mp4", "edit-list.mp4", "vp9.webm"])
def test_usual_files_are_decoded_from_a_keyframe(kind, monkeypatch):
    monkeypatch.delattr(video._VideoReader, "from_start")
    content = video_bytes(kind)
    np.testing.assert_array_equal(chosen(content, [21, 23])[1], full_decode(content)[[21, 23]])


@pytest.mark.parametrize("kind", ["h264.mp4", "mpeg4.avi"])
def test_a_file_too_large_to_keep_is_read_twice(kind, monkeypatch):
    monkeypatch.setattr(video, "_KEPT_BYTES", 1000)
    content = video_bytes(kind)
    np.testing.assert_array_equal(chosen(content, [3, 27])[1], full_decode(content)[[3, 27]])


def test_a_recording_that_starts_between_keyframes_is_read():
    content = video_bytes("h264.ts", 40)
    content = content[: 3 * 188] + content[len(content) // 188 // 5 * 188 :]
    whole = full_decode(content)
    assert 0 < len(whole) < 40
    length, frames = chosen(content, [0, 5])
    assert length == len(whole)
    np.testing.assert_array_equal(frames, whole[[0, 5]])


def with_index_first(content, folder):
    path = str(folder / "first.mp4")
    with (
        av.open(io.BytesIO(content)) as old,
        av.open(path, "w", None, {"movflags": "faststart"}) as new,
    ):
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                packet.stream = stream
                new.mux(packet)
    return (folder / "first.mp4").read_bytes()


def packet_ranges(content):
    with av.open(io.BytesIO(content)) as container:
        return [(x.pos, x.pos + x.size) for x in container.demux(video=0) if x.size]


@pytest.mark.parametrize("kind", ["h264.mp4", "vp9.webm", "h264.ts", "mpeg4.avi", "h264.flv"])
def test_a_file_that_is_cut_short_is_bad(kind, capfd):
    content = video_bytes(kind)
    capfd.readouterr()
    for share in (0.001, 0.51, 0.77):
        with pytest.raises(BadRecordError, match="damaged"):
            chosen(content[: int(len(content) * share)], [0])
    assert capfd.readouterr().err == ""


def test_a_file_that_ends_between_two_packets_is_bad(tmp_path):
    content = with_index_first(video_bytes(), tmp_path)
    assert chosen(content, [0])[0] == 30
    with pytest.raises(BadRecordError, match="damaged"):
        chosen(content[: packet_ranges(content)[20][1]], [0])


@pytest.mark.parametrize("kind", ["h264.mp4", "mpeg4.avi"])
def test_a_frame_that_ffmpeg_would_conceal_is_bad(kind):
    content = bytearray(video_bytes(kind))
    start, end = packet_ranges(bytes(content))[1]
    middle = (start + end) // 2
    content[middle : end - 8] = bytes(end - 8 - middle)
    assert len(full_decode(bytes(content))) == 30
    with pytest.raises(BadRecordError, match="damaged"):
        chosen(bytes(content), [5])


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(video_bytes("h264.ts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for text in (
            "ffconcat version 1.0\nfile other.ts\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
        ):
            with pytest.raises(BadRecordError, match="not read"):
                chosen(text.encode(), [0])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("mirrors", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_rotation_is_applied_if_asked_for_and_else_told(degrees, mirrors):
    content = video_bytes(count=4, rotation=degrees, mirrors=mirrors)
    stored = full_decode(content)[1:3]
    upright = np.rot90(stored, degrees // 90, (1, 2))[:, :, :: -1 if mirrors else 1]
    for setting, expected in ((False, stored), ("ignore", stored), (True, upright)):
        notes.pending.clear()
        frames = chosen(content, [1, 2], exif_orientation=setting)[1]
        np.testing.assert_array_equal(frames, expected)
        assert bool(notes.pending) == (not setting and bool(degrees or mirrors))


def test_an_avi_may_leave_out_frames_but_not_lose_them():
    content = video_bytes("mjpeg.avi", 12, is_uneven=True)
    assert chosen(content, [0])[0] == 12
    start = packet_ranges(content)[5][0] - 8
    with pytest.raises(BadRecordError, match="missing"):
        chosen(content[:start] + bytes(16) + content[start + 16 :], [0])


def test_a_file_that_is_cut_where_another_kind_of_packet_would_end_is_bad():
    content = video_bytes("h264.ts")
    for size in range(192 * 10, len(content), 192):
        if size % 188 and content[size - 188] != 0x47 and size % 204:
            with pytest.raises(BadRecordError, match="damaged"):
                chosen(content[:size], [0])


def test_a_wmv_that_lacks_its_end_is_bad():
    content = encoded(moving_pictures(30), "asf", "wmv2", {})
    assert chosen(content, [0])[0] == 30
    with pytest.raises(BadRecordError, match="ends early"):
        chosen(content[:-20], [0])


def test_max_pixels_holds_for_frames():
    with pytest.raises(BadRecordError, match="max_pixels"):
        chosen(video_bytes(count=2), [0], max_pixels=1000)


def noise_frame(name, size, colorspace, color_range):
    frame, random = av.VideoFrame(*size, name), np.random.default_rng(1)
    frame.colorspace, frame.color_range = colorspace, color_range
    for plane in frame.planes:
        plane.update(random.bytes(plane.buffer_size))
    return frame


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only there is FFmpeg the reference")
@pytest.mark.parametrize("name", video_colors._SHORTCUTS)
def test_numpy_gives_the_colours_of_x86(name):
    for colorspace in (1, 2, 4, 5, 6, 7, 9):
        for color_range, size in ((0, (64, 48)), (1, (35, 18)), (2, (50, 34))):
            frame = noise_frame(name, size, colorspace, color_range)
            expected = frame.to_ndarray(format="rgb24")
            np.testing.assert_array_equal(video_colors.portable_rgb(frame), expected)
            np.testing.assert_array_equal(video_colors.to_rgb(frame), expected)
