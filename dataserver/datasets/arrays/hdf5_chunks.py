"""Finds the chunks of an HDF5 array, and what it takes to unpack them."""

import ctypes
import functools
import io
import logging
import math
from array import array as packed_list
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import numpy as np

from dataserver.codecs.arrays import Chunks, Rows
from dataserver.codecs.chunk_filters import DIRECT, TEMPLATE_NAME, Filters, import_h5py
from dataserver.datasets.arrays.stored import Piece
from dataserver.sources.base import Progress, evenly_spaced
from dataserver.sources.extents import ByteStore, Extents
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import BadRecordError, DatasetError

log = logging.getLogger("dataserver")

_BITSHUFFLE = 32008
_PROGRESS_CHUNKS = 50_000
_COMPARED_CHUNKS = 6
_COMPARED_BYTES = 2 << 20  # for each array; small, because a list may name thousands of files
_LARGEST_COMPARED_BYTES = 64 << 20
# The kinds of chunk index, as H5D_chunk_index_t numbers them.
_BTREE, _SINGLE, _IMPLICIT, _FIXED_ARRAY, _EXTENSIBLE_ARRAY, _BTREE_2 = range(6)
_DONT_FILTER_PARTIAL_CHUNKS = 2


class ChunkedArray(Protocol):
    array: Any  # h5py's
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    progress: Progress

    @property
    def label(self) -> str: ...

    def __getitem__(self, index: Any) -> Any: ...


def located_chunks(
    stored: ChunkedArray, store: ByteStore, axis: int, fill: Array
) -> tuple[Chunks, Extents] | None:
    """Locate the chunks, whose items are like `fill`, unless HDF5 may misplace them."""
    filters = _filters(stored, fill.itemsize)
    unfiltered_edges = has_unfiltered_edges(stored.array)
    if filters is None or unfiltered_edges is None or not lists_chunks_correctly(stored.array):
        return None
    offsets, sizes, skipped = _index(stored, store)
    chunk = stored.array.chunks
    layout = Chunks(fill.dtype, stored.shape, axis, chunk, filters, fill, skipped, unfiltered_edges)
    return layout, Extents(store, offsets, sizes, 1, len(sizes))


