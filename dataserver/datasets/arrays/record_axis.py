"""Tells whether each of many files, groups or arrays is one record or holds many."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.arrays.stored import StoredArray

Member: TypeAlias = Mapping[str, StoredArray]  # the arrays of one file or group

LABEL_NAMES = ("label", "labels", "target", "class", "y")
MANY = 8  # Fewer like arrays than this are as likely to be the fields of one table.
_MANY_VECTORS = 256
_PICTURE_NAMES = ("rgb", "image", "img", "picture", "color")
_CHANNELS = (1, 3, 4)
_PART_WORDS = re.compile(
    r"(?<![a-z])(?:batch|part|chunk|shard|block)(?![a-z])|\d-of-\d|_data_\d{6}\.h5", re.I
)
_RECORD_WORDS = re.compile(
    r"(?<![a-z])(?:picture|pic|photo|image|img|frame|slice|tile|patch|sample|example|item|record|"
    r"patient|subject|case|utt|utterance|clip|video|episode|demo)s?(?![a-z])",
    re.I,
)


class AxisGuess(NamedTuple):
    axis: Literal[0, "new"] | None  # None if the shapes and names allow both
    is_sure: bool = False


def largest(member: Member) -> str:
    """Name the main array. A single number never is, unless there is nothing else."""

    def size(name: str) -> tuple[bool, int]:
        array = member[name]
        return bool(array.shape) or array.dtype.kind in "SV", array.nbytes

    return max(member, key=size)


def is_picture(shape: tuple[int, ...]) -> bool:
    """Whether the shape has a height, a width and a usual number of channels, first or last."""
    if len(shape) != 3:
        return False
    last = shape[2] in _CHANNELS and min(shape[:2]) > max(_CHANNELS)
    return last or (shape[0] in _CHANNELS and min(shape[1:]) > max(_CHANNELS))


def is_colour_picture(name: str, array: StoredArray) -> bool:
    """Whether it has three channels, and 8-bit pixels or a picture's name."""
    is_named = name.rpartition("/")[2].lower() in _PICTURE_NAMES
    has_colours = is_picture(array.shape) and 3 in array.shape[::2]
    return has_colours and (array.dtype == np.uint8 or is_named)


def is_grey_picture(array: StoredArray) -> bool:
    shape = array.shape
    return array.dtype == np.uint8 and len(shape) == 2 and max(shape) < 4 * min(shape)


def main_array(member: Member) -> str:
    """Name the largest array, or the colour picture that it belongs to, as a depth map does."""
    shape = member[largest(member)].shape
    for name, array in member.items():
        # Point clouds with their colours have such shapes too, but those are equal.
        if is_colour_picture(name, array) and array.shape != shape:
            plane = array.shape[:2] if array.shape[2] == 3 else array.shape[1:]
            if plane in (shape[:2], shape[-2:]) and prod(shape) <= max(_CHANNELS) * prod(plane):
                return name
    return largest(member)


def guess_axis(members: Sequence[Member], count: int, name: str) -> AxisGuess:
    """Judge by some of `count` members, and by what the first of them is called."""
    main = main_array(members[0])
    members = [member for member in members if main in member]
    first, shapes = members[0][main], [member[main].shape for member in members]
    if len({len(shape) for shape in shapes}) > 1 and min(map(len, shapes)) < 2:
        return AxisGuess(None)
    if not first.shape or (first.varies and all(shape == (1,) for shape in shapes)):
        return AxisGuess("new", True)
    if first.varies:
        return AxisGuess(0, True)
    has_rows = all(_has_row_labels(member, main) for member in members)
    lengths, rests = {shape[0] for shape in shapes}, {shape[1:] for shape in shapes}
    if _PART_WORDS.search(name) and len(rests) == 1:
        return AxisGuess(0, True)
    # Beside a picture's three colours, a camera's matrix or position seems to have a row for each.
    if has_rows and not (is_colour_picture(main, first) and _has_own_plane(members, main)):
        if _RECORD_WORDS.search(name) and len(first.shape) < 4:
            return AxisGuess(None)
        return AxisGuess(0, len(first.shape) > 3)
    cannot_join = len(rests) > 1 and len(lengths) > 1
    if has_image_suffix(name) or _has_one_label(members[0], main) or cannot_join:
        return AxisGuess("new", True)
    if all(map(is_picture, shapes)):
        # Such a shape may as well be a stack of point clouds, of three frames, or of one-hot DNA.
        if is_colour_picture(main, first) or _has_own_plane(members, main):
            return AxisGuess("new", True)
        if first.dtype == np.uint8 and count >= MANY:
            return AxisGuess("new")
    if len(first.shape) < 4 and _RECORD_WORDS.search(name):
        return AxisGuess("new")
    if count >= 2 * MANY and all(is_grey_picture(member[main]) for member in members):
        return AxisGuess("new")
    # A table may have more columns than rows, but seldom hundreds of them as arrays of their own.
    least = MANY if len(first.shape) > 1 else _MANY_VECTORS
    if len(first.shape) < 4 and count >= least and count > max(lengths):
        return AxisGuess("new")
    return AxisGuess(None)


def _has_row_labels(member: Member, main: str) -> bool:
    """Whether another array has a row for each of the main one's, and is not its mask or twin."""
    shape = member[main].shape
    others = [x.shape for name, x in member.items() if name != main and x.shape[:1] == shape[:1]]
    if len(shape) < 2 or (shape[0] == 1 and len(shape) < 3):
        return False
    return any(other[:2] != shape[:2] for other in others)


def _has_one_label(member: Member, main: str) -> bool:
    return len(member[main].shape) < 5 and any(
        name.rpartition("/")[2].lower() in LABEL_NAMES and set(array.shape) <= {1}
        for name, array in member.items()
    )


def _has_own_plane(members: Sequence[Member], main: str) -> bool:
    """Whether each picture has a plane of its size, such as depth, and not one shared mask."""
    shape = members[0][main].shape
    if shape[0] not in _CHANNELS:
        return False
    for name, array in members[0].items():
        if array.shape == shape[1:]:
            planes = [member[name].load() for member in members if name in member]
            if not all(np.array_equal(planes[0], plane) for plane in planes[1:]):
                return True
    return False
