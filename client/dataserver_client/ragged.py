"""Loader's `ragged` and `pad_value`: which fields are always lists, and which are padded."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dataserver_client.common.padding import SIZES, RowPadding
from dataserver_client.common.schema import SPATIAL_KINDS, Column, Field
from dataserver_client.errors import UsageError, unknown_name
from dataserver_client.usercode.nesting import (
    ALONE,
    TUPLE,
    VIEWS,
    TreeSpec,
    place_of,
)

_AFTER_ALL = 1 << 32  # Added to a member's number, this puts its sizes after the other members.


class RowList(list[Any]):
    """A column that reaches the trainer as a list, even if its rows are all of one size."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return RowList(found) if isinstance(index, slice) else found


class RaggedFields:
    """The fields that are lists or padded. No other field may need to be either."""

    def __init__(self, given: object, pad_value: object = None) -> None:
        self._names: frozenset[str] | None = None  # None means all that have no fixed shape.
        self.padding: RowPadding | None = None
        self._named = set(map(str, pad_value if isinstance(pad_value, Mapping) else ()))
        if isinstance(given, str) and given in ("list", "pad"):
            padded, pads = None, given == "pad"
        else:
            ways = _ways(given)
            self._names = frozenset(name for name, way in ways.items() if way == "list")
            self._named |= ways.keys()
            padded = {name: way == "pad" for name, way in ways.items()}
            pads = any(padded.values())
        if pads and isinstance(pad_value, Mapping):
            values = {str(name): _fill(value) for name, value in pad_value.items()}
            self.padding = RowPadding(padded, values=values)
        elif pads:
            self.padding = RowPadding(padded, _fill(0 if pad_value is None else pad_value))
        elif pad_value is not None:
            raise UsageError('pad_value needs ragged="pad"')

    def includes(self, name: str, field: Field | None) -> bool:
        """Whether the column is a list, unless the daemon has padded it."""
        has_shape = field is not None and bool(field.dtype) and field.shape is not None
        if self._names is None:
            return not has_shape
        always = field is not None and field.is_ragged
        return always or not self._names.isdisjoint(map(str, place_of(name).keys))

    def pads(self, field: Field) -> bool:
        """Whether the schema alone shows that the daemon pads this field."""
        is_picture = field.kind in SPATIAL_KINDS
        if not self.padding or field.kind == "text" or (field.shape == () and not is_picture):
            return False
        return self.padding.pads((field.name,), is_picture or field.shape is None)

    def apply(self, name: str, field: Field | None, column: Column) -> Column:
        """Make the column a list if it should be one. A column of scalars stays one array."""
        if not self.includes(name, field):
            return column
        if isinstance(column, np.ndarray):
            return RowList(column) if column.ndim > 1 else column
        has_sizes = any(isinstance(x, list) or getattr(x, "ndim", 0) for x in column)
        return RowList(column) if has_sizes or not column else column

    def check_names(self, columns: Iterable[str]) -> None:
        known = {str(key): None for name in columns for key in place_of(name).keys}
        for name in self._named - known.keys():
            shown = (key for key in known if not key.startswith(SIZES))
            raise UsageError(f"ragged or pad_value: {unknown_name('field', name, shown)}")


def _ways(given: Any) -> dict[str, str]:
    is_series = isinstance(given, list | tuple | set | frozenset)
    pairs = [(name, "list") for name in given] if is_series else None
    pairs = list(given.items()) if isinstance(given, Mapping) else pairs
    if pairs is None or not all(
        isinstance(name, str | int) and way in ("list", "pad") for name, way in pairs
    ):
        raise UsageError(
            'ragged must be "pad", "list" or a list of fields such as ["boxes"], or a dict such '
            f'as {{"image": "pad", "boxes": "list"}}, not {given!r}'
        )
    return {str(name): way for name, way in pairs}


def _fill(given: Any) -> tuple[Any, ...]:
    plain = given.tolist() if hasattr(given, "tolist") else given
    values = tuple(plain) if isinstance(plain, list | tuple) else (plain,)
    if not values or not all(isinstance(x, numbers.Real) for x in values):
        raise UsageError(
            "pad_value must be a number, one for each channel, or a dict such as "
            f'{{"mask": 255}}, not {given!r}'
        )
    wide = (x for x in values if isinstance(x, int) and not -(1 << 63) <= x < 1 << 64)
    for value in wide:
        raise UsageError(f"pad_value must fit in 64 bits, not {value}")
    return tuple(x if isinstance(x, int) else float(x) for x in values)


def add_sizes(tree: TreeSpec, columns: Iterable[str]) -> None:
    """Put each padded member's sizes beside it: after a tuple's members, or as "name_size"."""
    if tree.form == ALONE:
        tree.form = TUPLE
    for column in columns:
        links = place_of(column.removeprefix(SIZES)).links
        owner = max(n for n, link in enumerate(links) if not link.form.startswith(VIEWS))
        node = tree
        for link in links[:owner]:
            node = node.members[link.key]
        key, number = f"{links[owner].key}_size", _AFTER_ALL + links[owner].number
        node = node.members.setdefault(key, TreeSpec(number=number))
        if node.number != number:
            raise UsageError(
                f"the sizes of a padded field would be called {key!r}, but the dataset has such a "
                "field. Rename it, or leave it out of `fields`"
            )
        for link in links[owner + 1 :]:  # A list of views has a list of sizes.
            node.form = link.form
            node = node.members.setdefault(link.key, TreeSpec(number=link.number))
        node.column = column
