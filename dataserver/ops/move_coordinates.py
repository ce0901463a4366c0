"""Moves boxes and keypoints through the stages of a Geometry, as torchvision's v2 does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver.ops.coordinates import is_tv
from dataserver.ops.geometry import AffineStage, AnyStage, Stage
from dataserver.ops.render_affine import warp_tensor
from dataserver_client.common.schema import Array, Indices


def move_arrays(
    values: Sequence[Array], stages: Sequence[AnyStage], are_boxes: bool
) -> list[Array]:
    """Move all rows' boxes or keypoints at once. Boxes are clamped, and keypoints are not."""
    each = [x.reshape(-1, 2, 2) if are_boxes else x[..., :2].reshape(-1, 1, 2) for x in values]
    counts = list(map(len, each))
    points, owners = np.concatenate(each), np.repeat(np.arange(len(each)), counts)
    with np.errstate(invalid="ignore", over="ignore"):  # NaN often stands for a missing point.
        for stage in stages:
            if isinstance(stage, AffineStage):
                points = _through_matrix(points, owners, stage, are_boxes)
            else:
                points = _through_stage(points, owners, stage, are_boxes)
    results, end = [], 0
    for value, count in zip(values, counts, strict=True):
        moved, end = points[end : end + count], end + count
        if are_boxes or value.shape[-1] == 2:
            results.append(moved.reshape(value.shape))
        else:  # The third number, such as COCO's visibility, is not a coordinate.
            results.append(value.copy())
            results[-1][..., :2] = moved.reshape(*value.shape[:-1], 2)
    return results


def _through_stage(points: Array, owners: Indices, stage: Stage, are_boxes: bool) -> Array:
    """`points` is (objects, corners, 2), and `owners` holds the row of each object."""

    def spread(values: Array) -> Array:
        return values.astype(np.float32)[owners, None]

    def cut(points: Array, boxes: Indices) -> Array:
        points = points - spread(boxes[:, :2])
        return points.clip(0, spread(boxes[:, 2:])) if are_boxes else points

    if stage.interpolation:
        points = cut(points, stage.box) if stage.cropped else points
        points = points * spread(stage.size / stage.box[:, 2:])
    if stage.cropped:
        points = cut(points, stage.window)
    if stage.flipped:
        # A box lies on the edges of pixels, and a keypoint is the number of a pixel.
        mirrored = spread(stage.window[:, 2:] - (not are_boxes)) - points[:, ::-1]
        points = np.where(stage.flips[owners, None], mirrored, points)
    return points


def _through_matrix(points: Array, owners: Indices, stage: AffineStage, are_boxes: bool) -> Array:
    """Apply the affine stage. A box becomes the axis-aligned box around its four corners."""
    x, y = points[..., :1], points[..., 1:]
    if are_boxes:
        x, y = x[:, [0, 0, 1, 1]], y[:, [0, 1, 0, 1]]
    matrices = _for_coordinates(stage)[owners, None]
    moved = matrices[..., 0] * x + matrices[..., 1] * y + matrices[..., 2]
    if are_boxes:
        moved = np.stack([moved.min(axis=1), moved.max(axis=1)], axis=1)
        moved = moved.clip(0, stage.size[owners, None])
    return np.asarray(moved, np.float32)


def _for_coordinates(stage: AffineStage) -> Array:
    matrices = stage.forward()
    matrices[:, :, 2] += stage.nudges
    return matrices


def _warp_tv_tensor(value: Any, stage: AffineStage, row: int, shift: list[float]) -> Any:
    """Rotate the value about the origin of the new canvas, and shift it to follow the pixels."""
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    if is_tv(value, "Video"):
        return warp_tensor(value, stage, row, stage.interpolation, list(stage.padding.fill))
    given = stage.rows[row]
    angle = -given["angle"] if "expand" in given else given["angle"]
    value = tv_tensors.wrap(
        value.clone(), like=value, canvas_size=tuple(stage.size[row, ::-1].tolist())
    )
    scale, shear = given.get("scale", 1.0), given.get("shear", [0.0, 0.0])
    return functional.affine(value, angle, shift, scale, shear, center=[0.0, 0.0])


def move_tv_tensors(values: Sequence[Any], stages: Sequence[AnyStage]) -> list[Any]:
    """Use torchvision's own functions, so that its rounding and clamping hold for any format."""
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.v2 import functional

    def cut(value: Any, box: Sequence[int], stage: Stage) -> Any:
        (left, top, width, height), size = box, functional.get_size(value)
        if [left, top, height, width] == [0, 0, *size]:
            return value
        if stage.padding and is_tv(value, "Video"):
            margins = [-left, -top, left + width - size[1], top + height - size[0]]
            return functional.pad(value, margins, list(stage.padding.fill))
        return functional.crop(value, top, left, height, width)

    shifts = {
        n: _for_coordinates(x)[:, :, 2] for n, x in enumerate(stages) if isinstance(x, AffineStage)
    }
    results = []
    for row, value in enumerate(values):
        for number, stage in enumerate(stages):
            if isinstance(stage, AffineStage):
                value = _warp_tv_tensor(value, stage, row, shifts[number][row].tolist())
                continue
            if stage.interpolation:
                size, kernel = stage.size[row, ::-1].tolist(), stage.filter_of(row)
                value = cut(value, stage.box[row].tolist(), stage)
                value = functional.resize(value, size, InterpolationMode(kernel))
            value = cut(value, stage.window[row].tolist(), stage)
            if stage.flips[row, 0]:
                value = functional.horizontal_flip(value)
            if stage.flips[row, 1]:
                value = functional.vertical_flip(value)
        results.append(value)
    return results
