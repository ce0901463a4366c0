"""A worker's side of the cache: it adds records to a segment, and views those that are there.

An entry is a list of values. Its arrays lie after a small header, and are viewed in place.
An entry beyond the mapped part of the file is read and written with system calls instead.
"""

import os
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver.engine.worker.messages import CacheAccess, CacheWrites, indices
from dataserver_client.common.shm import populate

_LENGTH = struct.Struct("<I")
_ALIGNMENT = 16


class MappedBuffer(NamedTuple):
    content: Any
    descriptor: int


class SegmentView:
    """One task's view of a segment. The daemon learns of new entries only if the task succeeds."""

    def __init__(self, access: CacheAccess, memory: MappedBuffer) -> None:
        self.places: list[int] = indices(access.places).tolist()
        self._content = memory.content.data.toreadonly()
        self._memory = memory
        self._start, self._stop = access.free
        self._end = self._start
        self._added: dict[int, int] = {}
        self._lacking = 0

    def has_room(self, size: int) -> bool:
        if self._end + size > self._stop:
            self._lacking += size
            return False
        return True

    def get(self, place: int) -> list[Any]:
        content = self._content
        if place >= len(content):
            return self._read(place)
        (length,) = _LENGTH.unpack_from(content, place)
        header = place + _LENGTH.size
        body = _aligned(header + length)
        return [
            np.ndarray(shape, value, content, body + offset, strides) if offset >= 0 else value
            for value, shape, strides, offset in pickle.loads(content[header : header + length])
        ]

    def _read(self, place: int) -> list[Any]:
        descriptor = self._memory.descriptor
        (length,) = _LENGTH.unpack(os.pread(descriptor, _LENGTH.size, place))
        header = place + _LENGTH.size
        body = _aligned(header + length)
        values = []
        for value, shape, strides, offset in pickle.loads(os.pread(descriptor, length, header)):
            if offset >= 0:
                last = sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
                size = last + np.dtype(value).itemsize if all(shape) else 0
                stored = os.pread(descriptor, size, body + offset)
                value = np.ndarray(shape, value, stored, 0, strides)
            values.append(value)
        return values

    def put(self, record: int, values: Sequence[Any]) -> None:
        header, arrays, size = [], [], 0
        for value in values:
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                stored, strides = _compact(value)
                header.append((value.dtype.str, value.shape, strides, size))
                arrays += [
                    stored.reshape(-1).view(np.uint8).data,
                    bytes(-stored.nbytes % _ALIGNMENT),
                ]
                size += _aligned(stored.nbytes)
            else:
                header.append((value, (), (), -1))
        head = pickle.dumps(header)
        head = (_LENGTH.pack(len(head)) + head).ljust(_aligned(_LENGTH.size + len(head)), b"\0")
        size += len(head)
        if record in self._added or not self.has_room(size):
            return
        if self._write([head, *arrays], size):
            self._added[record] = self._end
        self._end += size

    def _write(self, parts: list[Any], size: int) -> bool:
        """Write an entry. Return False if memory is short."""
        content, descriptor = self._memory
        target = content[self._end : self._end + size]
        if len(target) == size and populate(target):
            np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=target)
            return True
        try:
            # This is slower: a write locks the whole file, so the workers take turns.
            return os.pwritev(descriptor, parts, self._end) == size
        except OSError:
            return False

    def result(self) -> CacheWrites:
        filled = self._end - self._start
        return CacheWrites(list(self._added), list(self._added.values()), filled, self._lacking)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _compact(array: Any) -> tuple[Any, tuple[int, ...]]:
    """Return the bytes to store and the strides to view them by. Grey is stored only once."""
    if array.ndim == 3 and not array.strides[2]:
        grey = np.ascontiguousarray(array[..., :1])
        return grey, (*grey.strides[:2], 0)
    stored = np.asarray(array, order="C")
    return stored, stored.strides
