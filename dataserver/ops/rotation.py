"""The matrix and size with which Pillow's `Image.rotate` turns an image."""

import math
from collections.abc import Sequence

from dataserver.ops.portable_math import sin_cos


def rotation(
    degrees: float, size: Sequence[int], expand: bool = False, center: Sequence[float] | None = None
) -> tuple[tuple[float, ...], tuple[int, int]]:
    """Turn anticlockwise. The matrix takes a point of the result to the source, as in Pillow."""
    (width, height), degrees = size, degrees % 360.0
    if center is None:
        center = width / 2, height / 2
        # Pillow transposes here. These matrices do the same with any interpolation.
        if degrees == 90 and (expand or width == height):
            return (0, -1, width, 1, 0, 0), (height, width)
        if degrees == 270 and (expand or width == height):
            return (0, 1, 0, -1, 0, height), (height, width)
        if degrees == 180:
            return (-1, 0, width, 0, -1, height), (width, height)
    sine, cosine = sin_cos(-math.radians(degrees))
    sine, cosine = round(sine, 15), round(cosine, 15)

    def moved(x: float, y: float, shift: Sequence[float]) -> tuple[float, float]:
        return cosine * x + sine * y + shift[0], -sine * x + cosine * y + shift[1]

    shift = moved(-center[0], -center[1], center)
    if expand:
        corners = [moved(x, y, shift) for x in (0, width) for y in (0, height)]
        across, down = (math.ceil(max(x)) - math.floor(min(x)) for x in zip(*corners, strict=True))
        shift = moved(-(across - width) / 2.0, -(down - height) / 2.0, shift)
        width, height = across, down
    return (cosine, sine, shift[0], -sine, cosine, shift[1]), (width, height)
