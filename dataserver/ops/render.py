"""Makes the pixels that the stages of a Geometry describe."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataserver import native
from dataserver.codecs.base import Box, Image
from dataserver.ops.deferred import DeviceImages
from dataserver.ops.geometry import AffineStage, AnyStage, Padding, Stage
from dataserver.ops.record_geometry import record_affine, record_stage
from dataserver.ops.render_affine import render_affine
from dataserver.ops.rows import Allocator, DecodeTimer, OutputRows, images_of
from dataserver.ops.torchvision_resize import resizer_for
from dataserver.usercode.traits import PLAIN, Traits
from dataserver_client.common.pillow_order import is_vertical_first
from dataserver_client.common.schema import Array, Column, Indices
from dataserver_client.errors import BadRecordError

MAX_OUTPUT_PIXELS = 1 << 29
_LONGEST_SIDE = 1 << 24


def render(
    column: Column,
    stages: Sequence[AnyStage],
    allocate: Allocator,
    clock: DecodeTimer,
    is_mask: bool = False,
    traits: Sequence[Traits] = (),
) -> Column:
    """Make the pixels that the stages describe. Only the last one writes to `allocate`."""
    for stage in stages[:-1]:
        column = _render_stage(column, stage, np.empty, clock, is_mask, traits)
    return _render_stage(column, stages[-1], allocate, clock, is_mask, traits)


def _render_stage(
    column: Column,
    stage: AnyStage,
    allocate: Allocator,
    clock: DecodeTimer,
    is_mask: bool,
    traits: Sequence[Traits],
) -> Column:
    if isinstance(stage, AffineStage):
        _check_sizes(stage.size)
        if isinstance(column, DeviceImages):
            warped: Column = record_affine(column, stage)
            return warped
        return render_affine(column, stage, allocate, clock, is_mask, traits)
    sizes = stage.window[:, 2:]
    alike = sizes.tobytes() == sizes[0].tobytes() * len(sizes)
    _check_sizes(stage.size if stage.interpolation else sizes[:1] if alike else sizes)
    if isinstance(column, DeviceImages):
        like = np.empty((0, column.channels), column.dtype)
        recorded: Column = record_stage(column, stage, *_pad(stage.padding, like, False))
        return recorded
    kernel: Any = "nearest" if is_mask else stage.interpolation or "nearest"
    if is_mask and not traits and resizer_for(stage.interpolation, stage.source, PLAIN, True):
        traits = [PLAIN] * len(column)
    # The traits of the rows for which the extension's resize or fill would be wrong.
    special = {
        row: own
        for row, own in enumerate(traits)
        if resizer_for(stage.interpolation, stage.source, own, is_mask)
        or (own.mode == "1" and not is_mask)
    }
    by_rows = not alike or stage.like_pillow or special or stage.filters
    if not isinstance(column, np.ndarray) or by_rows or not column.size:
        output = OutputRows(len(column), allocate if alike else None)
        _render_rows(images_of(column), stage, output, clock, kernel, is_mask, special)
        return output.column()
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
    output: OutputRows,
    clock: DecodeTimer,
    kernel: Any,
    is_mask: bool,
    special: Mapping[int, Traits],
) -> None:
    boxes, sizes, windows = stage.box.tolist(), stage.size.tolist(), stage.window.tolist()
    if not stage.interpolation and not stage.padding:
        # Ask only for the window, which may save decoding. The resize below then only copies.
        boxes, sizes = windows, [window[2:] for window in windows]
        windows = [(0, 0, *size) for size in sizes]
    now = time.perf_counter
    for row, image, box, size, (left, top, width, height), flips in zip(
        range(len(images)), images, boxes, sizes, windows, stage.flips.tolist(), strict=True
    ):
        # A file is decoded here and no earlier: its decoder has read only the header. Now that
        # the box is known, a JPEG with an index decodes that part alone.
        began = now()
        pixels = image.pixels(Box(*box))
        clock.decode_s += now() - began
        target = output.next_row((height, width, pixels.shape[2]), pixels.dtype)
        if not target.size:  # The stack of masks is empty.
            continue
        own = special.get(row)
        if stage.filters and not is_mask:
            kernel = stage.filters[row]
        if own and (resize := resizer_for(stage.filter_of(row), stage.source, own, is_mask)):
            pixels, box = resize(pixels, size).astype(pixels.dtype, copy=False), (0, 0, *size)
        if stage.padding:
            padding = _pad(stage.padding, pixels, is_mask)
            native.cut(
                pixels[None], target[None], np.array([[left, top]]), np.array([flips]), *padding
            )
            if own and stage.padding.clips and own.mode == "1":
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
    if len(sizes) > 1 and int(sizes.max()) ** 2 <= MAX_OUTPUT_PIXELS:
        return
    for width, height in sizes.tolist():
        if width * height > MAX_OUTPUT_PIXELS or max(width, height) > _LONGEST_SIDE:
            raise BadRecordError(
                f"the transforms would make the image {width}x{height}, and the limits are "
                f"{MAX_OUTPUT_PIXELS:,} pixels and {_LONGEST_SIDE:,} a side. Use a smaller size, "
                "or Resize's max_size"
            )


def _pad(padding: Padding | None, pixels: Array, is_mask: bool) -> tuple[Any, Array | None]:
    """The mode and the fill for `native.cut`."""
    return (padding.mode, padding.value(pixels, is_mask)) if padding else ("constant", None)
