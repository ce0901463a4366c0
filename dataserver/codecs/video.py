"""Decodes chosen frames of a video file, exactly as a decode of the whole file gives them.

The packets' times tell which frame is which, so decoding can begin at a keyframe. What arrives is
checked against them. Where there is any doubt, the whole file is decoded and its frames counted.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dataserver.codecs import notes
from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.codecs.ffmpeg import open_container
from dataserver.codecs.images import MAX_PIXELS, OrientedImage, check_memory
from dataserver.codecs.video_colors import to_rgb
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.errors import BadRecordError

# Given the number of frames in a video, it returns the numbers of those that are wanted, in order.
Chooser = Callable[[int], Indices]

# These hold their own frames. Playlists and scripts, which name other files, are left out.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,nut,ivf,gif,h264,hevc,m4v"
_OPENING = {"format_whitelist": f"{_FORMATS},yuv4mpegpipe", "protocol_whitelist": "none"}
# Opening a file decodes some frames to learn what these containers have said already.
_DESCRIBED = (b"ftyp", b"\x1a\x45\xdf\xa3")
_NO_PROBING = {"codec_whitelist": "none"}
# In these codecs a packet holds one frame, and a keyframe needs nothing from before it.
_SEEKABLE = ("h264", "hevc", "vp9", "av1", "libdav1d", "mjpeg", "prores")
# These never write three zeros in a row inside a frame, yet FFmpeg decodes any number of them.
_WITHOUT_ZEROS = ("h264", "hevc")
_MAX_REORDERING = 32  # packets
_KEPT_BYTES = 64 << 20  # Up to this size, packets or frames are kept rather than made twice.
# For the signs in a display matrix's upper left corner, this is the EXIF orientation.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
# FFmpeg calls these errors, but no frame is the worse for them. The first follows a cut at a
# keyframe, and the last is its answer to _NO_PROBING.
_HARMLESS = ("mmco: unref short", "APP fields", "timescale not set", "not on whitelist")
# For each size that MPEG-TS packets may have, this is how far from its end a packet has its mark.
_TS_PACKETS, _TS_SYNC = {188: 188, 192: 188, 204: 204}, 0x47
_ASF_SIZE = re.compile(rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", re.S)
_INDEXED = ("mov", "avi")  # These list every frame, and FFmpeg skips those that it cannot find.


class VideoFile(NamedTuple):
    """A file's bytes, which must stay valid until its frames have been decoded."""

    data: Bytes | bytes
    exif_orientation: bool | Literal["ignore"] = False
    max_pixels: int = MAX_PIXELS

    def size(self) -> tuple[int, int]:
        """The width and height of the first frame."""
        return self.frames(lambda length: np.zeros(1, np.int64))[1][0].size

    def frames(self, choose: Chooser) -> tuple[Indices, list[Image]]:
        """The chosen numbers and their frames. Raises BadRecordError for a damaged file."""
        import av

        try:
            with _ffmpeg_errors() as errors:
                reader = _VideoReader(memoryview(self.data), self.max_pixels, errors)  # type: ignore[arg-type]
                numbers, frames = reader.from_keyframes(choose) or reader.from_start(choose)
        except av.FFmpegError as error:
            raise _damaged(error.strerror) from None
        if len({(frame.width, frame.height) for frame in frames}) > 1:
            raise BadRecordError(
                "the video changes its size within the clip; encode it at one size"
            )
        images: list[Image] = list(map(_Frame, frames))
        if self.exif_orientation != "ignore" and (turn := _orientation(frames[0])):
            if self.exif_orientation:
                images = [OrientedImage(image, turn) for image in images]
            else:
                notes.pending.add(notes.VIDEO_NOT_UPRIGHT)
        return numbers, images


def _orientation(frame: Any) -> int | None:
    """The EXIF orientation by which a player rotates or mirrors the frame, if it does."""
    from av.sidedata.sidedata import SideDataContainer

    # The frame's own `side_data` refers back to it, which would keep its pixels in memory.
    if (matrix := SideDataContainer(frame).get("DISPLAYMATRIX")) is None:  # type: ignore[call-arg]
        return None
    entries = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]
    return _ORIENTATIONS.get(tuple(np.sign(entries).tolist()))


