"""Moves boxes and keypoints through the stages of a Geometry."""

from collections.abc import Sequence
from typing import Any

from dataserver.ops.geometry import Stage


def move_tv_tensors(values: Sequence[Any], stages: Sequence[Stage]) -> list[Any]:
    """Use torchvision's own functions, so that its rounding and clamping hold for any format."""
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.v2 import functional

    def cut(value: Any, box: Sequence[int]) -> Any:
        left, top, width, height = box
        if [left, top, height, width] == [0, 0, *functional.get_size(value)]:
            return value
        return functional.crop(value, top, left, height, width)

    results = []
    for row, value in enumerate(values):
        for stage in stages:
            if stage.interpolation:
                size, kernel = stage.size[row, ::-1].tolist(), stage.interpolation
                value = cut(value, stage.box[row].tolist())
                value = functional.resize(value, size, InterpolationMode(kernel))
            value = cut(value, stage.window[row].tolist())
            if stage.flips[row, 0]:
                value = functional.horizontal_flip(value)
            if stage.flips[row, 1]:
                value = functional.vertical_flip(value)
        results.append(value)
    return results
