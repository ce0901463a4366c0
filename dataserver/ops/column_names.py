"""Reads what a column's name says: its place in a sample, its view and its dtype."""

import functools

from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import ALONE, BFLOAT16, LIST, VIEWS, place_of

FRAMES = LIST + "frames"  # This prefix marks a clip whose frames have a column each.
BFLOAT16_LAST = "no transform can read bfloat16 images. Put the transform that makes them last"


def refuse_bfloat16(name: str) -> None:
    if place_of(name).mark == BFLOAT16:
        raise UsageError(BFLOAT16_LAST)


def views_of(name: str) -> tuple[int, ...]:
    return tuple(link.number for link in place_of(name).links if link.form.startswith(VIEWS))


@functools.lru_cache(1024)
def spellings_of(name: str) -> tuple[str, ...]:
    """Return the names that a setting may use for a column: a path like "1.boxes", or a key."""
    keys = [link.key for link in place_of(name).links if not link.form.startswith((VIEWS, FRAMES))]
    last = [key for key in keys if isinstance(key, str)][-1:]
    return ".".join(map(str, keys)), *last


def title_of(name: str) -> str:
    """Return a column's name for messages, such as 'mask' or sample[1]['boxes']."""
    links = [
        link for link in place_of(name).links if not link.form.startswith((ALONE, VIEWS, FRAMES))
    ]
    if len(links) == 1 and isinstance(links[0].key, str):
        return repr(links[0].key)
    return "sample" + "".join(f"[{link.key!r}]" for link in links)
