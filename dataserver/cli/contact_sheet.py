"""Draws records side by side: their images, with their other fields as captions."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from dataserver.cli.description import brief
from dataserver.cli.overlays import PALETTE, Overlay, draw_overlay, drawable, text_font
from dataserver_client.common.schema import COORDINATE_ROLES, PER_BOX, SPATIAL_KINDS, Array, Field

_SIDE, _GAP, _LINE, _SHEET_WIDTH = 176, 12, 16, 1200
_MAX_PICTURES, _MAX_CAPTIONS = 6, 4
_BACKGROUND, _TEXT_COLOR, _TITLE_COLOR = (238, 238, 238), (0, 0, 0), (95, 95, 95)
_OVERLAID_SIDE = 280  # An image needs more room if boxes and their names are drawn on it.
_WAVE_HEIGHT, _WAVE_COLOR = 65, (40, 90, 170)
_CAPTION_LINES = 4


class Leaf(NamedTuple):
    """One value of a record, with the names that lead to it."""

    names: tuple[str, ...]
    value: Any
    field: Field | None
    role: str | None

    @property
    def name(self) -> str:
        return "/".join(self.names) or "sample"

    @property
    def key(self) -> str:
        return next((name for name in reversed(self.names) if not name.isdecimal()), "")

    @property
    def view(self) -> tuple[str, ...]:
        """Return the numbers after its key, which `Views` adds."""
        numbers = tuple(takewhile(str.isdecimal, reversed(self.names)))[::-1]
        return numbers if self.key else numbers[1:]

    @property
    def is_mask(self) -> bool:
        return self.role in ("mask", "class_mask") or bool(self.field and self.field.kind == "mask")


class Tile(NamedTuple):
    picture: Image.Image
    title: str
    remarks: list[str]  # how the image differs from the stored values


class Cell(NamedTuple):
    title: str
    tiles: list[Tile]
    captions: list[str]


def cell_of(title: str, leaves: Sequence[Leaf], classes: Sequence[str]) -> Cell:
    if any(leaf.role == "boxes" for leaf in leaves):  # Beside boxes, "masks" is one per box.
        leaves = [x._replace(role=PER_BOX) if x.key == "masks" else x for x in leaves]
    pictures = {
        leaf.names: pixels
        for leaf in leaves
        if leaf.role not in (*COORDINATE_ROLES, PER_BOX, "audio")
        if (pixels := _as_pixels(leaf.value, leaf.field)) is not None
    }
    shown = [leaf for leaf in leaves if leaf.names in pictures]
    images = [leaf.names for leaf in sorted(shown, key=lambda leaf: leaf.is_mask)]
    overlays: dict[tuple[str, ...], Overlay] = defaultdict(Overlay)
    captions, tiles = [], []
    for leaf in leaves:
        # Coordinates belong to the first image of their record, or of their view.
        canvas = next((x for x in images if x[len(x) - len(leaf.view) :] == leaf.view), None)
        if leaf.names in pictures:
            continue
        if leaf.role == "audio" and isinstance(leaf.value, np.ndarray) and leaf.value.size:
            tiles.append(_waveform(leaf))
        elif canvas is None or not _add_to(overlays[canvas], pictures[canvas], leaf, classes):
            captions.append(f"{leaf.name}: {_caption(leaf, classes)}")
    tiles[:0] = [_tile(leaf, pictures[leaf.names], overlays[leaf.names]) for leaf in shown]
    return Cell(title, tiles[:_MAX_PICTURES], captions[:_MAX_CAPTIONS])


def _add_to(overlay: Overlay, image: Array, leaf: Leaf, classes: Sequence[str]) -> bool:
    """Add a value to what is drawn on an image. Return whether it then needs no caption."""
    value = leaf.value
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or not value.ndim:
        return False
    if leaf.key == "labels" and value.ndim == 1:
        overlay.names = [_class_name(label, classes) or str(label) for label in value.tolist()]
        return False
    if not value.size:
        return leaf.key == "masks" or leaf.role in COORDINATE_ROLES
    if leaf.role == "boxes" and value.shape[-1] == 4:
        overlay.boxes.append(value.reshape(-1, 4))
    elif leaf.role == "keypoints" and value.shape[-1] in (2, 3):
        overlay.keypoints.append(value.reshape(-1, *np.atleast_2d(value).shape[-2:]))
    elif leaf.key == "masks" and value.ndim == 3:
        is_planar = value.shape[1:] == image.shape[:2] != value.shape[:2]
        overlay.masks.append(value.transpose(1, 2, 0) if is_planar else value)
    else:
        return False
    return True


def _class_name(label: object, classes: Sequence[str]) -> str:
    return classes[label] if type(label) is int and 0 <= label < len(classes) else ""


def _caption(leaf: Leaf, classes: Sequence[str]) -> str:
    value = leaf.value
    if not isinstance(value, np.ndarray | np.generic):
        return str(value[:80] if isinstance(value, bytes) else value)
    if leaf.key == "labels" and leaf.role == PER_BOX:
        counts = Counter(_class_name(label, classes) or str(label) for label in value.tolist())
        return ", ".join(x if n == 1 else f"{x} ({n})" for x, n in counts.items()) or "none"
    text = brief(value) or f"{value.dtype} {value.shape}"
    name = _class_name(int(text), classes) if leaf.name == "label" and text.isdecimal() else ""
    return f"{text} ({name})" if name else text


def _waveform(leaf: Leaf) -> Tile:
    channels = np.atleast_2d(leaf.value)
    samples = np.nan_to_num(channels[0].astype(np.float64))
    starts = np.arange(_SIDE) * len(samples) // _SIDE
    heights = np.linspace(1, -1, _WAVE_HEIGHT)[:, None] * (abs(samples).max() or 1.0)
    step = heights[0] / (_WAVE_HEIGHT - 1)
    low, high = np.minimum.reduceat(samples, starts), np.maximum.reduceat(samples, starts)
    covered = (heights >= low - step) & (heights <= high + step)
    picture = Image.fromarray(np.where(covered[..., None], _WAVE_COLOR, 255).astype(np.uint8))
    remark = f"{leaf.name} is drawn as its first channel's waveform, scaled to its loudest sample."
    return Tile(picture, f"{leaf.name} {len(channels)} x {len(samples):,} samples", [remark])


def _as_pixels(value: Any, field: Field | None) -> Array | None:
    """Return the value as (height, width, channels), or None if it cannot be drawn."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc" or not value.size:
        return None
    if field and field.kind in SPATIAL_KINDS and value.ndim in (3, 4):
        return value if value.ndim == 3 else value[0]  # A clip shows its first frame.
    pixels = np.atleast_3d(value.squeeze())
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    return pixels if pixels.ndim == 3 and min(pixels.shape[:2]) > 4 else None


