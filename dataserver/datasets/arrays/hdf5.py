"""The arrays of an HDF5 file. h5py finds where their bytes are, and is not needed after that."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dataserver.codecs.chunk_filters import import_h5py
from dataserver.datasets.arrays.hdf5_chunks import chunk_piece
from dataserver.datasets.arrays.stored import MemoryArray, Piece, StoredArray, flaw_of
from dataserver.sources.base import Progress
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import Extents
from dataserver.sources.remote.array_file import bytes_of, is_remote, stamp_of
from dataserver_client.common.schema import Column
from dataserver_client.errors import DataServerError, DatasetError

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_OBJECTS = 10_000
_MAX_NESTING = 8


def is_hdf5(path: Path) -> bool:
    """The signature is at the start, or after a user block of 512 bytes times a power of two."""
    if not path.is_file():
        return False
    if is_remote(path):  # All places are fetched at once, and nothing between them.
        stamp, width = stamp_of(path), len(_SIGNATURE)
        places = np.append(0, 512 << np.arange(40))
        places = places[places + width <= stamp.size]
        heads = bytes_of([stamp]).read(places, np.full(len(places), width))
        return any(head.tobytes() == _SIGNATURE for head in heads.reshape(-1, width))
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
    """An open HDF5 file, and the search for its arrays."""

    def __init__(self, h5py: Any, path: Path, progress: Progress, stack: ExitStack) -> None:
        self.h5py, self.path, self.progress, self._stack = h5py, path, progress, stack
        self.stamp = stamp_of(path)
        if is_remote(path):
            self.root = stack.enter_context(h5py.File(stack.enter_context(path.open("rb")), "r"))
            if name := self.root.visititems_links(self._name_if_external):
                raise self.needs_other_files(name)
            return
        try:
            self.root = stack.enter_context(h5py.File(path, "r", locking=False))
        except OSError as error:
            if "locking" not in str(error):
                raise
            self.root = stack.enter_context(h5py.File(path, "r"))  # match this process's locking

    def _name_if_external(self, name: str, link: Any) -> str | None:
        return name if isinstance(link, self.h5py.ExternalLink) else None

    def needs_other_files(self, name: str) -> DatasetError:
        return DatasetError(
            f"{name} in {self.path} lies in another file, and a remote HDF5 file must be complete "
            "in itself. Copy the files to a local disk"
        )

    def open_other(self, path: Path) -> "Hdf5File":
        """Open another file, which is closed together with this one."""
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

    def arrays(self, wanted: Iterable[str] = (), strict: bool = True) -> dict[str, StoredArray]:
        """Find each array once, through links too. Unless `strict`, skip what cannot be reached."""
        arrays: dict[str, StoredArray] = {}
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


class Hdf5Array(StoredArray):
    """One HDF5 array. It is read in place where possible, and otherwise copied to the cache."""

    def __init__(self, file: Hdf5File, array: Any, nesting: int = 0) -> None:
        self.file, self.array, self._nesting = file, array, nesting
        self.progress = file.progress
        self.real_path = file.path
        if not is_remote(file.path):  # Links cross files.
            self.real_path = Path(os.fsdecode(array.file.filename)).absolute()
        self.label = f"{array.name} in {self.real_path}"
        self.stamps = (
            [file.stamp] if self.real_path == file.path else [FileStamp(self.real_path), file.stamp]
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
            if is_remote(self.real_path) and (self.array.external or self.array.is_virtual):
                raise self.file.needs_other_files(self.array.name)
            sources = [
                (mapping, Hdf5Array(file, array, self._nesting + 1))
                for mapping, file, array in _virtual_sources(self)
            ]
            for _, source in sources:
                source.sources()
                self.stamps = [*self.stamps, *source.stamps]
            raw_files = [Path(name).absolute() for name, _, _ in self.array.external or ()]
            self.stamps = [*self.stamps, *map(FileStamp, raw_files)]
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
            return MemoryArray(self.load(), self.stamps).pieces(axis)
        in_place = _stacked(self, axis) if self.sources() else self._in_place(axis)
        return in_place or self._copied(self.array.name, axis, self, self.progress)

    def __getitem__(self, index: Any) -> Any:
        with _reading(self.label):
            return self.array[index]

    def _in_place(self, axis: int) -> list[Piece]:
        array, store = self.array, bytes_of(self.stamps)
        if array.id.get_type() != self.file.h5py.h5t.py_create(self.dtype, logical=True):
            return []  # such as 12-bit integers: the stored bytes are not NumPy's
        if array.chunks:
            piece = chunk_piece(self, store, axis)
            return [piece] if piece else []
        offset = array.id.get_offset()
        if offset is None or array.id.get_storage_size() != self.nbytes or array.external:
            return []
        if offset + self.nbytes > self.stamps[0].size:
            raise DatasetError(f"{self.label} is cut short; copy the file again")
        if math.prod(self.shape[:axis]) > 1:
            return []
        return self._rows(axis, partial(Extents.even, store, offset))


def _virtual_sources(stored: Hdf5Array) -> Iterator[tuple[Any, Hdf5File, Any]]:
    """Yield each mapping of a virtual array with its file and array, searching as HDF5 does."""
    files: dict[Path, Hdf5File] = {}
    for mapping in stored.array.virtual_sources() if stored.array.is_virtual else ():
        name, folder = Path(mapping.file_name), stored.real_path.parent
        places = [folder / name, folder / name.name, name.absolute()]
        path = stored.real_path if name == Path() else next(filter(Path.is_file, places), None)
        if path is not None and path not in files:
            files[path] = stored.file.open_other(path)
        source = files[path].find(mapping.dset_name) if path else None
        if path is None or source is None:
            raise DatasetError(
                f"{stored.label} is a virtual array, and its part {mapping.file_name}:"
                f"{mapping.dset_name} cannot be found, so it would read as zeros. "
                f"Put that file in {folder}"
            )
        box = _box(mapping.src_space, source.shape)
        wanted = mapping.vspace.get_select_npoints() if _box(mapping.vspace, stored.shape) else 0
        if box and (
            len(box) != len(source.shape)
            or any(span.stop > side for span, side in zip(box, source.shape, strict=False))
            or math.prod(map(len, box)) < wanted
        ):
            raise DatasetError(
                f"{stored.label} is a virtual array that takes more from {source.label} than its "
                f"{source.shape}. Check that that file was written to its end"
            )
        yield mapping, files[path], source.array


def _box(space: Any, shape: tuple[int, ...]) -> list[range] | None:
    """What a selection spans along each axis, if it is one solid box."""
    import h5py

    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return [range(side) for side in shape]
    try:
        box = [range(low, high + 1) for low, high in zip(*space.get_select_bounds(), strict=True)]
        return box if math.prod(map(len, box)) == space.get_select_npoints() else None
    except (RuntimeError, ValueError, TypeError, OverflowError):  # empty, or without an end
        return None


def _stacked(stored: Hdf5Array, axis: int) -> list[Piece]:
    """Return the sources' own pieces if they hold whole records with no gap, or else nothing."""
    runs = []
    for mapping, source in stored.sources():
        into, origin = _box(mapping.vspace, stored.shape), _box(mapping.src_space, source.shape)
        if not into or not origin or list(map(len, into)) != list(map(len, origin)):
            return []
        shape = tuple(len(span) for number, span in enumerate(into) if number != axis)
        if not shape == stored.record_shape(axis) == source.record_shape(axis):
            return []
        if source.dtype != stored.dtype or source.sources():
            return []
        runs.append((into[axis], origin[axis].start, source))
    runs.sort(key=lambda run: run[0].start)
    edges = [0, *(edge for span, _, _ in runs for edge in (span.start, span.stop))]
    if edges[::2] != [*edges[1::2], stored.shape[axis]]:
        return []
    whole_pieces: dict[str, Piece] = {}
    for _, _, source in runs:
        if source.label not in whole_pieces:
            source.stamps = [*source.stamps, stored.stamps[0]]
            (whole_pieces[source.label],) = source.pieces(axis)
    return [replace(whole_pieces[x.label], first=first, count=len(span)) for span, first, x in runs]
