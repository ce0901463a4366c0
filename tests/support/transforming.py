"""Runs a chain of transforms without a daemon, and the same one step at a time with Pillow."""

import numpy as np
from PIL import Image

from dataserver.codecs.base import ArrayImage
from dataserver.ops.base import Draws, Op, run_steps
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.geometry import Geometry
from dataserver.ops.rows import DecodeTimer, RowBatch, scratch, whole_pixels
from dataserver_client import transforms as T
from dataserver_client.common.hashing import DRAWS, uniforms


def transformed(transforms, positions=None, seed=0, room=scratch, **columns):
    """Each column's rows as arrays. A list stands for Image objects; "mask" is a mask."""
    count = len(next(iter(columns.values())))
    positions = np.arange(count) if positions is None else np.asarray(positions)
    given = {
        name: column if isinstance(column, np.ndarray) else list(map(as_image, column))
        for name, column in columns.items()
    }
    kinds = {name: "mask" if name == "mask" else "image" for name in columns}
    rows = RowBatch(given, kinds, positions)
    run_steps(fuse(ops_for(transforms)), rows, Draws(positions, seed), room)
    return [
        [row if isinstance(row, np.ndarray) else whole_pixels(row, DecodeTimer()) for row in column]
        for column in rows.columns.values()
    ]


def as_image(row):
    return ArrayImage(row) if isinstance(row, np.ndarray) else row


def placed(transform, size, positions, number=0, seed=0):
    """The last stage of one transform alone, on images of `size` (width, height)."""
    positions = np.asarray(positions)
    geometry = Geometry(np.tile(size, (len(positions), 1)))
    op = Op.of(transform, (number,))
    op.apply(op.sample_params(Draws(positions, seed).of(op), geometry.sizes), geometry)
    return geometry.stages[-1]


class TooSmall(Exception):
    pass


def one_by_one(transforms, pixels, position, is_mask=False):
    for number, transform in enumerate(transforms):
        pixels = _apply(transform, pixels, position, number, is_mask)
    return pixels


def _apply(step, pixels, position, number, is_mask):
    height, width, _ = pixels.shape
    first, second = uniforms(np.array([position]), 2, 0, DRAWS, number)[0]
    kernel = "nearest" if is_mask else getattr(step, "interpolation", None)
    match step:
        case T.Resize(size=int(short)):
            long = int(short * max(width, height) / min(width, height))
            if step.max_size and long > step.max_size:
                short, long = max(int(step.max_size * short / long), 1), step.max_size
            return _resized(pixels, (short, long) if height < width else (long, short), kernel)
        case T.Resize():
            return _resized(pixels, step.size, kernel)
        case T.CenterCrop(size=(down, across)):
            missing = np.maximum([down - height, across - width, 0], 0)
            pixels = np.pad(pixels, np.transpose([missing // 2, (missing + 1) // 2]))
            height, width, _ = pixels.shape
            return _cut(pixels, round((width - across) / 2), round((height - down) / 2), *step.size)
        case T.RandomCrop(size=(down, across)):
            pixels = _padded(step, pixels, step.mask_fill if is_mask else step.fill)
            height, width, _ = pixels.shape
            left, top = int(first * (width - across + 1)), int(second * (height - down + 1))
            return _cut(pixels, left, top, down, across)
        case T.RandomResizedCrop():
            left, top, across, down = placed(step, (width, height), [position], number).box[0]
            return _resized(_cut(pixels, left, top, down, across), step.size, kernel)
        case T.RandomHorizontalFlip():
            return pixels[:, ::-1] if first < step.p else pixels
        case T.RandomVerticalFlip():
            return pixels[::-1] if first < step.p else pixels
    if is_mask:
        return pixels
    values = pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels
    return (values - np.float32(step.mean)) / np.float32(step.std)


def _cut(pixels, left, top, height, width):
    if height > pixels.shape[0] or width > pixels.shape[1]:
        raise TooSmall
    return pixels[top : top + height, left : left + width]


def _resized(pixels, size, interpolation):
    (height, width), kernel = size, Image.Resampling[interpolation.upper()]
    planes = [Image.fromarray(plane.copy()) for plane in pixels.transpose(2, 0, 1)]
    planes = [plane.resize((width, plane.height), kernel) for plane in planes]
    return np.stack([plane.resize((width, height), kernel) for plane in planes], axis=2)


def _padded(step, pixels, fill):
    left, top, right, bottom = step.padding
    margins = np.array([[top, bottom], [left, right]])
    if step.pad_if_needed:
        margins += np.maximum(step.size - margins.sum(axis=1) - pixels.shape[:2], 0)[:, None]
    planes = [
        np.pad(plane, margins, step.padding_mode)
        if step.padding_mode != "constant"
        else np.pad(plane, margins, constant_values=value)
        for plane, value in zip(
            pixels.transpose(2, 0, 1), np.resize(fill, pixels.shape[2]), strict=True
        )
    ]
    return np.stack(planes, axis=2)


def assert_same_boxes(ours, theirs):
    """Kolmogorov and Smirnov's test on corners, sides, areas and ratios, at about 1 in 10,000."""

    def measures(boxes):
        left, top, width, height = np.transpose(boxes)
        return np.sort([left, top, width, height, width * height, width / height, left - top])

    for a, b in zip(measures(ours), measures(theirs), strict=True):
        levels = np.concatenate([a, b])
        gaps = a.searchsorted(levels, "right") / len(a) - b.searchsorted(levels, "right") / len(b)
        assert np.abs(gaps).max() < 2.2 * np.sqrt(1 / len(a) + 1 / len(b))
