"""Notices that a dataset has been changed, without copying it.

torch's workers take a new copy for each pass, and scripts count on that to swap a transform.
"""

import functools
import itertools
import types
import zlib
from typing import Any

import numpy as np

import torch

_DEPTH = 12
_MEMBERS = 64  # looked at, of a long list
_ELEMENTS = 4096  # and of an array
_PLAIN = (bool, int, float, complex, str, bytes, range, type(None), np.generic)
_OPAQUE = (type, types.ModuleType, torch.Generator)


class Stamp:
    """Compare `marks`. It holds the objects that it knows by address, so that none is reused."""

    def __init__(self, value: Any) -> None:
        self.marks: list[Any] = []
        self.on_device = False
        self._held: dict[int, Any] = {}
        self._visit(value, _DEPTH)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stamp, (None,)  # addresses mean nothing in another process

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN):
            self.marks.append(value if isinstance(value, str | bytes) else repr(value))
            return
        if id(value) in self._held or not depth:
            self.marks.append(id(value))
            return
        self._held[id(value)] = value
        if type(value) is list or isinstance(value, tuple):  # another list may load when indexed
            self.marks.append(len(value))
            members = [*value[:: len(value) // _MEMBERS + 1], *value[-1:]]
        elif isinstance(value, dict) and not _parts(value):
            self.marks.append(len(value))
            few = len(value) <= _MEMBERS * _MEMBERS
            members = [*itertools.islice(value.values(), None if few else _MEMBERS)]
        else:
            self.marks.append((id(value), self._content(value)))
            members = _parts(value)
        for member in members:
            self._visit(member, depth - 1)

    def _content(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            self.on_device |= value.device.type != "cpu"
            return value.shape, None if value.is_inference() else value._version
        if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
            some = np.asarray(value).flat[:: value.size // _ELEMENTS + 1]
            return value.shape, zlib.crc32(some.tobytes())
        return len(value) if isinstance(value, set | list | dict) else None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, _OPAQUE) or type(value).__module__.startswith(("h5py", "logging")):
        return []
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return list(getattr(value, "__dict__", {}).values())
