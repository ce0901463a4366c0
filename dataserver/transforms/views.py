"""Runs T.Views: several chains from one decode."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.transforms.python import refuse_bfloat16
from dataserver.transforms.rendering import whole_pixels
from dataserver.transforms.steps import Room, Rows
from dataserver_client.errors import UsageError
from dataserver_client.schema import Array, Column
from dataserver_client.usercode.nesting import VIEWS, Link, Place, name_of, place_of

_MAX_COLUMNS = 1024


@dataclasses.dataclass(frozen=True)
class Branch:
    """Each chain sees only the record's images and masks, under plain names."""

    chains: Sequence[Callable[[Rows, Room], None]]

    def __call__(self, rows: Rows, room: Room) -> None:
        names = rows.named("image", "mask")
        if not 0 < len(names) * len(self.chains) <= _MAX_COLUMNS:
            raise UsageError(f"Views must make from 1 to {_MAX_COLUMNS} images of each record")
        own = {_plain_name(name, names, rows): name for name in names}
        columns = {plain: _decoded(rows, name) for plain, name in own.items()}
        kinds = {plain: rows.kinds[name] for plain, name in own.items()}
        for number, chain in enumerate(self.chains):
            link = Link(f"{VIEWS}{len(self.chains)}", number, number)
            rename = functools.partial(_outer_name, own, link)
            view = dataclasses.replace(rows, columns=dict(columns), kinds=dict(kinds))
            chain(view, functools.partial(_renamed_room, room, rename))
            for name, column in view.columns.items():
                rows.columns[rename(name)], rows.kinds[rename(name)] = column, view.kinds[name]


def _plain_name(name: str, names: Sequence[str], rows: Rows) -> str:
    first, *deeper = place_of(name).links
    if not deeper and isinstance(first.key, str) and len(names) > 1:
        return first.key
    alike = [other for other in names if rows.kinds[other] == rows.kinds[name]]
    return rows.kinds[name] + (f" {alike.index(name)}" if name != alike[0] else "")


def _decoded(rows: Rows, name: str) -> Column:
    refuse_bfloat16(name)
    column = rows.columns.pop(name)
    if isinstance(column, np.ndarray):
        return column
    return [ArrayImage(whole_pixels(image, rows.clock)) for image in column]


def _outer_name(own: Mapping[str, str], view: Link, name: str) -> str:
    (first, *deeper), mark = place_of(name)
    if first.key not in own:
        raise UsageError(f"inside Views, a transform must return a dict of {list(own)} alone")
    return name_of(Place((*place_of(own[first.key]).links, view, *deeper), mark))


def _renamed_room(
    room: Room, rename: Callable[[str], str], name: str, shape: tuple[int, ...], dtype: Any
) -> Array:
    return room(rename(name), shape, dtype)
