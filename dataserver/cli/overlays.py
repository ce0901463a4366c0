"""Draws a record's boxes, keypoints and objects' masks over its image."""

import colorsys
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dataserver_client.common.schema import Array

# For masks: 0 is black, 255 (usually "ignore") is white, and neighbours differ much in hue.
_HUES = [colorsys.hsv_to_rgb(n * 0.381966 % 1, 0.8, 255 - n % 3 * 40) for n in range(254)]
PALETTE = np.array([(0, 0, 0), *_HUES, (255, 255, 255)], np.uint8)
_TINT = 110  # A mask's colour is drawn with this opacity, out of 255.
_TAG_HEIGHT = 12
_BEYOND_ASCII = re.compile(r"[^ -~]")
# This leaves out Latin, Greek and Cyrillic letters, and the usual dashes and quotation marks.
_BEYOND_ALPHABETS = re.compile(r"[^ -~\xa1-\u024f\u0384-\u04ff\u2010-\u2026]")


@dataclass
class Overlay:
    """What belongs to one image, in that image's pixels."""

    boxes: list[Array] = field(default_factory=list)  # Each is (objects, 4).
    keypoints: list[Array] = field(default_factory=list)  # Each is (objects, points, 2 or 3).
    masks: list[Array] = field(default_factory=list)  # Each is (height, width, objects).
    names: Sequence[str] = ()  # These are the classes of the boxes.

    def __bool__(self) -> bool:
        return bool(self.boxes or self.keypoints or self.masks)


def object_color(number: int) -> tuple[int, ...]:
    """An object's box, mask and keypoints share a colour, which shows that they belong together."""
    return tuple(PALETTE[number % 254 + 1].tolist())


@cache
def _system_font(size: int) -> Any:
    try:
        return ImageFont.truetype("DejaVuSansCondensed.ttf", size)
    except OSError:
        return None


def text_font(size: int) -> Any:
    """Prefer a font that most systems have, since Pillow's own lacks even accented letters."""
    return _system_font(size) or ImageFont.load_default(size)


def drawable(text: str) -> str:
    """Escape the characters that the font would draw as empty boxes."""
    others = _BEYOND_ALPHABETS if _system_font(12) else _BEYOND_ASCII
    return others.sub(lambda found: ascii(found[0])[1:-1], text[:600])


def draw_overlay(picture: Image.Image, size: tuple[int, int], overlay: Overlay) -> None:
    """`picture` is a scaled copy of an image of `size`."""
    scale, pen = np.divide(picture.size, size), ImageDraw.Draw(picture)
    for stack in overlay.masks:
        for number in range(stack.shape[2]):
            plane = Image.fromarray((stack[..., number] != 0) * np.uint8(_TINT))
            tint = plane.resize(picture.size, Image.Resampling.NEAREST)
            picture.paste(object_color(number), mask=tint)
    for boxes in overlay.boxes:
        names = overlay.names if len(overlay.names) == len(boxes) else [""] * len(boxes)
        for number in np.flatnonzero(np.isfinite(boxes).all(axis=1)).tolist():
            corners = np.sort(boxes[number].reshape(2, 2), axis=0) * scale
            x1, y1, x2, y2 = corners.clip(-2, np.add(picture.size, 2)).round().ravel().tolist()
            edges = x1, y1, max(x2 - 1, x1), max(y2 - 1, y1)
            pen.rectangle(edges, outline=object_color(number), width=2)
            if names[number]:
                _draw_tag(pen, x1, y1, names[number], object_color(number))
    for objects in overlay.keypoints:
        for number, points in enumerate(objects):
            labelled = points[(points[:, 2:] != 0).all(axis=1)]
            places = (labelled[:, :2] + 0.5) * scale
            for x, y in places[((places >= 0) & (places <= picture.size)).all(axis=1)].tolist():
                pen.ellipse((x - 3, y - 3, x + 3, y + 3), object_color(number), "white")


def _draw_tag(
    pen: ImageDraw.ImageDraw, x: float, y: float, name: str, color: tuple[int, ...]
) -> None:
    font, text = text_font(10), drawable(name[:24])
    x, y = max(x, 0), max(y - _TAG_HEIGHT, 0)
    pen.rectangle((x, y, x + pen.textlength(text, font) + 3, y + _TAG_HEIGHT - 1), color)
    pen.text((x + 2, y), text, "black", font)
