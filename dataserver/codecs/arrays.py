"""How an array's records lie in stored entries, and how to get them back.

A layout is pickled to every worker, so it holds no data. `decode` returns (rows, *record's shape).
"""

import itertools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

from dataserver.codecs.chunk_filters import Filters, Unpack
from dataserver.sources.base import RecordBytes
from dataserver.sources.extents import grouped
from dataserver_client.common.schema import Array, Bytes, Column, Indices
from dataserver_client.errors import BadRecordError


class ArrayLayout(Protocol):
    """Says which entries hold some records, and turns those entries into a column."""

    @property
    def depth(self) -> int:
        """How many neighbouring records are stored, and so read, together."""

    def entries(self, records: Indices) -> Indices: ...

    def decode(self, records: Indices, raw: RecordBytes) -> Column: ...


# A fingerprint hashes the `repr` of Rows and Texts, so their names and fields are fixed.
@dataclass(frozen=True)
class Rows:
    """A record is one entry, as it would be in memory."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    depth = 1

    def entries(self, records: Indices) -> Indices:
        return records

    def decode(self, records: Indices, raw: RecordBytes) -> Array:
        shape = (len(records), *self.shape)
        if not math.prod(shape):
            return np.empty(shape, self.dtype)
        matrix = raw.matrix()
        if matrix is None:
            runs = np.lib.stride_tricks.sliding_window_view(raw.buffer, int(raw.sizes[0]))
            matrix = runs[raw.starts]
        rows = matrix.view(self.dtype).reshape(shape)
        return rows if rows.flags.aligned else rows.copy()


@dataclass(frozen=True)
class Texts:
    """A record is one entry of any length."""

    is_bytes: bool
    depth = 1

    def entries(self, records: Indices) -> Indices:
        return records

    def decode(self, records: Indices, raw: RecordBytes) -> list[Any]:
        values = [raw[row].tobytes() for row in range(len(raw))]
        return values if self.is_bytes else [x.decode("utf-8", "surrogatepass") for x in values]


@dataclass(frozen=True)
class VaryingRows:
    """A record is one entry with any number of values."""

    dtype: np.dtype[Any]
    depth = 1

    def entries(self, records: Indices) -> Indices:
        return records

    def decode(self, records: Indices, raw: RecordBytes) -> list[Array]:
        rows = (raw[row].view(self.dtype) for row in range(len(raw)))
        return [row if row.flags.aligned else row.copy() for row in rows]


@dataclass(frozen=True)
class NpyRecords:
    """A record is one entry: a whole .npy file, which may be deflated as a zip member is."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    header_bytes: int
    crc: int | None  # of a deflated file; None if it is stored as it is
    depth = 1

    def entries(self, records: Indices) -> Indices:
        return records

    def decode(self, records: Indices, raw: RecordBytes) -> Array:
        return np.stack([self._array(raw[row]) for row in range(len(raw))])

    def _array(self, entry: Bytes) -> Array:
        content: Any = entry.data
        if self.crc is not None:
            size = self.header_bytes + math.prod(self.shape) * self.dtype.itemsize
            try:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, size)
            except zlib.error as error:
                raise BadRecordError(f"its compressed data is damaged: {error}") from None
            if len(content) != size or zlib.crc32(content) != self.crc:
                raise BadRecordError("its compressed data is damaged: the checksum is wrong")
        return np.ndarray(self.shape, self.dtype, content, self.header_bytes, order=self.order)


@dataclass(frozen=True)
class Chunks:
    """The entries are a grid of equal tiles in C order. An empty one was never written."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of the whole array
    axis: int
    chunk: tuple[int, ...]
    filters: Filters
    fill: Any
    skipped: Mapping[int, int]  # by entry, the filters that were not applied to it
    unfiltered_edges: bool = False  # no filter was applied to a tile that reaches beyond the array

    @property
    def depth(self) -> int:
        return self.chunk[self.axis]

    @cached_property
    def _grid(self) -> list[int]:
        return [-(-length // side) for length, side in zip(self.shape, self.chunk, strict=True)]

    @cached_property
    def _first_slab(self) -> Indices:
        """The entries that hold record 0. Those of later slabs follow at a fixed step."""
        sides = [1 if axis == self.axis else side for axis, side in enumerate(self._grid)]
        return np.ravel(np.ravel_multi_index(tuple(np.indices(sides)), self._grid))

    @cached_property
    def _tiles(self) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """For each chunk of a slab: its place in a record, and the part of it that is in use."""
        spans = [
            [(start, min(side, length - start)) for start in range(0, length, side)]
            for axis, (length, side) in enumerate(zip(self.shape, self.chunk, strict=True))
            if axis != self.axis
        ]
        return [
            (tuple(slice(at, at + n) for at, n in tile), tuple(slice(n) for _, n in tile))
            for tile in itertools.product(*spans)
        ]

    def entries(self, records: Indices) -> Indices:
        step = math.prod(self._grid[self.axis + 1 :])
        return np.ravel(np.unique(records // self.depth)[:, None] * step + self._first_slab)

    def box(self, entry: int) -> tuple[slice, ...]:
        """The part of the array that an entry holds."""
        corner = map(int, np.multiply(np.unravel_index(entry, self._grid), self.chunk))
        return tuple(
            slice(at, min(at + side, length))
            for at, side, length in zip(corner, self.chunk, self.shape, strict=True)
        )

    def tile(self, entry: int, stored: Bytes, unpack: Unpack) -> Array:
        """A written entry's values, in the shape of a whole chunk."""
        if self.unfiltered_edges and tuple(x.stop - x.start for x in self.box(entry)) != self.chunk:
            content = self.filters.whole(stored)
        else:
            content = unpack(stored, self.skipped.get(entry, 0))
        return content.view(self.dtype).reshape(self.chunk)

    def decode(self, records: Indices, raw: RecordBytes) -> Array:
        others = [axis for axis in range(len(self.shape)) if axis != self.axis]
        result = np.empty((len(records), *(self.shape[axis] for axis in others)), self.dtype)
        slabs, within = np.divmod(records, self.depth)
        entries = enumerate(self.entries(records).tolist())
        with self.filters.unpacking() as unpack:
            for _, rows in grouped(slabs):
                wanted = within[rows] if self.depth > 1 else slice(None)
                for (place, used), (number, entry) in zip(self._tiles, entries, strict=False):
                    values = self.fill
                    if raw.sizes[number]:
                        chunk = self.tile(entry, raw[number], unpack)
                        values = chunk.transpose(self.axis, *others)[wanted, *used]
                    result[rows, *place] = values
        return result
