"""An array in a file or in memory, which may become a field or a constant."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver.codecs.arrays import ArrayLayout, Rows, Texts
from dataserver.sources.base import Progress
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import Extents, MemoryStore
from dataserver.sources.unpack_cache import unpacked
from dataserver_client.common.schema import Array, Column

BLOCK_BYTES = 32 << 20


@dataclass(frozen=True)
class Piece:
    """A run of a field's records: `count` of a layout's records, starting at `first`."""

    layout: ArrayLayout
    extents: Extents
    count: int
    first: int = 0


class StoredArray(ABC):
    """An array's shape and dtype, and where its bytes are. Its values are read on demand."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # object for text of any length
    stamps: Sequence[FileStamp] = ()
    flaw: str | None = None  # why it cannot be served

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def load(self) -> Column:
        """Read the whole array. Text of varying length is returned as a list."""

    @abstractmethod
    def pieces(self, axis: int) -> list[Piece]:
        """Locate the records, which run along `axis`."""

    def record_shape(self, axis: int) -> tuple[int, ...]:
        return self.shape[:axis] + self.shape[axis + 1 :]

    def _rows(self, axis: int, extents: Callable[[int, int], Extents]) -> list[Piece]:
        """Describe records that are one run of bytes each. `extents` takes their size and count."""
        shape, count = self.record_shape(axis), self.shape[axis]
        size = math.prod(shape) * self.dtype.itemsize
        return [Piece(Rows(self.dtype, shape), extents(size, count), count)]

    def _copied(self, name: str, axis: int, array: Any, progress: Progress) -> list[Piece]:
        """Copy an array that cannot be read in place to the cache, with its records first."""

        def blocks() -> Iterator[memoryview]:
            step = max(BLOCK_BYTES * self.shape[axis] // max(self.nbytes, 1), 1)
            for first in range(0, self.shape[axis], step):
                block = array[(slice(None),) * axis + (slice(first, first + step),)]
                yield as_bytes(np.moveaxis(block, axis, 0)).data

        store = unpacked(self.stamps, f"{name} along {axis}", blocks, progress)
        return self._rows(axis, lambda size, count: Extents.even(store, 0, size, count))


class MemoryArray(StoredArray):
    def __init__(self, values: Column, stamps: Sequence[FileStamp] = ()) -> None:
        self._values, self.stamps = values, stamps
        if isinstance(values, list):
            self.shape, self.dtype = (len(values),), np.dtype(object)
        else:
            self.shape, self.dtype, self.flaw = values.shape, values.dtype, flaw_of(values.dtype)

    @property
    def holds_bytes(self) -> bool:
        return isinstance(self._values, list) and isinstance(self._values[0], bytes)

    def load(self) -> Column:
        return self._values

    def pieces(self, axis: int) -> list[Piece]:
        if not isinstance(self._values, list):
            rows = MemoryStore(as_bytes(np.moveaxis(self._values, axis, 0)), self.stamps)
            return self._rows(axis, lambda size, count: Extents.even(rows, 0, size, count))
        is_bytes, texts = self.holds_bytes, self._values
        if not is_bytes:
            texts = [text.encode("utf-8", "surrogatepass") for text in texts]
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        store = MemoryStore(np.frombuffer(b"".join(texts), np.uint8), self.stamps)
        extents = Extents(store, np.cumsum(sizes) - sizes, sizes, 1, len(sizes))
        return [Piece(Texts(is_bytes), extents, len(sizes))]


def as_bytes(array: Array) -> Array:
    """Return the bytes in C order, copying only if the array is in another order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def flaw_of(dtype: np.dtype[Any]) -> str | None:
    if dtype.names:
        return f"is a table with the columns {', '.join(dtype.names)}; save each as an array"
    if dtype.hasobject:
        return "holds pickled Python objects, which are never loaded; save numbers or text"
    if dtype.kind not in "biufcSUMm":
        return f"holds {dtype}, which is neither numbers nor text"
    return None
