"""The arrays of an HDF5 file. h5py finds where their bytes are, and is not needed after that."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dataserver.codecs.chunk_filters import import_h5py
from dataserver.datasets.arrays import hdf5_virtual
from dataserver.datasets.arrays.hdf5_chunks import chunk_piece
from dataserver.datasets.arrays.stored import InMemory, Piece, Stored, flaw_of
from dataserver.sources.base import Progress
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import Extents, FileStore
from dataserver_client.common.schema import Column
from dataserver_client.errors import DataServerError, DatasetError

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_OBJECTS = 10_000
_MAX_NESTING = 8


def is_hdf5(path: Path) -> bool:
    """The signature is at the start, or after a user block of 512 bytes times a power of two."""
    if not path.is_file():
        return False
    with path.open("rb", buffering=0) as file:
        offset = 0
        while head := os.pread(file.fileno(), len(_SIGNATURE), offset):
            if head == _SIGNATURE:
                return True
            offset = offset * 2 or 512
    return False


@contextmanager
def hdf5_file(path: Path, progress: Progress) -> Iterator["Hdf5File"]:
    try:
        h5py = import_h5py()
    except ImportError:
        raise DatasetError(
            f"{path} is an HDF5 file, which needs h5py: pip install 'dataserver[hdf5]'"
        ) from None
    with _reading(path), ExitStack() as stack:
        yield Hdf5File(h5py, path, progress, stack)


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except DataServerError:
        raise
    except (OSError, KeyError, OverflowError, RuntimeError, ValueError) as error:
        if isinstance(error, PermissionError | FileNotFoundError):
            raise
        raise DatasetError(
            f"{what} is damaged, cut short or still being written; HDF5 says: {error}"
        ) from None


class Hdf5File:
    def __init__(self, h5py: Any, path: Path, progress: Progress, stack: ExitStack) -> None:
        self.h5py, self.path, self.progress, self._stack = h5py, path, progress, stack
        self.watch = FileStamp(path)
        try:
            self.root = stack.enter_context(h5py.File(path, "r", locking=False))
        except OSError as error:
            if "locking" not in str(error):
                raise
            self.root = stack.enter_context(h5py.File(path, "r"))  # as this process has it already

    def beside(self, path: Path) -> "Hdf5File":
        """Another file, open for as long as this one."""
        return Hdf5File(self.h5py, path, self.progress, self._stack)

    def find(self, name: str) -> "Hdf5Array | None":
        """The array of this name, if any. A link that leads nowhere is an error."""
        found, parts = self.root, [part for part in name.split("/") if part]
        for part in parts:
            if not isinstance(found, self.h5py.Group) or found.get(part, getlink=True) is None:
                return None
            found = self._follow(found, part)
        return Hdf5Array(self, found) if isinstance(found, self.h5py.Dataset) else None

    def _follow(self, group: Any, name: str) -> Any:
        try:
            return group[name]
        except (KeyError, RuntimeError):
            link = group.get(name, getlink=True)
            if not hasattr(link, "path"):
                raise
        raise DatasetError(
            f"{group.name.rstrip('/')}/{name} in {self.path} is a link to "
            f"{getattr(link, 'filename', '')}:{link.path}, which cannot be found. "
            "Put that in place, or name other arrays with `select`"
        )

    def arrays(self, wanted: Iterable[str] = (), strict: bool = True) -> dict[str, Stored]:
        """Every array once, through links too. Unless `strict`, as many as can be found."""
        arrays: dict[str, Stored] = {}
        seen = {self.root["/"]}
        for name in wanted:
            if array := self.find(name):
                arrays[name] = array
                seen.add(array.array)
        groups = [("", self.root)]
        for prefix, group in groups:
            for name in group:
                try:
                    if len(seen) > _MAX_OBJECTS:
                        raise DatasetError(
                            f"{self.path} holds over {_MAX_OBJECTS:,} arrays and groups. Name the "
                            "fields with `select`; if each is one record, use a Python dataset"
                        )
                    found = self._follow(group, name)
                except DatasetError:
                    if strict:
                        raise
                    continue
                if found not in seen and isinstance(found, self.h5py.Group):
                    groups.append((f"{prefix}{name}/", found))
                elif found not in seen and isinstance(found, self.h5py.Dataset):
                    arrays[f"{prefix}{name}"] = Hdf5Array(self, found)
                seen.add(found)
        return arrays


class Hdf5Array(Stored):
    def __init__(self, file: Hdf5File, array: Any, nesting: int = 0) -> None:
        self.file, self.array, self._nesting = file, array, nesting
        self.home = Path(os.fsdecode(array.file.filename)).absolute()  # a link may lead elsewhere
        self.label = f"{array.name} in {self.home}"
        self.watches = (
            [file.watch] if self.home == file.path else [FileStamp(self.home), file.watch]
        )
        self._sources: list[tuple[Any, Hdf5Array]] | None = None
        self.shape = array.shape or ()
        try:
            self.dtype = array.dtype
        except (TypeError, ValueError):
            self.dtype = np.dtype("V1")
        if array.shape is None:
            self.flaw = "has no values"
        elif self.dtype.kind != "O":
            self.flaw = flaw_of(self.dtype)
        elif not file.h5py.check_string_dtype(self.dtype) or len(self.shape) > 1:
            self.flaw = "holds rows of varying length or references; serve it by a Python dataset"

    def sources(self) -> "list[tuple[Any, Hdf5Array]]":
        """The arrays that a virtual one is made of. HDF5 would read a missing one as zeros."""
        if self._sources is None:
            if self._nesting > _MAX_NESTING:
                raise DatasetError(f"{self.label} is a virtual array that is made of itself")
            sources = [
                (mapping, Hdf5Array(file, array, self._nesting + 1))
                for mapping, file, array in hdf5_virtual.sources_of(self)
            ]
            for _, source in sources:
                source.sources()
                self.watches = [*self.watches, *source.watches]
            raw_files = [Path(name).absolute() for name, _, _ in self.array.external or ()]
            self.watches = [*self.watches, *map(FileStamp, raw_files)]
            self._sources = sources
        return self._sources

    def load(self) -> Column:
        self.sources()
        with _reading(self.label):
            if self.dtype.kind != "O":
                return np.asarray(self.array[()], self.dtype)
            texts: Column = self.array.asstr("utf-8", "backslashreplace")[()]
            return list(texts) if self.shape else np.array(texts)

    def pieces(self, axis: int) -> list[Piece]:
        if self.dtype.kind == "O" or not self.nbytes:
            return InMemory(self.load(), self.watches).pieces(axis)
        in_place = hdf5_virtual.stacked(self, axis) if self.sources() else self._in_place(axis)
        return in_place or self._copied(self.array.name, axis, self, self.file.progress)

    def __getitem__(self, index: Any) -> Any:
        with _reading(self.label):
            return self.array[index]

    def _in_place(self, axis: int) -> list[Piece]:
        array, store = self.array, FileStore(self.watches)
        if array.id.get_type() != self.file.h5py.h5t.py_create(self.dtype, logical=True):
            return []  # such as 12-bit integers: the stored bytes are not NumPy's
        if array.chunks:
            piece = chunk_piece(self, store, axis)
            return [piece] if piece else []
        offset = array.id.get_offset()
        if offset is None or array.id.get_storage_size() != self.nbytes or array.external:
            return []
        if offset + self.nbytes > self.watches[0].size:
            raise DatasetError(f"{self.label} is cut short; copy the file again")
        if math.prod(self.shape[:axis]) > 1:
            return []
        return self._rows(axis, partial(Extents.even, store, offset))
