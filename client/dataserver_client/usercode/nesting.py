"""Flattens nested samples to columns and back. A column's name encodes its path in the sample.

A name also holds the form of every container around the column. So records that differ in form
give names that contradict each other, however the rows were split between workers.
"""

import collections
import functools
import json
import operator
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dataserver_client.errors import AccessError, ProtocolError, UsageError
from dataserver_client.usercode.pickles import find_class

# A container's form is its type, and starts with one of these codes.
STORED = ""  # the fields that a dataset's schema lists
FIELDS, ALONE, DICT, TUPLE, NAMED, LIST, VIEWS = "F=DTNLV"
# A column's mark says how to convert its values.
BFLOAT16 = "bfloat16"  # the column's uint16 values are bfloat16 bits
NO_TENSOR = "ndarray"  # a collate_fn made it an array, not a tensor

OPENING = "/[["  # separates the field from the path in a column's name


class PathEntry(NamedTuple):
    """One step from a container to one of its members."""

    form: str
    number: int
    key: Any


class LeafPath(NamedTuple):
    """The steps from a sample to one of its values, and that column's mark."""

    links: tuple[PathEntry, ...]
    mark: str = ""

    @property
    def keys(self) -> tuple[Any, ...]:
        return tuple(link.key for link in self.links)


@functools.lru_cache(4096)
def name_of(place: LeafPath) -> str:
    first = place.links[0]
    name = str(first.key)
    if len(place.links) == 1 and first.form == STORED and not place.mark:
        return name
    return (
        f"{name.replace('/', '_')}/{json.dumps([*place.links, place.mark], separators=(',', ':'))}"
    )


@functools.lru_cache(4096)
def place_of(name: str) -> LeafPath:
    start = name.find(OPENING)
    if start < 0:
        return LeafPath((PathEntry(STORED, 0, name),))
    try:
        *links, mark = json.loads(name[start + 1 :])
        place = LeafPath(
            tuple(PathEntry(str(form), int(at), key) for form, at, key in links), str(mark)
        )
        hash(place)
    except (ValueError, TypeError, RecursionError):
        raise ProtocolError(f"{name[:80]!r} is not the name of a column") from None
    return place


def disagreement(links: Iterable[PathEntry]) -> UsageError:
    where = "".join(f"[{link.key!r}]" for link in links if link.form != ALONE)
    return UsageError(
        f"the records of a batch differ in structure at sample{where}. Give them all the same "
        "keys in the same order, the same number of members and the same kind of values, or pass "
        "a collate_fn"
    )


@dataclass
class TreeSpec:
    """The structure of a sample. A node is a container, or a leaf if it has a `column`."""

    form: str = STORED
    number: int = 0
    column: str | None = None
    members: dict[Any, "TreeSpec"] = field(default_factory=dict)

    def build(self, leaf: Callable[[str], Any], trusted: bool) -> Any:
        if self.column is not None:
            return leaf(self.column)
        members = sorted(self.members.items(), key=lambda pair: pair[1].number)
        values = {key: member.build(leaf, trusted) for key, member in members}
        return container(self.form, values, trusted)


def tree_of(names: Iterable[str]) -> TreeSpec:
    root = TreeSpec()
    for name in names:
        node, links = root, place_of(name).links
        for depth, link in enumerate(links):
            if node.column is not None or (node.form and link.form not in (node.form, STORED)):
                raise disagreement(links[:depth])
            node.form = node.form or link.form
            node = node.members.setdefault(link.key, TreeSpec(number=link.number))
        if node.column is not None or node.members:
            raise disagreement(links)
        node.column = name
    return root


def container(form: str, values: Mapping[Any, Any], trusted: bool) -> Any:
    kind = form[:1]
    if kind == ALONE:
        return next(iter(values.values()))
    if kind == NAMED:
        return _named_tuple(form[1:], tuple(values), trusted)._make(values.values())
    if kind in (TUPLE, LIST, VIEWS):
        return (tuple if kind == TUPLE else list)(values.values())
    return values


def _named_tuple(key: str, fields: tuple[str, ...], trusted: bool) -> Any:
    try:
        found = find_class(key) if trusted else None
    except (ImportError, AttributeError, ValueError):
        found = None
    return found if getattr(found, "_fields", None) == fields else batch_type(fields)


@functools.cache
def batch_type(names: tuple[str, ...]) -> Any:
    """Return a named tuple class that can be pickled, though no module defines it."""
    kind = collections.namedtuple("Batch", names, rename=True)  # type: ignore[misc]
    members: dict[str, Any] = {
        "__slots__": (),
        "__reduce__": lambda batch: (_rebuild, (names, tuple(batch))),
    }
    # namedtuple renames a field such as `_id` after its position, so its `_1` could be Spark's
    # column `_2`.
    own = {
        name: number
        for number, name in enumerate(names)
        if re.fullmatch(r"[_\d]\w*", name) and (name in kind._fields or not hasattr(kind, name))
    }
    if own:
        members |= {name: property(operator.itemgetter(n)) for name, n in own.items()}
        fields = tuple(x if x in own else kind._fields[n] for n, x in enumerate(names))
        members |= {"_fields": fields, "_replace": _replace, "__replace__": _replace}
        members["__repr__"] = _repr
    return type("Batch", (kind,), members)


def _replace(batch: Any, /, **changes: Any) -> Any:
    replaced = batch._make(map(changes.pop, batch._fields, batch))
    if changes:
        raise ValueError(f"the batch has no fields {list(changes)}")
    return replaced


def _repr(batch: Any) -> str:
    pairs = zip(batch._fields, batch, strict=True)
    return f"Batch({', '.join(f'{name}={value!r}' for name, value in pairs)})"


def _rebuild(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return batch_type(names)._make(values)


# One row's value in a column is an array, text, None, or a list that starts with one of these.
PLAIN, PICKLED, SCALAR, NESTED, MARKED = range(5)


def unwrap_cell(cell: Any, trusted: bool, array: Callable[[Any, str], Any]) -> Any:
    """Rebuild one row's value. `array` converts each array in it, given that array's mark."""
    if not isinstance(cell, list):
        return array(cell, "") if hasattr(cell, "ndim") else cell
    match cell:
        case [int(tag), value] if tag == PLAIN:
            return value
        case [int(tag), value] if tag == SCALAR and hasattr(value, "ndim"):
            return value[()]
        case [int(tag), value, str(mark)] if tag == MARKED:
            return array(value, mark)
        case [int(tag), str(form), list(keys), list(cells)] if tag == NESTED:
            values = (unwrap_cell(member, trusted, array) for member in cells)
            return container(form, dict(zip(keys, values, strict=False)), trusted)
        case [int(tag), bytes(pickled), str(kind)] if tag == PICKLED:
            if trusted:
                return pickle.loads(pickled)
            raise AccessError(
                f"the batch holds a {kind}, which only an embedded daemon may send. Have the "
                "dataset return arrays, numbers and text, in tuples, lists and dicts"
            )
    raise ProtocolError("a column holds a malformed value")
