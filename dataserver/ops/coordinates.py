"""Finds a record's boxes and keypoints, which must move with its image or be refused."""

import functools
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver.ops.base import RowBatch, title_of
from dataserver.usercode.columns import Cells, Stacked
from dataserver_client.common.schema import Column, Indices
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import place_of

_CLASSES = ("BoundingBoxes", "KeyPoints", "Video")
_NAME = re.compile(r"(^|[^a-z])((bounding_?|b)?box(es)?|key_?points?|landmarks?)$", re.IGNORECASE)


class Coordinates(NamedTuple):
    """The names of the columns that must follow the image."""

    typed: list[str]  # tv_tensors, which say how they move
    plain: list[str]  # the titles of those known only by their keys, which cannot be moved


def is_tv(value: object, *classes: str) -> bool:
    module = sys.modules.get("torchvision.tv_tensors")
    return module is not None and any(isinstance(value, getattr(module, x, ())) for x in classes)


def is_typed(value: object) -> bool:
    return is_tv(value, *_CLASSES)


def values_of(column: Column) -> Sequence[Any]:
    """What a user's Python returned for a column. For a stored column, that is nothing."""
    return column.values if isinstance(column, Cells | Stacked) else ()


def find_coordinates(rows: RowBatch) -> Coordinates:
    found = Coordinates([], list(rows.outside))
    for name, column in rows.columns.items():
        if (type(column) is np.ndarray and column.ndim == 1) or rows.kinds[name] != "array":
            continue
        values = values_of(column)
        if values and is_typed(values[0]):
            found.typed.append(name)
        elif rows.keeps(name) and any(_is_plain(name, x) for x in values or column[:1]):
            found.plain.append(title_of(name))
    return found


def _is_plain(name: str, value: Any) -> bool:
    if type(value) is list and value and isinstance(value[0], dict):  # as COCO's annotations
        return any(isinstance(key, str) and _NAME.search(key) for key in value[0])
    return _is_named(name) and (isinstance(value, list) or getattr(value, "ndim", 0) > 0)


@functools.lru_cache(256)
def _is_named(name: str) -> bool:
    keys = [key for key in place_of(name).keys if isinstance(key, str)]
    return bool(keys and _NAME.search(keys[-1]))


def refuse_plain(found: Coordinates, step: str) -> None:
    for title in found.plain:
        raise UsageError(
            f"{step} moves the image, but cannot move {title}, whose format it does not know. "
            "Return it as tv_tensors.BoundingBoxes or KeyPoints and use the steps of "
            'torchvision.transforms.v2, or move both in T.Python(fn, input="sample"). If it need '
            "not move, leave it out of `fields`, or give it another key"
        )


def cannot_move(step: str, title: str) -> UsageError:
    return UsageError(
        f"{step} moves the image, but cannot move {title}. Use the step of "
        'torchvision.transforms.v2 instead, or move both in T.Python(fn, input="sample")'
    )


def canvas_sizes(values: Sequence[Any]) -> Indices:
    """The width and height of the image that each value belongs to."""
    sizes = [getattr(value, "canvas_size", value.shape[-2:]) for value in values]
    return np.array(sizes, np.int64)[:, ::-1]