class _Frame:
    """A decoded frame, which is converted to RGB when its pixels are needed."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.size = frame.width, frame.height

    def pixels(self, box: Box) -> Array:
        import av

        try:
            return ArrayImage(to_rgb(self._frame)).pixels(box)
        except av.FFmpegError as error:
            raise BadRecordError(f"FFmpeg cannot convert it to RGB: {error.strerror}") from None


class _VideoReader:
    """Both ways to decode one file. `errors` is where FFmpeg's error messages collect."""

    def __init__(self, data: memoryview, max_pixels: int, errors: list[Any]) -> None:
        self._data, self._max_pixels, self._errors = data, max_pixels, errors

    def from_keyframes(self, choose: Chooser) -> tuple[Indices, list[Any]] | None:
        """Decode only what the chosen frames depend on. Returns None if there is any doubt."""
        import av

        head = self._data[:8].tobytes()
        probes = not any(mark in head for mark in _DESCRIBED)
        # An error here may only mean that the frames before the keyframe are needed.
        with contextlib.suppress(av.FFmpegError, BadRecordError), contextlib.ExitStack() as stack:
            stream = stack.enter_context(self._opened(probes))
            if stream.codec_context.name not in _SEEKABLE:
                return None
            packets: Iterable[Any] = self._packets(stream)
            if len(self._data) <= _KEPT_BYTES:
                packets = list(packets)
            table = _PacketTable.of(packets)
            if table is None:
                return None
            numbers = choose(len(table.shown))
            if not isinstance(packets, list):
                stream = stack.enter_context(self._opened(probes))
                packets = self._packets(stream)
            wanted = table.shown[numbers]
            if found := self._decode_runs(stream.codec_context, iter(packets), table, wanted):
                return numbers, [found[time] for time in table.times[wanted].tolist()]
        return None

    def _decode_runs(
        self, decoder: Any, packets: Iterator[Any], table: "_PacketTable", wanted: Indices
    ) -> dict[int, Any] | None:
        """The frames of the wanted packets by their times, if all arrive as the table says."""
        times, found, taken = set(table.times[wanted].tolist()), {}, 0
        # Other codecs' frames of that kind may still be needed. And unless frames are reordered,
        # only the arrival of each one shows that the times are those of the frames.
        skips = decoder.name == "h264" and table.is_reordered
        for first, end in table.runs(wanted):
            began = table.times[first]
            # The frames that are shown before the keyframe need the group before it.
            run = (
                x for x in itertools.islice(packets, first - taken, end - taken) if x.pts >= began
            )
            arrived, taken = [], end
            for frame in self._decoded(decoder, run, times if skips else None):
                if frame.interlaced_frame or frame.pts is None:  # A packet may be half a frame.
                    return None
                arrived.append(frame.pts)
                if frame.pts in times:
                    check_memory((frame.width, frame.height), 3 * len(times))
                    found[frame.pts] = frame
            shown = table.times[first:end][table.is_shown[first:end]]
            due = np.sort(shown[shown >= began]).tolist()
            if skips:
                needed = {*arrived, *times, began}
                due = [time for time in due if time in needed]
            if arrived != due:
                return None
            decoder.flush_buffers()
        return found if len(found) == len(times) else None

    def from_start(self, choose: Chooser) -> tuple[Indices, list[Any]]:
        kept, length = [], 0
        for length, frame in enumerate(self._all_frames(), 1):
            if length * frame.width * frame.height * 3 <= 2 * _KEPT_BYTES:
                kept.append(frame)
        if not length:
            raise _damaged("it holds no frame")
        numbers = choose(length)
        if len(kept) == length:
            return numbers, [kept[number] for number in numbers.tolist()]
        check_memory((frame.width, frame.height), 3 * len(numbers))
        found = dict.fromkeys(numbers.tolist())
        kept.clear()
        with contextlib.closing(self._all_frames()) as frames:  # type: ignore[type-var]
            for number, frame in zip(range(numbers[-1] + 1), frames, strict=False):
                if number in found:
                    found[number] = frame
        return numbers, [found[number] for number in numbers.tolist()]

    def _all_frames(self) -> Iterator[Any]:
        with self._opened(probes=True) as stream:
            decoder, packets = stream.codec_context, self._packets(stream)
            first = next(packets, None)
            if first is None:
                return
            packets = itertools.chain([first], packets)
            if decoder.name in ("h264", "hevc"):  # These give nothing for a recording's cut start.
                packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
            yield from self._decoded(decoder, packets, None)

    @contextlib.contextmanager
    def _opened(self, probes: bool) -> Iterator[Any]:
        """The file's first video stream, leaving out any cover picture."""
        import av

        self._errors.clear()
        limit = {"max_pixels": str(self._max_pixels)}
        with open_container(
            self._data,
            options=limit,
            container_options=_OPENING if probes else _OPENING | _NO_PROBING,
        ) as container:
            cover = av.stream.Disposition.attached_pic
            stream = next((x for x in container.streams.video if not x.disposition & cover), None)
            if stream is None:
                raise BadRecordError(
                    'the file has no video stream. If it is sound, give it the kind "audio"'
                )
            if (decoder := stream.codec_context) is None:
                raise BadRecordError("FFmpeg has no decoder for the video; encode it as H.264")
            if decoder.width * decoder.height > self._max_pixels:
                raise BadRecordError(
                    f"the video is {decoder.width}x{decoder.height}, and the limit is "
                    f"{self._max_pixels:,} pixels; `max_pixels` sets it"
                )
            # The decoders that probed the file complain of a start that is only cut.
            self._errors[:] = [x for x in self._errors if x[1] == container.format.name]
            self._check_errors()
            # H.264's decoder reports every error anyway, and would also stop at a harmless one.
            checks = "crccheck" if decoder.name == "h264" else "crccheck+explode"
            decoder.thread_count, decoder.options = 1, limit | {"err_detect": checks}
            yield stream

    def _packets(self, stream: Any) -> Iterator[Any]:
        count = 0
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise _damaged("a packet is incomplete")
            if packet.size:
                count += 1
                yield packet
        self._check_errors()
        if self._is_cut_short(kind := stream.container.format.name.partition(",")[0]):
            raise _damaged("the file ends early")
        listed = stream.index_entries if kind in _INDEXED else ()
        if count < len(listed) and count < sum(entry.size > 0 for entry in listed):
            raise _damaged("frames that its index lists are missing")

    def _is_cut_short(self, kind: str) -> bool:
        """FFmpeg takes these files for whole if they end between two packets."""
        size = len(self._data)
        if kind == "avi":
            return size < 8 + int.from_bytes(self._data[4:8], "little") < 1 << 32
        if kind == "flv":  # A tag ends in its own size, and begins with its kind.
            last = size - 4 - int.from_bytes(self._data[-4:], "big")
            return last < 0 or self._data[last] not in (8, 9, 18)
        if kind == "mpegts":
            return not any(
                size % each == 0 and self._data[size - last] == _TS_SYNC
                for each, last in _TS_PACKETS.items()
            )
        if kind == "asf":  # A recording of a live stream tells no size.
            header = _ASF_SIZE.search(self._data)
            return bool(header and size < int.from_bytes(header[1], "little") < 1 << 40)
        return False

    def _decoded(
        self, decoder: Any, packets: Iterable[Any], only: set[int] | None
    ) -> Iterator[Any]:
        """With `only`, frames of other times are skipped if no frame refers to them."""
        allows_zeros = decoder.name not in _WITHOUT_ZEROS
        for packet in itertools.chain(packets, [None]):
            if packet is not None and not allows_zeros and _has_hole(bytes(packet)):
                raise _damaged("part of a frame is overwritten with zeros")
            if only is not None and packet is not None:
                decoder.skip_frame = "DEFAULT" if packet.pts in only else "NONREF"
            frames = decoder.decode(packet)
            if self._errors:
                self._check_errors()
            for frame in frames:
                if frame.is_corrupt:
                    raise _damaged("a frame has errors")
                yield frame

    def _check_errors(self) -> None:
        for _, _, message in self._errors:
            if not any(harmless in message for harmless in _HARMLESS):
                raise _damaged(message.strip())
        self._errors.clear()


