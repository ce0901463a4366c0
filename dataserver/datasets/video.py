"""Turns the fields that hold video files, or arrays of frames, into fields of clips."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dataserver.codecs.clips import (
    FRAME_NUMBERS,
    Clip,
    ClipRule,
    has_channels_first,
    with_channels_last,
)
from dataserver.codecs.images import MAX_PIXELS
from dataserver.codecs.video import VideoFile
from dataserver.datasets.base import Dataset
from dataserver_client.common.schema import Array, Color, Columns, Field
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from dataserver_client.spec import DatasetSpec

_USUAL_FRAMES = 16
_FORMS = "numbers in the shape (frames, height, width), perhaps with channels second or last"


def open_video(dataset: Dataset, stored: Sequence[Field], spec: DatasetSpec) -> "ClipDecoder":
    fields: dict[str, tuple[Field, ...]] = {}
    rules = {}
    for field in stored:
        is_file = field.kind == "text"
        if is_file and importlib.util.find_spec("av") is None:
            raise DatasetError(
                f"{field.name} holds video files, which need PyAV. Install the extra `video`, as "
                "in `pip install '.[video]'` in dataserver's folder"
            )
        if not is_file and field.shape is not None:
            _check_form(field.name, np.dtype(field.dtype), field.shape, spec.channels)
        frames = spec.frames or (_USUAL_FRAMES if is_file else None)
        start = "random" if spec.start is None else spec.start
        rules[field.name] = ClipRule(frames, spec.stride or 1, start, spec.short_videos == "repeat")
        is_usual = field.name == "video" or len(stored) == 1
        numbers = FRAME_NUMBERS if is_usual else f"{field.name}_{FRAME_NUMBERS}"
        dtype = "uint8" if is_file else field.dtype
        color: Color | None = "rgb" if is_file else None
        fields[field.name] = (
            Field(field.name, "image", dtype, None, color, "video", field.on_request),
            Field(
                numbers, "array", "int64", (frames,) if frames else None, None, FRAME_NUMBERS, True
            ),
        )
        if any(other.name == numbers for other in dataset.schema):  # A stored field keeps its name.
            fields[field.name] = fields[field.name][:1]
    return ClipDecoder(fields, rules, spec.channels, VideoFileDecoder.of(stored, spec))


def _check_form(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], channels: Any) -> bool:
    """Returns whether the channels come before the height."""
    if len(shape) not in (3, 4) or dtype.kind not in "biuf":
        raise UsageError(f'a record of {name} is {dtype} {shape}, but "video" needs {_FORMS}')
    first = has_channels_first(shape, channels)
    if first is None:
        raise UsageError(
            f"a record of {name} is {shape}, so it is not clear where its channels are. Its frames "
            'must run along its first axis. If they do, set channels = "first" or "last"'
        )
    return first


@dataclass(frozen=True)
class ClipDecoder:
    """Gives each row a Clip, both for its frames and for their numbers. It decodes nothing yet."""

    fields: dict[str, tuple[Field, ...]]
    rules: dict[str, ClipRule]
    channels: str | None
    files: "VideoFileDecoder"

    @property
    def settings(self) -> object:
        rules = [(name, *rule) for name, rule in self.rules.items()]
        return rules, self.channels, self.files.settings

    def __call__(self, columns: Columns) -> Columns:
        made: Columns = {}
        for name, fields in self.fields.items():
            if name in columns:
                clips = [Clip(self._video(fields[0], x), self.rules[name]) for x in columns[name]]
                made |= {field.name: clips for field in fields}
        return made

    def _video(self, field: Field, row: Any) -> VideoFile | Array:
        if field.color:
            return self.files.file(row)
        frames = np.asarray(row)
        if not frames.size:
            raise BadRecordError(f"its {field.name} is empty")
        first = _check_form(field.name, frames.dtype, frames.shape, self.channels)
        return with_channels_last(frames, first)


@dataclass(frozen=True)
class VideoFileDecoder:
    """Lets the files in a part of a zip or mix keep the part's settings. The whole makes clips."""

    fields: dict[str, tuple[Field, ...]]
    exif_orientation: bool | Literal["ignore"]
    max_pixels: int

    @classmethod
    def of(cls, stored: Sequence[Field], spec: DatasetSpec) -> "VideoFileDecoder":
        files: dict[str, tuple[Field, ...]] = {x.name: (x,) for x in stored if x.kind == "text"}
        return cls(files, spec.exif_orientation, spec.max_pixels or MAX_PIXELS)

    @property
    def settings(self) -> object:
        return self.exif_orientation is True

    def __call__(self, columns: Columns) -> Columns:
        return {
            name: [self.file(x) for x in columns[name]] for name in self.fields if name in columns
        }

    def file(self, row: Any) -> VideoFile:
        if isinstance(row, VideoFile):
            return row
        if row is None or not len(row):
            raise BadRecordError("its video file is empty")
        return VideoFile(row, self.exif_orientation, self.max_pixels)
