"""Takes clips apart into one column of images for each frame, and joins those again.

A record's images share their draws and their geometry, so no op needs to know about video.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage, Image
from dataserver.codecs.clips import FRAME_NUMBERS, has_channels_first, with_channels_last
from dataserver.ops.base import Draws
from dataserver.ops.column_names import FRAMES, title_of
from dataserver.ops.coordinates import values_of
from dataserver.ops.geometry import Geometry
from dataserver.ops.render import render
from dataserver.ops.rows import (
    ColumnAllocator,
    RowBatch,
    images_of,
    scratch,
    sizes_of,
    whole_pixels,
)
from dataserver.usercode.columns import as_array, is_tensor
from dataserver_client.common.schema import Array, Column
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.usercode.nesting import LeafPath, PathEntry, name_of, place_of

# The path of the draw that places a clip. No transform has it, and saved states rely on it.
_START = (1 << 33,)
# The key, beside those of the frames, of the column that has each row's own number of frames.
_LENGTH = -1


def choose_clips(rows: RowBatch, draws: Draws) -> None:
    """Decode the Clips that a dataset's decoder gave. Those of one record share their draw."""
    drawn = draws._replace(path=_START).uniform(1)[:, 0].tolist()
    for name, role in rows.roles.items():
        if role in ("video", FRAME_NUMBERS) and name in rows.columns:
            pairs = zip(rows.columns[name], drawn, strict=True)
            numbers, frames = zip(*(clip.choose(draw) for clip, draw in pairs), strict=True)
            if role == "video":
                _put_frames(rows, name, frames)
            else:
                rows.columns[name] = list(numbers)


def split_clips(rows: RowBatch) -> None:
    """Take apart the arrays and tensors from a user's Python that are of the kind "video"."""
    for name in rows.named("array") if "video" in rows.roles.values() else ():
        if rows.role_of(name) == "video":
            values = values_of(rows.columns[name]) or rows.columns[name]
            clips = [_as_clip(value, name) for value in values]
            _put_frames(rows, name, [list(map(ArrayImage, clip)) for clip in clips])


def _as_clip(value: Any, name: str) -> Array:
    array, first = as_array(value), None
    if array is not None and not array.size:
        raise BadRecordError(f"{title_of(name)} is empty")
    if array is not None and array.ndim in (3, 4) and array.dtype.kind in "biuf":
        first = has_channels_first(array.shape, None)
    if array is None or first is None:
        found = f"a {type(value).__name__}" if array is None else f"{array.dtype} {array.shape}"
        raise UsageError(
            f'{title_of(name)} is {found}, but the kind "video" needs a list of frames, or an '
            "array or tensor of (frames, height, width) with up to 4 channels second or last"
        )
    return with_channels_last(array, first)


def stacked_frames(frames: Any) -> Any:
    """One array of a list of PIL images, arrays or tensors. Anything else stays as it is."""
    if not isinstance(frames, list | tuple):
        return frames
    plain = (x.convert("RGB") if getattr(x, "mode", None) in ("P", "CMYK") else x for x in frames)
    arrays = [np.asarray(as_array(x) if is_tensor(x) else x) for x in plain]
    if len({array.shape for array in arrays}) > 1:
        raise BadRecordError("the frames of its clip differ in size")
    return np.array(arrays)


def _put_frames(rows: RowBatch, name: str, clips: Sequence[Sequence[Image]]) -> None:
    """A clip that is shorter than the task's longest has its last frame again, until the join."""
    (links, mark), lengths = place_of(name), list(map(len, clips))
    count = max(lengths)
    made: dict[str, Column] = {}
    for number in range(count):
        own = name_of(LeafPath((*links, PathEntry(f"{FRAMES}{count}", number, number)), mark))
        made[own] = [clip[min(number, len(clip) - 1)] for clip in clips]
        rows.kinds[own] = "image"
    if min(lengths) < count:
        own = name_of(LeafPath((*links, PathEntry(f"{FRAMES}{count}", count, _LENGTH))))
        made[own], rows.kinds[own] = np.array(lengths), "array"
    # The order stays, because a record's first image decides its geometry.
    parts = (made if each == name else {each: x} for each, x in rows.columns.items())
    rows.columns = {each: column for part in parts for each, column in part.items()}


class ClipJoiner:
    """Gives each frame its place in its clip's array, so that the last step can write there."""

    def __init__(self, allocate: ColumnAllocator = scratch) -> None:
        self._allocate = allocate
        self._clips: dict[str, Array] = {}
        self._lent: dict[str, Array] = {}

    def allocate(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        clip, link = self._clip_of(name)
        if link is None:
            return self._allocate(name, shape, dtype)
        whole = (shape[0], int(link.form.removeprefix(FRAMES)), *shape[1:])
        if clip not in self._clips:
            self._clips[clip] = self._allocate(clip, whole, dtype)
        block = self._clips[clip]
        if name in self._lent or (block.shape, block.dtype) != (whole, dtype):
            return scratch(name, shape, dtype)
        self._lent[name] = block[:, link.number]
        return self._lent[name]

    def join(self, rows: RowBatch) -> list[str]:
        """Returns the clips' names. Each is (rows, frames, height, width, channels), or a list."""
        members: dict[str, dict[int, str]] = {}
        lengths: dict[tuple[Any, ...], Column] = {}
        for name, column in rows.columns.items():
            clip, link = self._clip_of(name)
            if link and link.key == _LENGTH:
                lengths[place_of(clip).keys] = column
            else:
                members.setdefault(clip, {})[link.number if link else 0] = name
        columns, clips = {}, []
        for clip, own in members.items():
            if own[0] == clip:
                columns[clip] = rows.columns[clip]
                continue
            names, keys = [own[number] for number in range(len(own))], place_of(clip).keys
            column = self._joined(rows, clip, names)
            for owner, counts in lengths.items():
                if keys[: len(owner)] == owner:
                    column = [row[:count] for row, count in zip(column, counts, strict=True)]
            columns[clip], rows.kinds[clip] = column, "image"
            clips.append(clip)
        rows.columns = columns
        return clips

    def _joined(self, rows: RowBatch, clip: str, names: Sequence[str]) -> Column:
        for name in names:
            column = rows.columns[name]
            if rows.kinds[name] != "image":
                raise UsageError(
                    f"a transform must return an image for a frame of {title_of(clip)}"
                )
            if column is not self._lent.get(name):
                rows.columns[name] = render(
                    column,
                    Geometry(sizes_of(column)).stages,
                    lambda *form, name=name: self.allocate(name, *form),
                    rows.clock,
                )
        if all(rows.columns[name] is self._lent.get(name) for name in names):
            return self._clips[clip]
        joined = []
        for frames in zip(*(images_of(rows.columns[name]) for name in names), strict=True):
            if len({frame.size for frame in frames}) > 1:
                raise UsageError(f"a transform gives the frames of {title_of(clip)} unequal sizes")
            joined.append(np.stack([whole_pixels(frame, rows.clock) for frame in frames]))
        return joined

    @staticmethod
    def _clip_of(name: str) -> tuple[str, PathEntry | None]:
        """For the column of one frame, the name of its clip and its place there."""
        links, mark = place_of(name)
        for depth, link in enumerate(links):
            if link.form.startswith(FRAMES):
                return name_of(LeafPath((*links[:depth], *links[depth + 1 :]), mark)), link
        return name, None
