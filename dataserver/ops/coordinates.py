"""Finds a record's boxes and keypoints, which must move with its image or be refused."""

import contextlib
import functools
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver.ops.column_names import title_of, views_of
from dataserver.ops.rows import RowBatch
from dataserver.usercode.columns import Cells, Stacked, as_array, column_of, is_tensor
from dataserver_client.common.schema import COORDINATE_ROLES, SPATIAL_KINDS, Array, Column, Indices
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.usercode.nesting import place_of

_CLASSES = ("BoundingBoxes", "KeyPoints", "Video")
_NAME = re.compile(r"(^|[^a-z])((bounding_?|b)?box(es)?|key_?points?|landmarks?)$", re.IGNORECASE)
FORMS = {
    "boxes": "boxes must have the shape (objects, 4), with x1, y1, x2, y2 in pixels",
    "keypoints": "keypoints must end in an axis of 2 or 3: x and y in pixels, and perhaps a flag",
}


class Coordinates(NamedTuple):
    """The names of the columns that must follow the image."""

    typed: list[str]  # tv_tensors and the fields that `kinds` names, which can be moved
    plain: list[str]  # the titles of those known only by their keys, which cannot be moved


def is_tv(value: object, *classes: str) -> bool:
    module = sys.modules.get("torchvision.tv_tensors")
    return module is not None and any(isinstance(value, getattr(module, x, ())) for x in classes)


def is_typed(value: object) -> bool:
    return is_tv(value, *_CLASSES)


def values_of(column: Column) -> Sequence[Any]:
    """Return the values that a user's Python gave for a column. A stored column has none."""
    return column.values if isinstance(column, Cells | Stacked) else ()


def find_coordinates(rows: RowBatch) -> Coordinates:
    found = Coordinates([], list(rows.outside))
    for name, column in rows.columns.items():
        if (type(column) is np.ndarray and column.ndim == 1) or rows.kinds[name] != "array":
            continue
        values = values_of(column)
        if (values and is_typed(values[0])) or rows.role_of(name) in COORDINATE_ROLES:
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
            'Give it the kind "boxes" or "keypoints" in `kinds`, return it as '
            'tv_tensors.BoundingBoxes or KeyPoints, or move both in T.Python(fn, input="sample"). '
            "If it need not move, leave it out of `fields`, or give it another key"
        )


def cannot_move(step: str, title: str) -> UsageError:
    return UsageError(
        f"{step} moves the image, but cannot move {title}. Use its equivalent in "
        'torchvision.transforms.v2, or move both in T.Python(fn, input="sample")'
    )


def is_series(rows: RowBatch, name: str) -> bool:
    """Whether a column's rows have a length, as the labels of a record's objects do."""
    first = (values_of(rows.columns[name]) or rows.columns[name])[0]
    return isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0


def is_plain_array(rows: RowBatch, name: str) -> bool:
    """Whether movable coordinates are known only through `kinds`, and not by their class."""
    values = values_of(rows.columns[name])
    return not (values and is_typed(values[0]))


def as_coordinates(value: Any, role: str | None, title: str) -> Array:
    """Return one record's boxes or keypoints as float32, so that a resize does not round them."""
    widths, array = (4,) if role == "boxes" else (2, 3), as_array(value)
    if array is None:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            array = np.asarray(value)
    if array is not None and array.dtype.kind in "iuf" and array.ndim:
        if array.shape[-1] in widths and (role != "boxes" or array.ndim <= 2):
            return array.astype(np.float32, copy=False)
        if not array.size:
            return np.zeros((0, widths[0]), np.float32)
    found = "not an array of numbers" if array is None else f"{array.dtype} {array.shape}"
    raise BadRecordError(f"{title} is {found}, but {FORMS[str(role)]}")


def plain_coordinates(rows: RowBatch, name: str) -> list[Array]:
    column, role = rows.columns[name], rows.role_of(name)
    if values := values_of(column):  # A user's Python may have changed their type or shape.
        title = title_of(name)
        return [as_coordinates(value, role, title) for value in values]
    return list(column)


def like(array: Array, original: Any) -> Any:
    """Return `array` as a tensor if `original` is one, since a Python transform may follow."""
    if not is_tensor(original):
        return array
    return sys.modules["torch"].from_numpy(np.array(array))


def put_objects(rows: RowBatch, name: str, values: list[Any]) -> None:
    """Replace a column whose rows may differ in length."""
    is_stored = not values_of(rows.columns[name])
    rows.columns[name] = values if is_stored else column_of(place_of(name).links, values)[1]


def canvas_of(rows: RowBatch, name: str) -> str:
    """The image that plain coordinates belong to: the first of their record, or of their view."""
    view = views_of(name)
    for image in rows.named(*SPATIAL_KINDS):
        if views_of(image)[: len(view)] == view:
            return image
    raise UsageError(
        f'{title_of(name)} has no image to belong to. Mark a field as "image" in `kinds`'
    )


def canvas_sizes(values: Sequence[Any]) -> Indices:
    """The width and height of the image that each value belongs to."""
    sizes = [getattr(value, "canvas_size", value.shape[-2:]) for value in values]
    return np.array(sizes, np.int64)[:, ::-1]
