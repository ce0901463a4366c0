"""Undoes the filters that HDF5 applied to a chunk."""

import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from dataserver_client.common.schema import Bytes
from dataserver_client.errors import BadRecordError

DEFLATE, SHUFFLE, FLETCHER32 = DIRECT = (1, 2, 3)
TEMPLATE_NAME = "chunk"

# (stored bytes, a bit for each filter that was skipped for this chunk) -> the chunk's bytes
Unpack: TypeAlias = Callable[[Bytes, int], Bytes]


def import_h5py() -> Any:
    """h5py, with every filter that is installed."""
    import h5py

    with suppress(ImportError):
        import hdf5plugin  # noqa: F401
    return h5py


@dataclass(frozen=True)
class Filters:
    numbers: tuple[int, ...]  # in the order that they were applied
    itemsize: int
    chunk_bytes: int
    # For filters that are not DIRECT, HDF5 itself unpacks a chunk that is written into this file.
    template: bytes | None = None

    @contextmanager
    def unpacking(self) -> Iterator[Unpack]:
        if self.template is None:
            yield self._directly
            return
        template = self.template
        with ExitStack() as stack:
            # HDF5 keeps a chunk's old skipped filters when it is overwritten by one of equal size,
            # so each set of skipped filters has a file of its own.
            @cache
            def file_for(skipped: int) -> Any:
                file = import_h5py().File(io.BytesIO(template), "r+", rdcc_nbytes=0)
                return stack.enter_context(file)

            yield lambda data, skipped: _through_library(file_for(skipped), data, skipped)

    def _directly(self, data: Bytes, skipped: int) -> Bytes:
        for place, number in reversed(list(enumerate(self.numbers))):
            if skipped >> place & 1:
                continue
            if number == DEFLATE:
                data = _inflated(data, 2 * self.chunk_bytes + 1024)
            elif number == SHUFFLE:
                data = _unshuffled(data, self.itemsize)
            else:
                data = _verified(data)
        return self.whole(data)

    def whole(self, data: Bytes) -> Bytes:
        """Return unfiltered bytes, after checking that they are as many as a chunk has."""
        if len(data) != self.chunk_bytes:
            raise _damaged(f"it holds {len(data):,} bytes, not {self.chunk_bytes:,}")
        return data


def _damaged(reason: object) -> BadRecordError:
    return BadRecordError(f"its HDF5 chunk is damaged: {reason}")


def _inflated(data: Bytes, most: int) -> Bytes:
    inflater = zlib.decompressobj()
    try:
        content = inflater.decompress(data.data, most)
    except zlib.error as error:
        raise _damaged(error) from None
    if not inflater.eof:
        raise _damaged("the compressed data does not end where it should")
    return np.frombuffer(content, np.uint8)


def _unshuffled(data: Bytes, itemsize: int) -> Bytes:
    if itemsize == 1:
        return data
    count = len(data) // itemsize
    whole, result = count * itemsize, np.empty_like(data)
    for byte in range(itemsize):  # far quicker than one transposed copy
        result[byte:whole:itemsize] = data[byte * count : (byte + 1) * count]
    result[whole:] = data[whole:]
    return result


def _verified(data: Bytes) -> Bytes:
    """Check and remove the Fletcher checksum, which sums big-endian words modulo 65,535."""
    if len(data) < 4:
        raise _damaged("it is too short for its checksum")
    content, modulus = data[:-4], 0xFFFF
    words = np.zeros(-(-len(content) // 2), ">u2")
    words.view(np.uint8)[: len(content)] = content
    running = np.cumsum(words, dtype=np.uint64) % np.uint64(modulus)
    sums = [int(running[-1:].sum()), int(running.sum()) % modulus]
    # HDF5 before 1.6.3 wrote each half with its bytes swapped.
    if not any((data[-4:].copy().view(half) % modulus).tolist() == sums for half in ("<u2", ">u2")):
        raise _damaged("its checksum is wrong")
    return content


def _through_library(file: Any, data: Bytes, skipped: int) -> Bytes:
    try:
        array = file[TEMPLATE_NAME]
        array.id.write_direct_chunk((0,) * array.ndim, data.tobytes(), skipped)
        array.id.close()  # an open array remembers the last chunk's skipped filters
        content: Bytes = file[TEMPLATE_NAME][()].reshape(-1).view(np.uint8)
    except (OSError, RuntimeError, ValueError) as error:
        raise _damaged(error) from None
    return content
