"""Draws records side by side: their pictures, with their other fields as captions."""

import colorsys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dataserver.cli.description import brief
from dataserver_client.common.schema import SPATIAL_KINDS, Array, Field

_SIDE, _GAP, _LINE, _SHEET_WIDTH = 176, 12, 16, 1200
_MAX_PICTURES, _MAX_CAPTIONS = 6, 4
_BACKGROUND, _TEXT_COLOR, _TITLE_COLOR = (238, 238, 238), (0, 0, 0), (95, 95, 95)
# For masks: 0 is black, 255 (usually "ignore") is white, and neighbours differ much in hue.
_HUES = [colorsys.hsv_to_rgb(n * 0.381966 % 1, 0.8, 255 - n % 3 * 40) for n in range(254)]
_PALETTE = np.array([(0, 0, 0), *_HUES, (255, 255, 255)], np.uint8)


class Tile(NamedTuple):
    picture: Image.Image
    title: str
    remarks: list[str]  # how the picture differs from the stored values


class Cell(NamedTuple):
    title: str
    tiles: list[Tile]
    captions: list[str]


def cell_of(
    title: str,
    values: Iterable[tuple[tuple[str, ...], Any]],
    fields: Mapping[str, Field],
    classes: Sequence[str],
) -> Cell:
    cell = Cell(title, [], [])
    for names, value in values:
        name, field = "/".join(names) or "sample", fields.get(names[0]) if names else None
        if (pixels := _as_pixels(value, field)) is not None:
            cell.tiles.append(_tile(name, pixels, field))
        elif isinstance(value, np.ndarray | np.generic):
            text = brief(value) or f"{value.dtype} {value.shape}"
            if name == "label" and text.isdecimal() and int(text) < len(classes):
                text += f" ({classes[int(text)]})"
            cell.captions.append(f"{name}: {text}")
        else:
            cell.captions.append(f"{name}: {(value[:80] if isinstance(value, bytes) else value)!s}")
    return Cell(title, cell.tiles[:_MAX_PICTURES], cell.captions[:_MAX_CAPTIONS])


def _as_pixels(value: Any, field: Field | None) -> Array | None:
    """Return the value as (height, width, channels), or None if it cannot be drawn."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc" or not value.size:
        return None
    if field and field.kind in SPATIAL_KINDS and value.ndim == 3:
        return value
    pixels = np.atleast_3d(value.squeeze())
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    return pixels if pixels.ndim == 3 and min(pixels.shape[:2]) > 4 else None


def _tile(name: str, pixels: Array, field: Field | None) -> Tile:
    height, width, channels = pixels.shape
    title, remarks = f"{name} {width}x{height} {pixels.dtype}", []
    is_mask = field is not None and field.kind == "mask"
    if channels not in (1, 3):
        shown = 3 if channels == 4 else 1
        pixels = pixels[..., :shown]
        remarks.append(f"{name} shows {shown} of {channels} channels.")
    if field and field.color == "bgr" and pixels.shape[2] == 3:
        pixels = pixels[..., ::-1]
        remarks.append(f'{name} arrives as BGR unless color="rgb"; it is drawn in true colours.')
    if is_mask and pixels.shape[2] == 1 and pixels.dtype.kind in "biu":
        values = pixels[..., 0].astype(np.int64)
        pixels = _PALETTE[np.where(values >> 8, values % 254 + 1, values)]
        remarks.append(f"{name} has a colour for each value: 0 is black and 255 white.")
    elif pixels.dtype != np.uint8:
        what = "magnitude" if pixels.dtype.kind == "c" else "value"
        pixels = _scaled_to_bytes(pixels)
        remarks.append(f"{name} is scaled from each record's least {what} to its greatest.")
    picture = Image.fromarray(np.ascontiguousarray(np.broadcast_to(pixels, (height, width, 3))))
    scale = _SIDE / max(width, height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    sharp = is_mask or scale > 1
    resampling = Image.Resampling.NEAREST if sharp else Image.Resampling.BILINEAR
    return Tile(picture.resize(size, resampling), title, remarks)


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
    room = max(len(cell.tiles) for cell in cells) * (_SIDE + 2) if tiles else 2 * _SIDE
    tall = max((tile.picture.height + _LINE for tile in tiles), default=0)
    width, height = room + _GAP, tall + _LINE * max(1 + len(x.captions) for x in cells) + _GAP
    across, top = max((_SHEET_WIDTH - _GAP) // width, 1), 2 * _GAP + _LINE * len(headings)
    size = _GAP + across * width, top + -(-len(cells) // across) * height
    sheet = Image.new("RGB", size, _BACKGROUND)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)

    def write(
        x: int, y: int, text: str, space: int, color: tuple[int, int, int] = _TEXT_COLOR
    ) -> None:
        # The built-in font has little beyond ASCII, and an escape says more than an empty box.
        text = "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in text[:300])
        while len(text) > 4 and pen.textlength(text, font) > space:
            text = text[:-4] + "..."
        pen.text((x, y + 1), text, color, font)

    for number, line in enumerate(headings):
        write(_GAP, _GAP + number * _LINE, line, size[0] - 2 * _GAP)
    for number, cell in enumerate(cells):
        left, y = _GAP + number % across * width, top + number // across * height
        for place, tile in enumerate(cell.tiles):
            x = left + place * (_SIDE + 2)
            sheet.paste(tile.picture, (x, y + tall - _LINE - tile.picture.height))
            write(x, y + tall - _LINE, tile.title, _SIDE, _TITLE_COLOR)
        for row, line in enumerate([cell.title, *cell.captions]):
            write(left, y + tall + row * _LINE, line, room)
    return sheet
