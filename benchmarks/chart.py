"""Draws the image rates of a run: `python -m benchmarks.chart FILE.json OUT.svg`."""

import argparse
import json
from pathlib import Path
from xml.sax.saxutils import escape

_OURS = {
    "cached": "dataserver, pixel cache",
    "later-epochs": "dataserver, later epochs",
    "first-epoch": "dataserver, first epoch",
    "default": "dataserver, first epoch by default",
}
_PEERS = (*_OURS, "ffcv", "torchvision", "pillow")
_TITLE = "Images a second: RandomResizedCrop(224) and flip, two workers"
# Middle tones and no background, so that it reads on a light page and on a dark one.
_INK, _OUR_BAR, _PEER_BAR = "#777e87", "#2f81f7", "#8c959f"
_LEFT, _LONGEST, _PITCH, _WIDTH = 240, 400, 30, 710


def bars(rows):
    """(rate, label, colour), fastest first."""
    found = {}
    for row in rows:
        if row["name"] in _OURS:
            found[_OURS[row["name"]]] = row["ours"]["median"], _OUR_BAR
        if row["name"] in _PEERS:
            found[row["peer"]["label"]] = row["peer"]["median"], _PEER_BAR
    return sorted(((r, label, colour) for label, (r, colour) in found.items() if r), reverse=True)


def draw(bars):
    height = _PITCH * (len(bars) + 1) + 10
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="14" fill="{_INK}">',
        f"<title>{_TITLE}</title>",
        f'<text x="10" y="20" font-weight="bold">{_TITLE}</text>',
    ]
    for number, (rate, label, colour) in enumerate(bars, 1):
        top, length = number * _PITCH + 6, round(_LONGEST * rate / bars[0][0])
        lines += [
            f'<text x="{_LEFT - 8}" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{_LEFT + length + 6}" y="{top + 15}">{rate:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    found = bars(json.loads(options.results.read_text())["rows"])
    if not found:
        parser.error(f"{options.results} has no image rates; run the group `photos`")
    options.out.write_text(draw(found))


if __name__ == "__main__":
    main()
