"""Packs a long list of paths into bytes, so that all workers share one copy.

Forking would not share it, since reading an object writes its reference count and copies its page.
"""

import functools
import itertools
import pathlib
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataserver_client.common.schema import Bytes, Indices

LONG = 1 << 15
_TEXTS = {str, bytes, pathlib.PosixPath, pathlib.PurePosixPath, np.str_}
_NUMBERS = {int, float, bool, type(None), np.int64, np.int32, np.float64, np.float32}
_CONTAINERS = {tuple, list, dict}
_DEPTH = 4
_ITEM_BYTES = 2048
_dumps = functools.partial(pickle.dumps, protocol=5)


class LongList:
    """A list or tuple that unpacks an item when indexed, and all of them for any other use."""

    def __init__(self, kind: type, content: Bytes, bounds: Indices, mutable: bool) -> None:
        self._kind = kind
        self._content = content.data
        self._bounds = bounds.data
        self._kept: dict[int, Any] | None = {} if mutable else None  # keeps edits to items
        self._items: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __len__(self) -> int:
        return len(self._bounds) - 1 if self._items is None else len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if self._items is not None:
            return self._items[index]
        try:
            at = range(len(self._bounds) - 1)[index]
        except IndexError:
            raise IndexError(f"{self._kind.__name__} index out of range") from None
        return self._kind(map(self._item, at)) if isinstance(at, range) else self._item(at)

    def __getattr__(self, name: str) -> Any:
        getattr(self._kind, name)  # a missing attribute must raise without unpacking the items
        return getattr(self._whole(), name)

    def __radd__(self, other: Any) -> Any:
        return other + self._whole()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._kind, (self._whole(),)

    def _item(self, at: int) -> Any:
        if self._kept and at in self._kept:
            return self._kept[at]
        item = pickle.loads(self._content[self._bounds[at] : self._bounds[at + 1]])
        if self._kept is not None:
            self._kept[at] = item
        return item

    def _whole(self) -> Any:
        if self._items is None:
            self._items, self._kept = self[:], None
        return self._items


def _delegate(name: str) -> Callable[..., Any]:
    def method(self: LongList, *arguments: Any) -> Any:
        if not hasattr(self._kind, name):
            return NotImplemented if name in ("__iadd__", "__imul__") else _unsupported(self, name)
        plain = (x._whole() if type(x) is LongList else x for x in arguments)
        return getattr(self._whole(), name)(*plain)

    return method


def _unsupported(items: LongList, name: str) -> Any:
    raise TypeError(f"a {items._kind.__name__} has no {name}")


_DELEGATED = "iter contains setitem delitem add iadd mul rmul imul eq ne lt le gt ge hash repr"
for _name in _DELEGATED.split():
    setattr(LongList, f"__{_name}__", _delegate(f"__{_name}__"))


def pack(items: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return a LongList's arguments, or None unless the items are small, plain and hold text."""
    sample = items[:: len(items) // 64 + 1]
    if not _types_in(sample) & _TEXTS or len(_dumps(sample)) > _ITEM_BYTES * len(sample):
        return None
    del sample
    if not (types := _types_in(items)):
        return None
    mutable = bool(types & {list, dict})
    if mutable and _most_references(items) > _most_references([[]]):
        return None  # a change made through another holder would be lost
    content, bounds = bytearray(), np.zeros(len(items) + 1, np.int64)
    for start in range(0, len(items), LONG):
        parts = list(map(_dumps, items[start : start + LONG]))
        bounds[start + 1 : start + 1 + len(parts)] = list(map(len, parts))
        content += b"".join(parts)
    return type(items), np.frombuffer(content, np.uint8), np.cumsum(bounds), mutable


def _members(level: Sequence[Any]) -> list[Any]:
    dicts = (x.values() for x in level if type(x) is dict)
    return list(itertools.chain.from_iterable(itertools.chain(_containers(level), dicts)))


def _containers(level: Sequence[Any]) -> list[Any]:
    return [x for x in level if type(x) in _CONTAINERS]


def _types_in(level: Sequence[Any]) -> set[type]:
    """Return the types of all nested items, or an empty set unless they are all plain."""
    found: set[type] = set()
    for _ in range(_DEPTH):
        found |= (types := set(map(type, level)))
        if not types <= _TEXTS | _NUMBERS | _CONTAINERS:
            break
        if not types & _CONTAINERS:
            return found
        level = _members(level)
    return set()


def _most_references(items: Sequence[Any]) -> int:
    most, level = 0, list(items)
    while level:
        most = max(most, max(map(sys.getrefcount, _containers(level)), default=0))
        level = _members(level)
    return most
