"""Turns polygons and run lengths into masks, with the same pixels as pycocotools."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver.codecs.base import Box
from dataserver.codecs.images import check_memory
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import BadRecordError

# pycocotools allocates for the length of an outline, so a wild corner could take all memory.
_MOST_IMAGES_AWAY = 16
_LONGEST_OUTLINE = 1 << 21  # pixels
_LONGEST_COUNT = 7  # characters


class SegmentationMasks:
    """A stack with one channel of 0 and 1 for each object. It is drawn when it is needed."""

    def __init__(self, segmentations: Sequence[Any], size: tuple[int, int], relative: bool) -> None:
        """Polygons are in pixels, or if `relative` in fractions of the width and height."""
        self.size = size
        self._segmentations, self._scale = segmentations, size if relative else (1, 1)

    def pixels(self, box: Box) -> Array:
        width, height = self.size
        check_memory(self.size, len(self._segmentations))
        planes = np.zeros((len(self._segmentations), height, width), np.uint8)
        for number, segmentation in enumerate(self._segmentations):
            try:
                if segmentation is not None:
                    _draw(self._runs(segmentation), planes[number])
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                raise BadRecordError(
                    f"the segmentation of its object {number} is neither valid polygons nor a "
                    f"valid RLE ({error}); correct it"
                ) from None
        left, top, across, down = box
        return planes[:, top : top + down, left : left + across].transpose(1, 2, 0)

    def _runs(self, segmentation: Any) -> Indices:
        from pycocotools import mask

        width, height = self.size
        if isinstance(segmentation, dict):
            if list(segmentation.get("size", (height, width))) != [height, width]:
                raise ValueError(f"its size is {segmentation['size']}, not {[height, width]}")
            return run_lengths(segmentation["counts"])
        polygons = [points * self._scale for points in polygons_of(segmentation) if len(points) > 2]
        if not all((abs(x) <= _MOST_IMAGES_AWAY * max(self.size)).all() for x in polygons):
            raise ValueError("a corner lies far outside the image")
        if sum(abs(np.diff(x, axis=0)).sum() for x in polygons) > _LONGEST_OUTLINE:
            raise ValueError(f"its outline is longer than {_LONGEST_OUTLINE:,} pixels")
        if not polygons:
            return np.array([width * height])
        parts = mask.frPyObjects([x.ravel().tolist() for x in polygons], height, width)
        return run_lengths(mask.merge(parts)["counts"])


def polygons_of(segmentation: Sequence[Any]) -> list[Array]:
    """Return each polygon as (corners, 2). Some tools write a single one without the outer list."""
    nested = segmentation if isinstance(segmentation[0], list) else [segmentation]
    flat = (np.array(polygon, np.float64).ravel() for polygon in nested)
    return [numbers[: len(numbers) // 2 * 2].reshape(-1, 2) for numbers in flat]


def run_lengths(counts: Any) -> Indices:
    """Return the lengths of an RLE's runs of 0 and 1, which go down one column after another.

    pycocotools has no call for this. Its decoder leaves memory unset after too short an RLE.
    """
    if not isinstance(counts, str | bytes):
        return np.array(counts, np.int64).reshape(-1)
    # Each character has five bits of a signed number, lowest first, and a bit that says "go on".
    codes = np.frombuffer(counts.encode() if isinstance(counts, str) else counts, np.uint8) - 48
    lasts = np.flatnonzero(codes & 0x20 == 0)
    lengths = np.diff(lasts, prepend=-1)
    if lasts[-1:].tolist() != [len(codes) - 1] or lengths.max() > _LONGEST_COUNT:
        raise ValueError("its counts are damaged")
    firsts = lasts - lengths + 1
    shifts = 5 * (np.arange(len(codes)) - np.repeat(firsts, lengths))
    runs: Indices = np.add.reduceat((codes & 0x1F).astype(np.int64) << shifts, firsts)
    runs -= (codes[lasts] & 0x10 != 0).astype(np.int64) << 5 * lengths
    # From the fourth on, a number is the difference from the run before the last.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _draw(runs: Indices, plane: Array) -> None:
    """Only the columns from the object's first pixel to its last are written."""
    height = len(plane)
    if runs.sum() != plane.size or runs.min() < 0 or runs.max() > plane.size:
        raise ValueError(f"its runs do not cover the image's {plane.size:,} pixels")
    first, above = divmod(int(runs[0]), height)
    inner = np.concatenate([[above], runs[1 : len(runs) // 2 * 2], [0]])
    inner[-1] = -inner.sum() % height
    columns = np.repeat((np.arange(len(inner)) % 2).astype(np.uint8), inner).reshape(-1, height)
    plane[:, first : first + len(columns)] = columns.T


def extent_of(segmentation: Any) -> list[float]:
    """Return the box around a segmentation, for an object that has no box of its own."""
    if not isinstance(segmentation, dict):
        corners = np.concatenate(polygons_of(segmentation))
        return [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()]
    height = int(segmentation["size"][0])
    edges = run_lengths(segmentation["counts"]).cumsum()
    runs = edges[: len(edges) // 2 * 2].reshape(-1, 2)
    runs = runs[runs[:, 0] < runs[:, 1]]
    if not len(runs) or height < 1:
        return [0.0] * 4
    x, y = np.divmod(runs - [0, 1], height)
    top, bottom = (y.min(), y.max() + 1) if (x[:, 0] == x[:, 1]).all() else (0, height)
    return [float(x.min()), float(top), float(x.max() + 1), float(bottom)]
