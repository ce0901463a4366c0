"""Draws a scan's stripes and clusters."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dataserver_client.errors import UsageError
from dataserver_client.planning import Plan
from dataserver_client.planning.positions import GRID_STEPS, Floats, checked_positions, on_grid

_SIDE, _MARGIN = 800, 50
_OVERSAMPLING = 2  # Pillow does not smooth the edges of shapes.
_GOLDEN_ANGLE = 0.381966  # in turns; any number of hues this far apart are evenly spread
_MAX_LABELS = 16


def draw_plan(positions: ArrayLike, plans: Sequence[Plan], out: Path) -> None:
    """Write a PNG with a dot for each record, a colour for each batch and a box for each rank."""
    from PIL import Image, ImageDraw, ImageFont

    places, axes = _projected(positions)
    scale, side = _OVERSAMPLING, (_SIDE + 2 * _MARGIN) * _OVERSAMPLING
    pixels = (places * _SIDE + _MARGIN) * scale
    radius = float(np.clip(0.25 * _SIDE / max(len(places), 1) ** 0.5, 0.7, 7)) * scale
    picture = Image.new("RGB", (side, side), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(14 * scale)
    drawn = 0
    for plan in plans:
        for rows in filter(None, plan.ranges):
            colour, drawn = _colour(drawn), drawn + 1
            for centre in pixels[plan.order[rows.start : rows.stop]].tolist():
                pen.circle(centre, radius, colour)
    for rank, plan in enumerate(plans):
        if len(plan.order):
            stripe = pixels[plan.order]
            low, high = stripe.min(axis=0), stripe.max(axis=0)
            pen.rectangle([*low.tolist(), *high.tolist()], outline="black", width=scale)
            if len(plans) <= _MAX_LABELS:
                corner = (low[0] + 3 * scale, low[1] - radius - 2 * scale)
                halo = {"stroke_width": 2 * scale, "stroke_fill": "white"}
                pen.text(corner, f"rank {rank}", "black", font, "lb", **halo)  # type: ignore[arg-type]
    count = max((len(plan.ranges) for plan in plans), default=0)
    caption = f"{len(places):,} positions; {len(plans)} x {count} batches; {axes}"
    pen.text((side / 2, side - 18 * scale), caption, "black", font, "mm")
    try:
        picture.reduce(scale).save(out, "PNG")
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}. Name another file") from None


def _projected(positions: ArrayLike) -> tuple[Floats, str]:
    """Each record's place in the unit square, and what the two axes show."""
    checked = checked_positions(positions)
    if not len(checked):
        return np.empty((0, 2)), "nothing to draw"
    grid = on_grid(checked) / GRID_STEPS
    if len(grid) == 1:
        places, axes = np.stack([grid[0], np.linspace(0, 1, len(checked))]), (0, "record number")
    else:
        # A scan in three dimensions is usually flat in one of them.
        across, down = sorted(np.argsort(-grid.max(axis=1), kind="stable")[:2].tolist())
        places, axes = grid[[across, down]], (across, f"axis {down}")
    centred: Floats = places.T + (1 - places.max(axis=1)) / 2
    return centred, "axis {} across, {} down".format(*axes)


def _colour(number: int) -> tuple[int, ...]:
    shade = colorsys.hsv_to_rgb(number * _GOLDEN_ANGLE % 1, 0.85, (0.9, 0.6)[number % 2])
    return tuple(round(255 * level) for level in shade)
