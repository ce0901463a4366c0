"""An array in a file or in memory, which may become a field or a constant."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dataserver.codecs.arrays import ArrayLayout, Rows, Texts, VaryingRows
from dataserver.sources.base import Progress
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import Extents, MemoryStore
from dataserver.sources.unpack_cache import unpacked
from dataserver_client.common.schema import Array, Column
from dataserver_client.errors import DatasetError

BLOCK_BYTES = 32 << 20
_LOADED_RECORD_BYTES = 64 << 10


@dataclass(frozen=True)
class Piece:
    """A run of a field's records: `count` of a layout's records, starting at `first`."""

    layout: ArrayLayout
    extents: Extents
    count: int
    first: int = 0
    entry: int = 0  # where the layout's entries start, if `extents` holds those of others too


class StoredArray(ABC):
    """An array's shape and dtype, and where its bytes are. Its values are read on demand."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # object for text of any length
    stamps: Sequence[FileStamp] = ()
    flaw: str | None = None  # why it cannot be served
    varies: bool = False  # whether each element is an array of `dtype`, with a shape of its own
    # The first release left out some kinds of array. Those must not change a file's default fields
    # or its fingerprint, unless they are its main content.
    is_optional: bool = False

    @property
    def is_matlab(self) -> bool:
        """Whether MATLAB wrote it, so that its axes are reversed and it has at least two."""
        return False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def load(self) -> Column:
        """Read the whole array. Text of varying length is returned as a list."""

    @abstractmethod
    def pieces(self, axis: int) -> list[Piece]:
        """Locate the records, which run along `axis`."""

    def whole_piece(self, compare: bool) -> Piece:
        """Locate the whole array as one record. `compare` asks for a check against the library."""
        values = self.load()
        if self.dtype.kind == "O" and not self.shape:
            return MemoryArray([np.asarray(values).item()], self.stamps).pieces(0)[0]
        values = np.asarray(values)
        if values.nbytes <= _LOADED_RECORD_BYTES or not self.stamps:
            return MemoryArray(values[None], self.stamps).pieces(0)[0]
        content = as_bytes(values)
        name = f"record {hashlib.sha256(content.data).hexdigest()}"
        store = unpacked(self.stamps, name, lambda: [content.data], lambda *_: None)
        return Piece(Rows(values.dtype, values.shape), Extents.even(store, 0, len(content), 1), 1)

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


class UnequalArrays(StoredArray):
    """Arrays in memory, of one dtype and several shapes. Each is a record."""

    varies = True

    def __init__(self, rows: list[Array]) -> None:
        self._values, self.shape, self.dtype = rows, (len(rows),), rows[0].dtype

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self._values)

    def load(self) -> Column:
        return self._values

    def pieces(self, axis: int) -> list[Piece]:
        rows = self._values
        sizes = np.array([row.nbytes for row in rows], np.int64)
        store = MemoryStore(np.concatenate(list(map(as_bytes, rows))), ())
        extents = Extents(store, np.cumsum(sizes) - sizes, sizes, 1, len(rows))
        if rows[0].ndim == 1:
            return [Piece(VaryingRows(self.dtype), extents, len(rows))]
        layouts = {shape: Rows(self.dtype, shape) for shape in {row.shape for row in rows}}
        return [Piece(layouts[x.shape], extents, 1, entry=n) for n, x in enumerate(rows)]


class OneRecord(StoredArray):
    """An array that is one record, along a new first axis."""

    def __init__(self, array: StoredArray, compare: bool = True) -> None:
        self._array, self._compare = array, compare
        self.shape = (1,) if array.varies else (1, *array.shape)
        self.dtype, self.varies, self.flaw = array.dtype, array.varies, array.flaw
        self.stamps = array.stamps
        if array.varies and math.prod(array.shape) != 1:
            self.flaw = "holds several rows of varying length, which cannot be one record"

    def load(self) -> Column:
        values = self._array.load()
        if self.dtype.kind == "O" and not self._array.shape:
            return [np.asarray(values).item()]
        return np.asarray(values)[None]

    def pieces(self, axis: int) -> list[Piece]:
        found = self._array.pieces(0) if self.varies else [self._array.whole_piece(self._compare)]
        self.dtype, self.stamps = self._array.dtype, self._array.stamps
        return found


class JoinedArray(StoredArray):
    """Arrays of like records, end to end along their first axis."""

    def __init__(self, parts: dict[str, StoredArray], where: str) -> None:
        (name, first), *others = parts.items()
        for other, part in others:
            if (part.dtype, part.shape[1:]) != (first.dtype, first.shape[1:]):
                raise DatasetError(
                    f"{other} in {where} is {part.dtype} {part.shape}, but {name} is {first.dtype} "
                    f"{first.shape}, so they cannot be joined. Name one of them with `select`"
                )
        self._parts = [part for part in parts.values() if part.shape[0]]
        self.shape = (sum(part.shape[0] for part in self._parts), *first.shape[1:])
        self.dtype, self.flaw, self.varies = first.dtype, first.flaw, first.varies

    def load(self) -> Column:
        values = np.concatenate([part.load() for part in self._parts])
        self.stamps = [stamp for part in self._parts for stamp in part.stamps]
        return values

    def pieces(self, axis: int) -> list[Piece]:
        found = [piece for part in self._parts for piece in part.pieces(0)]
        self.stamps = [stamp for part in self._parts for stamp in part.stamps]
        return found


class ArrayFile(Protocol):
    """An open file of named arrays. A name is a path with slashes."""

    warnings: list[str]  # about what has been read from it so far

    @property
    def names(self) -> list[str]:
        """The names of all its arrays."""

    @property
    def broken_links(self) -> dict[str, DatasetError]: ...

    def find(self, name: str) -> StoredArray | None: ...

    def arrays(self, wanted: Iterable[str] = (), strict: bool = True) -> dict[str, StoredArray]: ...

    def attribute_names(self, name: str) -> list[str]:
        """The attributes of an array or a group, of which "" is the file itself."""

    def attribute(self, name: str, attribute: str) -> StoredArray | None: ...


def in_memory(values: Column) -> StoredArray:
    is_unequal = isinstance(values, list) and isinstance(values[0], np.ndarray)
    return UnequalArrays(list(values)) if is_unequal else MemoryArray(values)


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
