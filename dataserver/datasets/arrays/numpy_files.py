"""NumPy's .npy and .npz files, bare or wrapped in bzip2, gzip or xz."""

import importlib
import io
import math
import os
import struct
import tokenize
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dataserver.codecs.arrays import NpyRecords, Rows
from dataserver.datasets.arrays.stored import BLOCK_BYTES, Piece, StoredArray, flaw_of
from dataserver.sources.base import Progress
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import ByteStore, CopyStore, Extents
from dataserver.sources.remote.array_file import bytes_of, is_remote, stamp_of
from dataserver.sources.unpack_cache import unpacked
from dataserver_client.common.schema import Array
from dataserver_client.errors import DataServerError, DatasetError

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

_WRAPPERS = {b"BZh": "bz2", b"\x1f\x8b\x08": "gzip", b"\xfd7z": "lzma"}
_ZIP_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of name and extras
_HEAD_BYTES = 512

_Open: TypeAlias = Callable[[], IO[bytes]]


def kind_of(path: Path) -> str | None:
    """Return "npy" or "npz" according to the file's first bytes, or None for any other file."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if wrapper := _WRAPPERS.get(head[:3]):
        with suppress(DatasetError), _reading(path), _unwrap(wrapper, path) as file:
            head = file.read(_HEAD_BYTES)
        if head[:3] in _WRAPPERS:  # too damaged to tell
            return next((x[1:] for x in path.suffixes if x in (".npy", ".npz")), None)
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith(b"PK\x03\x04") and len(head) > _ZIP_HEADER.size:
        name = head[_ZIP_HEADER.size :][: _ZIP_HEADER.unpack_from(head)[1]]
        return "npz" if name.endswith(b".npy") or ".npz" in path.suffixes else None
    return None


@contextmanager
def numpy_file(
    path: Path, progress: Progress, stamp: FileStamp | None = None
) -> Iterator["NumpyFile"]:
    """Open a file. The array of a .npy file is called `data`."""
    import zipfile

    store: ByteStore = bytes_of([stamp or stamp_of(path)])
    with path.open("rb") as file:
        wrapper = _WRAPPERS.get(file.read(3))
    if wrapper:
        blocks = partial(_blocks, partial(_unwrap, wrapper, path), path)
        store = unpacked(store.stamps, "", blocks, progress)
    with _file_of(store) as file:
        if file.read(2) != b"PK":
            size = file.seek(0, os.SEEK_END)
            array = _Npy("data", partial(_file_of, store), size, store, 0, progress)
            yield NumpyFile({"data": array})
            return
        with _reading(path):
            archive = zipfile.ZipFile(file)
            arrays: dict[str, StoredArray] = {
                member.filename.removesuffix(".npy"): _member(archive, member, store, progress)
                for member in archive.infolist()
                if member.filename.endswith(".npy")
            }
        yield NumpyFile(arrays)


class NumpyFile:
    """The arrays of an open .npy or .npz file, which has no links and no attributes."""

    def __init__(self, arrays: dict[str, StoredArray]) -> None:
        self._arrays, self.names = arrays, list(arrays)
        self.warnings: list[str] = []
        self.broken_links: dict[str, DatasetError] = {}

    def find(self, name: str) -> StoredArray | None:
        return self._arrays.get(name)

    def arrays(self, wanted: Iterable[str] = (), strict: bool = True) -> dict[str, StoredArray]:
        return dict(self._arrays)

    def attribute_names(self, name: str) -> list[str]:
        return []

    def attribute(self, name: str, attribute: str) -> None:
        return None


def _unwrap(wrapper: str, path: Path) -> IO[bytes]:
    packed = path.open("rb") if is_remote(path) else path
    file: IO[bytes] = importlib.import_module(wrapper).open(packed, "rb")
    return file


def _file_of(store: ByteStore) -> IO[bytes]:
    if not isinstance(store, CopyStore):
        return store.stamps[0].path.open("rb")
    file = io.BufferedReader(io.FileIO(store.fd, closefd=False))
    file.seek(0)
    return file


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    import lzma
    import zipfile

    unpackers = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)
    try:
        yield
    except DataServerError:
        raise
    except (*unpackers, OSError, ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise DatasetError(f"{path} is damaged or cut short ({error}); copy it again") from None


def _blocks(open_file: _Open, path: Path) -> Iterator[bytes]:
    with _reading(path), open_file() as file:
        while block := file.read(BLOCK_BYTES):
            yield block


def _member(
    archive: "ZipFile", member: "ZipInfo", store: ByteStore, progress: Progress
) -> StoredArray:
    if member.flag_bits & 1:
        raise DatasetError(f"{store.stamps[0].path} is encrypted; unpack it first")
    header = store.read(np.array([member.header_offset]), np.array([_ZIP_HEADER.size]))
    start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(header.data)[1:])
    open_file, plain_start = partial(archive.open, member), None if member.compress_type else start
    array = _Npy(member.filename, open_file, member.file_size, store, plain_start, progress)
    if member.compress_type == zlib.DEFLATED:
        array.deflated = start, member.compress_size, member.CRC
    return array


class _Npy(StoredArray):
    """One .npy file or member. `start` is its offset in `store`, or None if it is compressed."""

    deflated: tuple[int, int, int] | None = None  # the compressed bytes' offset, size and CRC

    def __init__(
        self,
        name: str,
        open_file: _Open,
        size: int,
        store: ByteStore,
        start: int | None,
        progress: Progress,
    ) -> None:
        self._name, self._open, self._store, self._start = name, open_file, store, start
        self.stamps, self._progress = store.stamps, progress
        self._path = store.stamps[0].path
        with _reading(self._path), open_file() as file:
            npy: Any = np.lib.format
            is_first = npy.read_magic(file)[0] == 1
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            self.shape, fortran, self.dtype = read_header(file)
            self._header_bytes = file.tell()
        self._order: Any = "F" if fortran else "C"
        self.flaw = flaw_of(self.dtype)
        if min(self.shape, default=0) < 0 or (
            not self.flaw and size < self._header_bytes + self.nbytes
        ):
            raise DatasetError(
                f"{self._path} is cut short: {name} should be {self.dtype} {self.shape}, but has "
                f"only {size - self._header_bytes:,} bytes. Copy it again"
            )

    def load(self) -> Array:
        content = b"".join(_blocks(self._open, self._path))
        return np.ndarray(self.shape, self.dtype, content, self._header_bytes, order=self._order)

    def whole_piece(self, compare: bool) -> Piece:
        if self._start is not None and self._order == "C":
            extents = Extents.even(self._store, self._start + self._header_bytes, self.nbytes, 1)
            return Piece(Rows(self.dtype, self.shape), extents, 1)
        if self._start is None and self.deflated is None:
            return super().whole_piece(compare)
        start, size, crc = self.deflated or (self._start, self._header_bytes + self.nbytes, None)
        layout = NpyRecords(self.dtype, self.shape, self._order, self._header_bytes, crc)
        return Piece(layout, Extents.even(self._store, start or 0, size, 1), 1)

    def pieces(self, axis: int) -> list[Piece]:
        store, offset = self._store, (self._start or 0) + self._header_bytes
        if self._start is None:
            blocks = partial(_blocks, self._open, self._path)
            store = unpacked(self.stamps, self._name, blocks, self._progress)
        in_c_order = self._order == "C" or sum(side > 1 for side in self.shape) < 2
        if not self.nbytes or (in_c_order and math.prod(self.shape[:axis]) == 1):
            return self._rows(axis, partial(Extents.even, store, offset))
        if is_remote(self._path) and not isinstance(store, CopyStore):  # Only a copy can be mapped.
            blocks = partial(_blocks, partial(_file_of, store), self._path)
            store = unpacked(self.stamps, "", blocks, self._progress)
        with _file_of(store) as file:
            array = np.memmap(file, self.dtype, "r", offset, self.shape, self._order)
        return self._copied(self._name, axis, array, self._progress)