def chunk_piece(
    stored: ChunkedArray, store: ByteStore, axis: int | None, compare: bool = True
) -> Piece | None:
    """Locate the records, or return None if we might read them differently from HDF5.

    With no axis, the whole array is one record.
    """
    fill = np.array(stored.array.fillvalue, stored.array.dtype).view(stored.dtype)
    if (located := located_chunks(stored, store, axis or 0, fill)) is None:
        return None
    layout, chunks = located
    if compare and not _agrees_with_h5py(stored, layout, chunks):
        log.warning("%s is copied through h5py, which reads its chunks differently", stored.label)
        return None
    if axis is None:
        return Piece(replace(layout, shape=(1, *layout.shape), chunk=(1, *layout.chunk)), chunks, 1)
    chunk, filters, count = layout.chunk, layout.filters, stored.shape[axis]
    offsets, sizes = chunks.offsets, chunks.sizes
    shape = stored.shape[:axis] + stored.shape[axis + 1 :]
    whole_records = chunk[:axis] + chunk[axis + 1 :] == shape and math.prod(chunk[:axis]) == 1
    if whole_records and not filters.numbers and (sizes == filters.chunk_bytes).all():
        # Each record can be read alone.
        extents = Extents(store, offsets, sizes // chunk[axis], chunk[axis], count)
        return Piece(Rows(stored.dtype, shape), extents, count)
    return Piece(layout, chunks, count)


def _agrees_with_h5py(stored: ChunkedArray, layout: Chunks, chunks: Extents) -> bool:
    """Compare a few chunks: the last, an unwritten one, one that skipped a filter, and others."""
    unwritten = np.flatnonzero(chunks.sizes == 0)[:1].tolist()
    others = evenly_spaced(chunks.count, _COMPARED_CHUNKS).tolist()
    entries = [others.pop(), *unwritten, *islice(layout.skipped, 1), *others[1:], *others[:1]]
    chunk_bytes = layout.filters.chunk_bytes
    most = 0 if chunk_bytes > _LARGEST_COMPARED_BYTES else max(_COMPARED_BYTES // chunk_bytes, 2)
    with layout.filters.unpacking() as unpack:
        for entry in islice(dict.fromkeys(entries), most):
            try:
                expected = stored[layout.box(entry)]
            except DatasetError:
                continue  # a damaged chunk costs only its own records
            found = np.broadcast_to(layout.fill, layout.chunk)
            if chunks.sizes[entry]:
                content = chunks.store.read(*chunks.locate(np.array([entry])))
                try:
                    found = layout.tile(entry, content, unpack)
                except BadRecordError:
                    return False
            if found[tuple(map(slice, expected.shape))].tobytes() != expected.tobytes():
                return False
    return True


def _index(stored: ChunkedArray, store: ByteStore) -> tuple[Indices, Indices, dict[int, int]]:
    """Each chunk's offset and size, in C order, and the filters that some chunks skipped."""
    array, found, width = stored.array, packed_list("q"), 3 + len(stored.shape)
    grid = -(-np.array(stored.shape) // array.chunks)

    def add_chunk(chunk: Any) -> None:
        if not len(found) % (_PROGRESS_CHUNKS * width):
            stored.progress("indexing", len(found) // width, int(grid.prod()))
        found.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))

    array.id.chunk_iter(add_chunk)
    table = np.array(found, np.int64).reshape(-1, width)
    table = table[(table[:, 3:] < stored.shape).all(axis=1)]
    if len(table) and (user_block := array.file.userblock_size):
        # Whether offsets count the user block depends on the version of HDF5.
        expected = array.id.read_direct_chunk(tuple(table[0, 3:].tolist()))[1]
        if store.read(table[:1, 0], table[:1, 1]).tobytes() != expected:
            table[:, 0] += user_block
    if (table[:, 0] + table[:, 1] > store.stamps[0].size).any():
        raise DatasetError(f"{stored.label} is cut short; copy the file again")
    entries = np.ravel_multi_index(tuple((table[:, 3:] // array.chunks).T), grid.tolist())
    offsets, sizes = np.zeros((2, grid.prod()), np.int64)
    offsets[entries], sizes[entries] = table[:, 0], table[:, 1]
    partly = table[:, 2] != 0
    return (
        offsets,
        sizes,
        dict(zip(entries[partly].tolist(), table[partly, 2].tolist(), strict=True)),
    )


def _pipeline(array: Any) -> list[tuple[int, int, tuple[int, ...], bytes]]:
    """Each filter's number, flags, parameters and name."""
    properties = array.get_create_plist()
    return [properties.get_filter(place) for place in range(properties.get_nfilters())]


def _filters(stored: ChunkedArray, itemsize: int) -> Filters | None:
    pipeline = _pipeline(stored.array.id)
    numbers = tuple(number for number, *_ in pipeline)
    chunk_bytes = math.prod(stored.array.chunks) * itemsize
    if set(numbers) <= set(DIRECT):
        return Filters(numbers, itemsize, chunk_bytes)
    for number, _, _, name in pipeline:
        if not import_h5py().h5z.filter_avail(number):
            raise DatasetError(
                f"{stored.label} is compressed by the filter {name.decode(errors='replace')!r} "
                f"({number}), which is not installed. `pip install hdf5plugin` has the common "
                "ones; HDF5_PLUGIN_PATH names a folder of others"
            )
    template = _template(stored)
    return Filters(numbers, itemsize, chunk_bytes, template) if template else None


def _template(stored: ChunkedArray) -> bytes | None:
    """Make an HDF5 file for one chunk with the same filters, or return None if they differ."""
    h5py, original, image = import_h5py(), stored.array.id, io.BytesIO()
    pipeline, properties = _pipeline(original), original.get_create_plist().copy()
    try:
        properties.remove_filter(0)  # all of them
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_INCR)
        for number, flags, values, _ in pipeline:
            # Bitshuffle puts three values of its own before those that it is given.
            properties.set_filter(number, flags, values[3:] if number == _BITSHUFFLE else values)
        with h5py.File(image, "w") as file:
            space, kind = h5py.h5s.create_simple(stored.array.chunks), original.get_type().copy()
            made = h5py.h5d.create(file.id, TEMPLATE_NAME.encode(), kind, space, properties)
            actual = _pipeline(made)
    except (OSError, RuntimeError, ValueError):
        return None
    for (number, _, old, _), (_, _, new, _) in zip(pipeline, actual, strict=True):
        versions = 2 if number >= 256 and len(old) > 2 else 0  # plugins store their version first
        if old[versions:] != new[versions:]:
            return None
    return image.getvalue()


def lists_chunks_correctly(array: Any) -> bool:
    """Whether `chunk_iter` is known to give each chunk's true coordinates."""
    index = _call_hdf5("H5Dget_chunk_index_type", array.id)
    if index != _EXTENSIBLE_ARRAY:
        return index in (_BTREE, _SINGLE, _IMPLICIT, _FIXED_ARRAY, _BTREE_2)
    # This index numbers chunks with the unlimited axis first, but the library lists them as if the
    # axes were in order. The two agree only if each earlier axis has room for just one chunk.
    earlier = array.maxshape[: array.maxshape.index(None)]
    return all(most <= side for most, side in zip(earlier, array.chunks, strict=False))


def has_unfiltered_edges(array: Any) -> bool | None:
    """Whether chunks that reach beyond the array skip all filters. None if that is not known."""
    properties = array.id.get_create_plist()
    if not properties.get_nfilters() or not any(map(math.fmod, array.shape, array.chunks)):
        return False
    options = _call_hdf5("H5Pget_chunk_opts", properties)
    return {0: False, _DONT_FILTER_PARTIAL_CHUNKS: True, None: None}.get(options)


@functools.cache
def _library() -> ctypes.CDLL:
    """Load one of h5py's modules, through which the HDF5 that it links to can be called."""
    return ctypes.PyDLL(import_h5py().h5d.__file__)


def _call_hdf5(function: str, identifier: Any) -> int | None:
    """Call what h5py does not wrap. Return the number that it writes out, or None on failure."""
    answer = ctypes.c_int()
    try:
        call, lock = getattr(_library(), function), import_h5py()._objects.phil
    except (AttributeError, OSError):
        return None
    with lock:  # HDF5 is not thread-safe
        status = call(ctypes.c_int64(identifier.id), ctypes.byref(answer))
    return answer.value if status >= 0 else None
