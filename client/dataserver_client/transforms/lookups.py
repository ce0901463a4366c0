"""Turns a `labels_getter` that only looks fields up into their paths, so that no code travels."""

from collections.abc import Callable
from typing import Any

_MOST_MEMBERS = 1 << 10  # This ends a function that iterates over what it is given.


class _Lookups:
    """Stands in for a batch or sample, and notes the keys by which a function looks into it."""

    def __init__(self, *keys: object) -> None:
        self._keys = keys

    def __getitem__(self, key: object) -> "_Lookups":
        if not isinstance(key, str) and not (isinstance(key, int) and 0 <= key < _MOST_MEMBERS):
            raise TypeError(key)
        return _Lookups(*self._keys, key)

    __getattr__ = __getitem__


def paths_of(getter: Callable[[Any], Any]) -> list[str]:
    """Paths such as "1.labels". There are none if the function does anything but look them up."""
    try:
        found = getter(_Lookups())
    except Exception:
        return []
    each = found if isinstance(found, tuple | list) else [found]
    if not all(isinstance(x, _Lookups) and x._keys for x in each):
        return []
    return [".".join(map(str, x._keys)) for x in each]
