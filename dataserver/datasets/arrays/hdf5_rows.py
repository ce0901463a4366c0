"""HDF5 arrays whose rows vary in length, such as image files or tokens.

The array itself holds only where each row is: its length, a collection of the file's global heap,
and its number in that. h5py does not tell those places, so they are read here. The rows can then be
read in place, and a sample of them is compared with what h5py reads.
"""

import math
import os
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any, Protocol

import numpy as np

from dataserver.codecs.arrays import VaryingRows
from dataserver.codecs.signatures import image_format
from dataserver.datasets.arrays.hdf5_chunks import ChunkedArray, located_chunks
from dataserver.datasets.arrays.stored import Piece, StoredArray
from dataserver.sources.base import RecordBytes, evenly_spaced
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import ByteStore, Extents, grouped
from dataserver.sources.remote.array_file import bytes_of
from dataserver.sources.unpack_cache import unpacked
from dataserver_client.common.schema import Array, Column, Indices
from dataserver_client.errors import BadRecordError

_PLACE = np.dtype([("length", "<u4"), ("collection", "<u8"), ("number", "<u4")])
_COLLECTION = struct.Struct("<5s3xQ")  # the signature with its version, and the size
_OBJECT = struct.Struct("<H6xQ")  # the number and the size
_SAMPLED_ROWS = 8


class _StoredRows(ChunkedArray, Protocol):
    stamps: Sequence[FileStamp]

    def sources(self) -> Sequence[object]: ...


def varying_rows(stored: _StoredRows) -> StoredArray | None:
    """Return the array's rows, if it is a vector of rows of numbers or of image files."""
    import h5py

    base, count = h5py.check_vlen_dtype(stored.dtype), math.prod(stored.shape)
    if base is None or base is str or (stored.shape and count not in stored.shape):
        return None
    if base is bytes:
        first = stored[(0,) * len(stored.shape)] if count else b""
        # Text may begin as some image files do, but it is printable.
        if not image_format(first[:32]) or first.isascii():
            return None
    elif base.kind not in "biufcS" or (base.kind == "S" and base.itemsize > 1):
        return None
    is_bytes = base is bytes or base.kind == "S"
    return _Hdf5Rows(stored, np.dtype(np.uint8) if is_bytes else base)


class _Hdf5Rows(StoredArray):
    varies = is_optional = True

    def __init__(self, stored: _StoredRows, dtype: np.dtype[Any]) -> None:
        self._stored, self.dtype, self.stamps = stored, dtype, stored.stamps
        self.shape = (math.prod(stored.shape),)

    @property
    def nbytes(self) -> int:
        """An estimate, from a few rows."""
        sizes = [len(self._row(n)) for n in evenly_spaced(self.shape[0], _SAMPLED_ROWS).tolist()]
        return sum(sizes) * self.shape[0] // max(len(sizes), 1)

    def _row(self, number: int) -> bytes:
        row = self._stored[tuple(number if side > 1 else 0 for side in self._stored.shape)]
        return row if isinstance(row, bytes) else np.asarray(row).tobytes()

    def load(self) -> Column:
        return [np.frombuffer(self._row(number), self.dtype) for number in range(self.shape[0])]

    def pieces(self, axis: int) -> list[Piece]:
        self._stored.sources()
        self.stamps = self._stored.stamps
        extents = self._in_place() or self._copy()
        return [Piece(VaryingRows(self.dtype), extents, self.shape[0])]

    def _in_place(self) -> Extents | None:
        store, count = bytes_of(self.stamps), self.shape[0]
        try:
            if (places := self._places(store)) is None:
                return None
            sizes = places["length"].astype(np.int64) * self.dtype.itemsize
            offsets = self._offsets(places, sizes)
        except (BadRecordError, KeyError, struct.error):
            return None
        extents = Extents(store, offsets, sizes, 1, count)
        for entry in np.append(evenly_spaced(count, _SAMPLED_ROWS), sizes.argmax())[:, None]:
            if store.read(*extents.locate(entry)).tobytes() != self._row(int(entry[0])):
                return None
        return extents

    def _places(self, store: ByteStore) -> Array | None:
        array, count = self._stored.array, self.shape[0]
        if (
            array.is_virtual
            or array.external
            or array.file.id.get_create_plist().get_sizes() != (8, 8)
        ):
            return None
        if not array.chunks:
            if (offset := array.id.get_offset()) is None:
                return None
            return store.read(np.array([offset]), np.array([count * _PLACE.itemsize])).view(_PLACE)
        axis = self._stored.shape.index(count)
        if (located := located_chunks(self._stored, store, axis, np.zeros((), _PLACE))) is None:
            return None
        (layout, chunks), records = located, np.arange(count)
        if layout.filters.template:  # HDF5 would unpack such a chunk into rows, not into places.
            return None
        offsets, sizes = chunks.locate(layout.entries(records))
        raw = RecordBytes(store.read(offsets, sizes), np.cumsum(sizes) - sizes, sizes)
        return layout.decode(records, raw).reshape(count)

    def _offsets(self, places: Array, sizes: Indices) -> Indices:
        """Find each row in the heap. Raises KeyError if one is not where its place says."""
        offsets, written = np.zeros(len(places), np.int64), np.flatnonzero(sizes)
        base, done = self._stored.array.file.userblock_size, 0
        with self.stamps[0].path.open("rb") as file:
            for collection, chosen in grouped(places["collection"][written].astype(np.int64)):
                rows, objects = written[chosen], dict(_objects(file, base + collection))
                found = np.array([objects[n] for n in places["number"][rows].tolist()])
                if (found[:, 1] != sizes[rows]).any() or found.sum(1).max() > self.stamps[0].size:
                    raise KeyError(collection)
                offsets[rows] = found[:, 0]
                self._stored.progress("indexing", done := done + len(rows), len(written))
        return offsets

    def _copy(self) -> Extents:
        """Copy the rows to the cache through h5py. Their sizes follow them, as int64."""
        count = self.shape[0]

        def blocks() -> Iterator[bytes]:
            sizes = np.empty(count, "<i8")
            for number in range(count):
                yield (row := self._row(number))
                sizes[number] = len(row)
            yield sizes.tobytes()

        name = f"{self._stored.array.name} as rows, version 1"
        store = unpacked(self.stamps, name, blocks, self._stored.progress)
        start = os.fstat(store.fd).st_size - 8 * count
        sizes = store.read(np.array([start]), np.array([8 * count])).view("<i8")
        return Extents(store, np.cumsum(sizes) - sizes, sizes, 1, count)


def _objects(file: IO[bytes], start: int) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield the number, and the offset and size, of each object in a collection of the heap."""
    file.seek(start)
    signature, length = _COLLECTION.unpack(file.read(_COLLECTION.size))
    place = start + _COLLECTION.size
    while signature == b"GCOL\x01" and place + _OBJECT.size <= start + length:
        file.seek(place)
        number, size = _OBJECT.unpack(file.read(_OBJECT.size))
        if not number:  # The rest is free space.
            return
        yield number, (place + _OBJECT.size, size)
        place += _OBJECT.size + -(-size // 8) * 8
