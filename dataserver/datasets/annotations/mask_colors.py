"""Gives VOC's masks their class numbers, also where a tool has saved them as colours."""

import re

import numpy as np

from dataserver.codecs.base import Box, Image
from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError

COLOR_FILE = "labelmap.txt"
_COLOR_LINE = re.compile(r"^[^#:\n][^:\n]*: *(\d{1,3}), *(\d{1,3}), *(\d{1,3})\b", re.MULTILINE)
_CLASSES = 256


def listed_colors(text: str) -> list[int]:
    """Return each class's colour as 0xRRGGBB, from lines such as CVAT's "cat:64,0,0::"."""
    found = _COLOR_LINE.findall(text)[:_CLASSES]
    return [int(red) << 16 | int(green) << 8 | int(blue) for red, green, blue in found]


def _usual_color(number: int) -> int:
    """VOC's palette deals a number's bits to red, green and blue in turn, from their top bits."""
    return sum((number >> bit & 1) << 23 - bit % 3 * 8 - bit // 3 for bit in range(8))


class ClassNumbers:
    """A mask with one channel. `colors` has each class's colour, or is empty for VOC's palette."""

    def __init__(self, mask: Image, colors: tuple[int, ...]) -> None:
        self.size, self._mask, self._colors = mask.size, mask, colors

    def pixels(self, box: Box) -> Array:
        values = self._mask.pixels(box)
        if values.shape[2] < 3 or values.dtype != np.uint8:
            return values
        colors = np.array(self._colors or [*map(_usual_color, range(_CLASSES))])
        packed = values[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32)
        known, numbers, counts = np.unique(colors, return_index=True, return_counts=True)
        places = np.searchsorted(known, packed).clip(max=len(known) - 1)
        if len(unclear := packed[(known[places] != packed) | (counts[places] > 1)]):
            source = COLOR_FILE if self._colors else "VOC's palette"
            raise BadRecordError(
                f"its mask has the colour #{unclear[0]:06x}, which is not that of exactly one "
                f"class in {source}. Save the mask with one channel of class numbers"
            )
        return np.asarray(numbers.astype(np.uint8)[places][..., None])