def _tile(leaf: Leaf, pixels: Array, overlay: Overlay) -> Tile:
    name, field, is_mask = leaf.name, leaf.field, leaf.is_mask
    height, width, channels = pixels.shape
    title, remarks = f"{name} {width}x{height} {pixels.dtype}", []
    if leaf.role == "video":
        title = f"{name} {len(leaf.value)} x {width}x{height}"
        remarks.append(f"{name} shows the first frame of each clip.")
    if channels not in (1, 3):
        shown = 3 if channels == 4 else 1
        pixels = pixels[..., :shown]
        remarks.append(f"{name} shows {shown} of {channels} channels.")
    if field and field.color == "bgr" and pixels.shape[2] == 3:
        pixels = pixels[..., ::-1]
        remarks.append(f'{name} arrives as BGR unless color="rgb"; it is drawn in true colours.')
    if is_mask and pixels.shape[2] == 1 and pixels.dtype.kind in "biu":
        values = pixels[..., 0].astype(np.int64)
        pixels = PALETTE[np.where(values >> 8, values % 254 + 1, values)]
        remarks.append(f"{name} has a colour for each value: 0 is black and 255 white.")
    elif pixels.dtype != np.uint8:
        what = "magnitude" if pixels.dtype.kind == "c" else "value"
        pixels = _scaled_to_bytes(pixels)
        remarks.append(f"{name} is scaled from each record's lowest {what} to its highest.")
    picture = Image.fromarray(np.ascontiguousarray(np.broadcast_to(pixels, (height, width, 3))))
    scale = (_OVERLAID_SIDE if overlay else _SIDE) / max(width, height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    sharp = is_mask or scale > 1
    resampling = Image.Resampling.NEAREST if sharp else Image.Resampling.BILINEAR
    picture = picture.resize(size, resampling)
    draw_overlay(picture, (width, height), overlay)
    return Tile(picture, title, remarks)


def _scaled_to_bytes(pixels: Array) -> Array:
    values = (abs(pixels) if pixels.dtype.kind == "c" else pixels).astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((values - low) / ((high - low) or 1.0)).clip(0, 1)
    return np.asarray(np.rint(shares * 255), np.uint8)


def draw_sheet(heading: str, cells: Sequence[Cell]) -> Image.Image:
    tiles = [tile for cell in cells for tile in cell.tiles]
    headings = [heading, *dict.fromkeys(remark for tile in tiles for remark in tile.remarks)]
    side = max([_SIDE, *(max(tile.picture.size) for tile in tiles)])
    room = max(len(cell.tiles) for cell in cells) * (side + 2) if tiles else 2 * side
    font = text_font(12)
    texts = [
        [
            *_wrapped(cell.title, font, room, 1),
            *(x for text in cell.captions for x in _wrapped(text, font, room, _CAPTION_LINES)),
        ]
        for cell in cells
    ]
    tall = max((tile.picture.height + _LINE for tile in tiles), default=0)
    width, height = room + _GAP, tall + _LINE * max(map(len, texts)) + _GAP
    across, top = max((_SHEET_WIDTH - _GAP) // width, 1), 2 * _GAP + _LINE * len(headings)
    size = _GAP + across * width, top + -(-len(cells) // across) * height
    sheet = Image.new("RGB", size, _BACKGROUND)
    pen = ImageDraw.Draw(sheet)
    for number, heading in enumerate(headings):
        (line,) = _wrapped(heading, font, size[0] - 2 * _GAP, 1)
        pen.text((_GAP, _GAP + number * _LINE + 1), line, _TEXT_COLOR, font)
    for number, (cell, lines) in enumerate(zip(cells, texts, strict=True)):
        left, y = _GAP + number % across * width, top + number // across * height + tall
        for place, tile in enumerate(cell.tiles):
            x, (line,) = left + place * (side + 2), _wrapped(tile.title, font, side, 1)
            sheet.paste(tile.picture, (x, y - _LINE - tile.picture.height))
            pen.text((x, y - _LINE + 1), line, _TITLE_COLOR, font)
        for row, line in enumerate(lines):
            pen.text((left, y + row * _LINE + 1), line, _TEXT_COLOR, font)
    return sheet


def _wrapped(text: str, font: Any, space: int, most: int) -> list[str]:
    """Break text into at most `most` lines. The last ends in dots if text is left over."""
    rest, lines = drawable(text), list[str]()
    while len(lines) < most and (rest or not lines):
        fitting = bisect_right(
            range(1, len(rest) + 1), space, key=lambda n: font.getlength(rest[:n])
        )
        if fitting < len(rest) and len(lines) == most - 1:
            return [*lines, rest[: fitting - 3] + "..."]
        end = rest.rfind(" ", 0, fitting + 1) + 1 if fitting < len(rest) else 0
        lines.append(rest[: end or fitting])
        rest = rest[end or fitting :]
    return lines
