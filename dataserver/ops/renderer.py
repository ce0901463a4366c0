"""Makes the pixels that a Geometry describes."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dataserver import native
from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.ops.geometry import Padding, Stage, columns
from dataserver.ops.torchvision_modes import resizer_for
from dataserver.ops.traits import PLAIN, Traits
from dataserver_client.common.pillow_order import is_vertical_first
from dataserver_client.common.schema import Array, Column, Indices
from dataserver_client.errors import BadRecordError, UsageError

# Room for (rows, height, width, channels) of a dtype, with any strides.
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]

MAX_OUTPUT_PIXELS = 1 << 29
_LONGEST_SIDE = 1 << 24


@dataclass
class DecodeTimer:
    """Images decode on demand, in the midst of transforming. This tells the two apart."""

    decode_s: float = 0.0


def sizes_of(column: Column) -> Indices:
    """Each row's width and height."""
    if isinstance(column, np.ndarray):
        sizes = columns(len(column), 2)
        sizes[:] = column.shape[2], column.shape[1]
        return sizes
    return np.array([image.size for image in column], np.int64)


def images_of(column: Column) -> Sequence[Image]:
    return [ArrayImage(row) for row in column] if isinstance(column, np.ndarray) else column


def whole_pixels(image: Image, clock: DecodeTimer) -> Array:
    began = time.perf_counter()
    pixels = image.pixels(Box(0, 0, *image.size))
    clock.decode_s += time.perf_counter() - began
    return pixels


class OutputRows:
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
    column: Column,
    stages: list[Stage],
    allocate: Allocate,
    clock: DecodeTimer,
    is_mask: bool = False,
    traits: Sequence[Traits] = (),
) -> Column:
    for stage in stages[:-1]:
        column = _render_stage(column, stage, np.empty, clock, is_mask, traits)
    return _render_stage(column, stages[-1], allocate, clock, is_mask, traits)


def _render_stage(
    column: Column,
    stage: Stage,
    allocate: Allocate,
    clock: DecodeTimer,
    is_mask: bool,
    traits: Sequence[Traits],
) -> Column:
    sizes = stage.window[:, 2:]
    alike = sizes.tobytes() == sizes[0].tobytes() * len(sizes)
    _check_sizes(stage.size if stage.interpolation else sizes)
    kernel: Any = "nearest" if is_mask else stage.interpolation or "nearest"
    # The traits of the rows for which the extension's resize or fill would be wrong.
    special = {
        row: own
        for row, own in enumerate(traits or ([PLAIN] * len(column) if is_mask else ()))
        if resizer_for(stage, own, is_mask) or (own.mode == "1" and not is_mask)
    }
    by_rows = not alike or stage.like_pillow or special
    if not isinstance(column, np.ndarray) or by_rows or not column.size:
        canvas = OutputRows(len(column), allocate if alike else None)
        _render_rows(images_of(column), stage, canvas, clock, kernel, is_mask, special)
        return canvas.column()
    width, height = sizes[0].tolist()
    target = allocate((len(column), height, width, column.shape[3]), column.dtype)
    corners = stage.window[:, :2]
    if stage.interpolation:
        plan = np.concatenate([stage.box, stage.size, corners], axis=1)
        native.resize_batch(column, target, plan, stage.flips, kernel)
    else:
        native.cut(column, target, corners, stage.flips, *_pad(stage.padding, column, is_mask))
    return target


def _render_rows(
    images: Sequence[Image],
    stage: Stage,
    canvas: OutputRows,
    clock: DecodeTimer,
    kernel: Any,
    is_mask: bool,
    special: Mapping[int, Traits],
) -> None:
    boxes, sizes, windows = stage.box.tolist(), stage.size.tolist(), stage.window.tolist()
    if not stage.interpolation and not stage.padding:
        # Ask for the window alone, which may spare decoding. A resize to its own size copies it.
        boxes, sizes = windows, [window[2:] for window in windows]
        windows = [(0, 0, *size) for size in sizes]
    now = time.perf_counter
    for row, image, box, size, (left, top, width, height), flips in zip(
        range(len(images)), images, boxes, sizes, windows, stage.flips.tolist(), strict=True
    ):
        began = now()
        pixels = image.pixels(Box._make(box))
        clock.decode_s += now() - began
        target = canvas.next_row((height, width, pixels.shape[2]), pixels.dtype)
        if not target.size:  # a stack of masks for no object
            continue
        if row in special and (resize := resizer_for(stage, special[row], is_mask)):
            pixels, box = resize(pixels, size).astype(pixels.dtype, copy=False), (0, 0, *size)
        if stage.padding:
            padding = _pad(stage.padding, pixels, is_mask)
            native.cut(
                pixels[None], target[None], np.array([[left, top]]), np.array([flips]), *padding
            )
            if row in special and stage.padding.clips and special[row].mode == "1":
                target[target != 0] = 255
            continue
        if flips[0] or flips[1]:
            target = target[:: -1 if flips[1] else 1, :: -1 if flips[0] else 1]
        if stage.like_pillow and kernel != "nearest" and is_vertical_first(*box[2:], *size):
            strip = np.empty((height, *pixels.shape[1:]), pixels.dtype)
            native.resize(pixels, strip, (box[2], size[1]), (0, top), kernel)
            pixels, size, top = strip, (size[0], height), 0
        native.resize(pixels, target, (size[0], size[1]), (left, top), kernel)


def _check_sizes(sizes: Indices) -> None:
    if int(sizes.max()) ** 2 <= MAX_OUTPUT_PIXELS:
        return
    for width, height in sizes.tolist():
        if width * height > MAX_OUTPUT_PIXELS or max(width, height) > _LONGEST_SIDE:
            raise BadRecordError(
                f"the transforms make it {width}x{height}, and the limits are "
                f"{MAX_OUTPUT_PIXELS:,} pixels and {_LONGEST_SIDE:,} a side. Use a smaller size, "
                "or Resize's max_size"
            )


def _pad(padding: Padding | None, pixels: Array, is_mask: bool) -> tuple[Any, Array | None]:
    """The mode and the fill for `native.cut`."""
    if padding is None:
        return "constant", None
    values = (padding.mask_fill,) if is_mask else padding.fill
    if padding.clips and not is_mask and pixels.dtype == np.uint8:
        values = tuple(min(max(value, 0), 255) for value in values)
    return padding.mode, _fill(values, pixels.shape[-1], pixels.dtype)


@functools.lru_cache(16)
def _fill(values: tuple[float, ...], channels: int, dtype: np.dtype[Any]) -> Array:
    if len(values) not in (1, channels):
        raise UsageError(f"RandomCrop's fill has {len(values)} values for {channels} channels")
    with np.errstate(all="ignore"):
        typed = np.resize(values, channels).astype(dtype)
    if dtype.kind in "iu" and (typed != np.trunc(values)).any():
        raise UsageError(f"RandomCrop's fill {values} is outside the range of {dtype}")
    return typed