class _PacketTable(NamedTuple):
    """The packets of a video whose times leave no doubt about its frames, in the file's order."""

    times: Indices
    is_shown: Array  # An edit list hides some.
    keyframes: Indices
    shown: Indices  # For each frame, this is its packet.

    @classmethod
    def of(cls, packets: Iterable[Any]) -> "_PacketTable | None":
        rows = [(x.pts, x.is_keyframe, not x.is_discard) for x in packets]
        if not rows or any(row[0] is None for row in rows):
            return None
        times, is_key, is_shown = np.array(rows, np.int64).T
        order, keyframes = np.argsort(times), np.flatnonzero(is_key)
        shown = order[is_shown[order] == 1]
        is_sound = (
            is_key[0]
            and len(shown)
            and times[shown[0]] >= times[0]
            and np.diff(times[order]).all()
            and np.abs(order - np.arange(len(order))).max() <= _MAX_REORDERING
            and (np.maximum.accumulate(times)[keyframes] == times[keyframes]).all()
        )
        return cls(times, is_shown == 1, keyframes, shown) if is_sound else None

    @property
    def is_reordered(self) -> bool:
        return bool((np.diff(self.times) < 0).any())

    def runs(self, wanted: Indices) -> Sequence[tuple[int, int]]:
        """The ranges of packets, each from a keyframe, that the wanted packets need."""
        before = self.times[self.keyframes].searchsorted(self.times[wanted], "right") - 1
        # If the times only count the packets, the next one shows whether frames are reordered.
        lasts = wanted if self.is_reordered else np.minimum(wanted + 1, len(self.times) - 1)
        runs: list[tuple[int, int]] = []
        for first, packet in zip(self.keyframes[before].tolist(), lasts.tolist(), strict=True):
            if runs and first <= runs[-1][1]:
                runs[-1] = runs[-1][0], max(runs[-1][1], packet + 1)
            else:
                runs.append((first, packet + 1))
        return runs


def _has_hole(packet: bytes) -> bool:
    """Zeros may pad a packet, and may come before the 1 that starts one of its parts."""
    place = packet.find(bytes(32))
    return place >= 0 and packet[place:].lstrip(b"\0")[:1] > b"\1"


def _damaged(reason: object) -> BadRecordError:
    return BadRecordError(f"the video is damaged, or of a kind that is not read ({reason})")


@contextlib.contextmanager
def _ffmpeg_errors() -> Iterator[list[Any]]:
    """Collect FFmpeg's error messages, which are its only sign of some damage, and print none."""
    from av import logging

    level, skips = logging.get_level(), logging.get_skip_repeated()
    logging.set_level(logging.ERROR)
    logging.set_skip_repeated(False)
    try:
        with logging.Capture() as errors:
            yield errors
    finally:
        logging.set_level(level)
        logging.set_skip_repeated(skips)
