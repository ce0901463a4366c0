"""A record's video, and the rule that chooses a clip of its frames."""

from typing import NamedTuple

import numpy as np

from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.codecs.video import VideoFile
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import BadRecordError, UsageError

FRAME_NUMBERS = "frame_numbers"  # the name and the role of the field that lists a clip's frames
_MAX_USUAL_CHANNELS = 4


class ClipRule(NamedTuple):
    """A dataset's settings for video."""

    frames: int | None  # None stands for all that are left.
    stride: int
    start: str | int
    repeats: bool  # whether a short video's last frame fills the clip

    def numbers(self, length: int, draw: float) -> Indices:
        """The clip's frames in a video of this length. Saved states replay the use of `draw`."""
        fixed = self.start if isinstance(self.start, int) else 0
        count = self.frames or max(length - fixed, 1)
        spare = length - fixed - ((count - 1) * self.stride + 1)
        if not length or (spare < 0 and not self.repeats):
            raise BadRecordError(
                f"the video has {length} frames, but the clip needs {length - spare}. Lower "
                '`frames`, `stride` or `start`, or set short_videos="repeat" to repeat its last one'
            )
        spare = max(spare, 0)
        first = {"random": int(draw * (spare + 1)), "center": spare // 2}.get(
            str(self.start), fixed
        )
        return np.array([min(first + n * self.stride, length - 1) for n in range(count)], np.int64)


class Clip:
    """One row of a field of video. Only the worker's pipeline has the draw that it waits for."""

    def __init__(self, video: VideoFile | Array, rule: ClipRule) -> None:
        self._video, self._rule = video, rule
        self._chosen: tuple[Indices, list[Image]] | None = None

    @property
    def size(self) -> tuple[int, int]:
        video = self._video
        return video.size() if isinstance(video, VideoFile) else (video.shape[2], video.shape[1])

    def pixels(self, box: Box) -> Array:
        raise UsageError("this needs single images, but the field is video")

    def choose(self, draw: float) -> tuple[Indices, list[Image]]:
        """The numbers of the frames, and the frames. A file is decoded at the first call."""
        video, rule = self._video, self._rule
        if self._chosen is not None:
            return self._chosen
        if isinstance(video, VideoFile):
            self._chosen = video.frames(lambda length: rule.numbers(length, draw))
        else:
            numbers = rule.numbers(len(video), draw)
            self._chosen = numbers, [ArrayImage(video[number]) for number in numbers]
        return self._chosen


def has_channels_first(shape: tuple[int, ...], channels: str | None) -> bool | None:
    """For a clip's array, or None if its shape does not tell. `channels` is the setting."""
    if channels or len(shape) == 3:
        return channels == "first"
    first, last = (side <= _MAX_USUAL_CHANNELS for side in shape[1::2])
    return None if first == last else first


def with_channels_last(clip: Array, channels_first: bool) -> Array:
    """A clip's array as (frames, height, width, channels), without a copy."""
    if clip.ndim == 3:
        return clip[..., None]
    return clip.transpose(0, 2, 3, 1) if channels_first else clip
