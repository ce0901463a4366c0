"""Makes the pixels that a Geometry describes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dataserver import native
from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.transforms.geometry import Stage
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.schema import Array, Column, Indices

# Room for (rows, height, width, channels) of a dtype, with any strides.
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]

MAX_OUTPUT_PIXELS = 1 << 29

_NO_CORNER = np.zeros((1, 2), np.int64)


@dataclass
class Clock:
    """Images decode on demand, in the midst of transforming. This tells the two apart."""

    decode_s: float = 0.0


def sizes_of(column: Column) -> Indices:
    """Each row's width and height."""
    if isinstance(column, np.ndarray):
        sizes = np.empty((len(column), 2), np.int64)
        sizes[:] = column.shape[2], column.shape[1]
        return sizes
    return np.array([image.size for image in column], np.int64)


def images_of(column: Column) -> Sequence[Image]:
    return [ArrayImage(row) for row in column] if isinstance(column, np.ndarray) else column


def whole_pixels(image: Image, clock: Clock) -> Array:
    began = time.perf_counter()
    pixels = image.pixels(Box(0, 0, *image.size))
    clock.decode_s += time.perf_counter() - began
    return pixels


class Canvas:
    """Room for rows as they come: one array if they turn out alike, or else an image each."""

    def __init__(self, rows: int, allocate: Allocate | None) -> None:
        self._count = rows
        self._allocate = allocate
        self._block: Array | None = None
        self._rows: list[Array] = []
        self._alike = allocate is not None

    def next_row(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if self._allocate and not self._rows:
            self._block = self._allocate((self._count, *shape), dtype)
        block = self._block
        if block is not None and block.shape[1:] == shape and block.dtype == dtype:
            self._rows.append(block[len(self._rows)])
        else:
            self._rows.append(np.empty(shape, dtype))
            self._alike = False
        return self._rows[-1]

    def column(self) -> Column:
        if self._alike and self._block is not None:
            return self._block
        return [ArrayImage(row) for row in self._rows]


def render(
    column: Column, stages: list[Stage], allocate: Allocate, clock: Clock, is_mask: bool = False
) -> Column:
    for stage in stages[:-1]:
        column = _render_stage(column, stage, np.empty, clock, is_mask)
    return _render_stage(column, stages[-1], allocate, clock, is_mask)


def _render_stage(
    column: Column, stage: Stage, allocate: Allocate, clock: Clock, is_mask: bool
) -> Column:
    sizes = stage.window[:, 2:]
    alike = bool((sizes == sizes[0]).all())
    if isinstance(column, np.ndarray) and alike and stage.interpolation is None:
        width, height = sizes[0].tolist()
        target = allocate((len(column), height, width, column.shape[3]), column.dtype)
        _cut(column, target, np.ascontiguousarray(stage.window[:, :2]), stage.flips, stage, is_mask)
        return target
    canvas = Canvas(len(column), allocate if alike else None)
    interpolation = "nearest" if is_mask else stage.interpolation
    rows = zip(stage.box.tolist(), stage.size.tolist(), stage.window.tolist(), strict=True)
    for image, (box, size, window), flips in zip(images_of(column), rows, stage.flips, strict=True):
        left, top, width, height = window
        if width * height > MAX_OUTPUT_PIXELS:
            raise BadRecordError(
                f"the transforms make it {width}x{height}, beyond {MAX_OUTPUT_PIXELS:,} pixels"
            )
        began = time.perf_counter()
        pixels = image.pixels(Box(*(box if stage.interpolation or stage.padding else window)))
        clock.decode_s += time.perf_counter() - began
        target = canvas.next_row((height, width, pixels.shape[2]), pixels.dtype)
        if stage.interpolation and interpolation:
            if stage.flipped:
                target = target[:: -1 if flips[1] else 1, :: -1 if flips[0] else 1]
            native.resize(pixels, target, tuple(size), (left, top), interpolation)  # type: ignore[arg-type]
        else:
            corner = np.array([[left, top]]) if stage.padding else _NO_CORNER
            _cut(pixels[None], target[None], corner, flips[None], stage, is_mask)
    return canvas.column()


def _cut(
    source: Array, target: Array, corners: Indices, flips: Array, stage: Stage, is_mask: bool
) -> None:
    if stage.padding is None:
        native.cut(source, target, corners, flips)
        return
    mode, fill, mask_fill = stage.padding
    values, channels = (mask_fill,) if is_mask else fill, source.shape[3]
    if len(values) not in (1, channels):
        raise UsageError(f"RandomCrop's fill has {len(values)} values for {channels} channels")
    typed = np.resize(values, channels).astype(source.dtype)
    if source.dtype.kind in "iu" and (typed != np.trunc(values)).any():
        raise UsageError(f"RandomCrop's fill {values} is outside the range of {source.dtype}")
    native.cut(source, target, corners, flips, mode, typed)
