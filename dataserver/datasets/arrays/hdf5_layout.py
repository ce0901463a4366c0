"""Two facts about an array's chunks that h5py does not tell, from the HDF5 that it has loaded."""

import ctypes
import functools
import math
from typing import Any

from dataserver.codecs.chunk_filters import import_h5py

# The kinds of chunk index, as H5D_chunk_index_t numbers them.
_BTREE, _SINGLE, _IMPLICIT, _FIXED_ARRAY, _EXTENSIBLE_ARRAY, _BTREE_2 = range(6)
_DONT_FILTER_PARTIAL_CHUNKS = 2


def lists_chunks_correctly(array: Any) -> bool:
    """Whether `chunk_iter` is known to give each chunk's true coordinates."""
    index = _ask("H5Dget_chunk_index_type", array.id)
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
    options = _ask("H5Pget_chunk_opts", properties)
    return {0: False, _DONT_FILTER_PARTIAL_CHUNKS: True, None: None}.get(options)


@functools.cache
def _library() -> ctypes.CDLL:
    """A name that is looked up in one of h5py's modules is found in the HDF5 that it links to."""
    return ctypes.PyDLL(import_h5py().h5d.__file__)


def _ask(function: str, identifier: Any) -> int | None:
    """The number that a C function writes to its second argument, or None if it fails."""
    answer = ctypes.c_int()
    try:
        call, lock = getattr(_library(), function), import_h5py()._objects.phil
    except (AttributeError, OSError):
        return None
    with lock:  # HDF5 is not thread-safe
        status = call(ctypes.c_int64(identifier.id), ctypes.byref(answer))
    return answer.value if status >= 0 else None
