"""Notices when a user's function of the image alone moves it away from its mask or boxes."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dataserver.ops.rows import is_scaled
from dataserver_client.common.schema import Array
from dataserver_client.common.text import printable
from dataserver_client.errors import UsageError

log = logging.getLogger("dataserver")

_WAY_OUT = 'use T.Python(fn, input="sample") and move both, or use torchvision.transforms.v2'
_SAMPLED_SIDE = 8


class UnmovedField(NamedTuple):
    """A mask, boxes or keypoints that the function is not given."""

    title: str
    is_mask: bool  # Unlike coordinates, a mask still fits an image resized by a whole factor.


class MoveDetector:
    """Raises an error if the image has clearly moved. Otherwise it warns once that it may have."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._warned = False

    def check(self, unmoved: UnmovedField, before: Sequence[Array], after: Sequence[Array]) -> None:
        title = unmoved.title
        for old, new in zip(before, after, strict=True):
            size, new_size = (old.shape[1], old.shape[0]), (new.shape[1], new.shape[0])
            if size != new_size and not (unmoved.is_mask and is_scaled(size, new_size)):
                change = "turned the image from {}x{} into {}x{}".format(*size, *new_size)
            elif _is_turned(old, new):
                change = "flipped or turned the image"
            else:
                continue
            raise UsageError(
                f"{self._label} {change}, but is not given {title}, which no longer lines up. To "
                f"move pixels in such a record, {_WAY_OUT}"
            )
        if not self._warned:
            self._warned = True
            log.warning(
                "dataserver: %s is given only the image, and %s stays as it is. If it crops, "
                "shifts or turns the image, %s",
                *map(printable, (self._label, title, _WAY_OUT)),
            )


def _is_turned(old: Array, new: Array) -> bool:
    if old.dtype != new.dtype:
        return False
    turns = [
        each[::down, ::across]
        for each in (old, old.swapaxes(0, 1))
        for down in (1, -1)
        for across in (1, -1)
    ]
    if _equal(old, new) or not any(_equal(turn, new) for turn in turns[1:]):
        return False
    # Inverting an image of two halves looks like flipping it.
    return old.dtype != np.uint8 or not _equal(~old, new)


def _equal(one: Array, other: Array) -> bool:
    """Compare a few pixels first, since those settle most comparisons."""
    if one.shape != other.shape:
        return False
    few = np.s_[:: len(one) // _SAMPLED_SIDE + 1, :: one.shape[1] // _SAMPLED_SIDE + 1]
    return np.array_equal(one[few], other[few]) and np.array_equal(one, other)
