"""The arrays of an HDF5 file. h5py finds where their bytes are, and is not needed after that."""

import io
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dataserver.codecs.arrays import Rows
from dataserver.codecs.chunk_filters import import_h5py
from dataserver.datasets.arrays.hdf5_chunks import chunk_piece
from dataserver.datasets.arrays.hdf5_rows import varying_rows
from dataserver.datasets.arrays.matlab import as_complex, cell_array, complex_dtype, is_internal
from dataserver.datasets.arrays.stored import MemoryArray, Piece, StoredArray, flaw_of
from dataserver.sources.base import Progress
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import Extents
from dataserver.sources.remote.array_file import bytes_of, is_remote, stamp_of
from dataserver_client.common.schema import Column
from dataserver_client.common.text_files import TextEncoding
from dataserver_client.errors import DataServerError, DatasetError

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_ARRAYS = 10_000
_MAX_NESTING = 8

_Identity: TypeAlias = tuple[object, object]  # the numbers of a file and of an object in it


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
def hdf5_file(
    path: Path, progress: Progress, stamp: FileStamp | None = None, encoding: str | None = None
) -> Iterator["Hdf5File"]:
    try:
        h5py = import_h5py()
    except ImportError:
        raise DatasetError(
            f"{path} is an HDF5 file, which needs h5py. Install the extra `hdf5`, as in "
            "`pip install '.[hdf5]'` in dataserver's folder"
        ) from None
    with _reading(path), ExitStack() as stack:
        file = Hdf5File(h5py, path, progress, stack, stamp)
        file.encoding = encoding
        yield file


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

    encoding: str | None = None  # of its strings, if the user gave it

    def __init__(
        self,
        h5py: Any,
        path: Path,
        progress: Progress,
        stack: ExitStack,
        stamp: FileStamp | None = None,
    ) -> None:
        self.h5py, self.path, self.progress, self._stack = h5py, path, progress, stack
        self.stamp = stamp or stamp_of(path)
        self.warnings: list[str] = []
        self._stored_names: dict[str, bytes] = {}
        self._linked: dict[str, Any] = {}
        self._holders: dict[bytes, tuple[Path, list[FileStamp]]] = {}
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

    def holder_of(self, array: Any) -> tuple[Path, list[FileStamp]]:
        """Return the file that really holds an array, and the stamps of it and of this file."""
        name = self.h5py.h5f.get_name(array.id)
        if name not in self._holders:
            path = Path(os.fsdecode(name)).absolute()
            others = [] if path == self.path else [FileStamp(path)]
            self._holders[name] = path, [*others, self.stamp]
        return self._holders[name]

    def plain_array(self, name: str) -> "Hdf5Array | None":
        """The array of this name, if any. A link that leads nowhere is an error."""
        found = self._object(name)
        return Hdf5Array(self, found) if isinstance(found, self.h5py.Dataset) else None

    def find(self, name: str) -> StoredArray | None:
        """Like `plain_array`, but rows of varying length and MATLAB's cells can be served."""
        array = self.plain_array(name)
        return array and self._servable(array)

    def _servable(self, array: "Hdf5Array") -> StoredArray:
        if array.dtype.kind != "O" or array.array.shape is None:
            return array
        return varying_rows(array) or cell_array(array.array, partial(Hdf5Array, self)) or array

    def _object(self, name: str) -> Any:
        found = self.root
        parts = [self._stored_names.get(x) or x.encode("utf-8", "replace") for x in name.split("/")]
        with suppress(KeyError, RuntimeError, ValueError):
            return found[b"/".join(parts) or b"/"]
        for part in filter(None, parts):  # Tell a missing name from a link that leads nowhere.
            if not isinstance(found, self.h5py.Group) or not found.id.links.exists(part):
                return None
            found = self._follow(found, part)
        return found

    def _follow(self, group: Any, raw: bytes) -> Any:
        try:
            return group[raw]
        except (KeyError, RuntimeError):
            name = raw.decode("utf-8", "backslashreplace")
            link = group.get(raw, getlink=True)
            if not hasattr(link, "path"):
                raise
        raise DatasetError(
            f"{group.name.rstrip('/')}/{name} in {self.path} is a link to "
            f"{getattr(link, 'filename', '')}:{link.path}, which cannot be found. "
            "Put that in place, or name other arrays with `select`"
        )

    def _walk(self) -> Iterator[tuple[str, _Identity | DatasetError]]:
        """Yield each array's name and identity, or the error of a link that leads nowhere.

        Arrays are not opened, since a file may hold one for each of many thousand records.
        """
        groups, seen = [("", self.root)], {self._identity(self.root.id)}
        for prefix, group in groups:
            for raw, text in self._names_in(group):
                name = prefix + text
                try:
                    if group.id.links.get_info(raw).type != self.h5py.h5l.TYPE_HARD:
                        # A linked file keeps its identity only while it is open.
                        self._linked[name] = self._follow(group, raw)
                except DatasetError as error:
                    yield name, error
                    continue
                found = self.h5py.h5g.get_objinfo(group.id, raw)
                identity = found.fileno, found.objno
                if found.type == self.h5py.h5g.DATASET:
                    yield name, identity
                elif found.type == self.h5py.h5g.GROUP and identity not in seen:
                    seen.add(identity)
                    groups.append((f"{name}/", group[raw]))

    def _names_in(self, group: Any) -> Iterable[tuple[bytes, str]]:
        """Return each name in a group as it is stored and as text."""
        stored = list(group.id)
        sets = {group.id.links.get_info(raw).cset for raw in stored if not raw.isascii()}
        declared = "ascii" if self.h5py.h5t.CSET_ASCII in sets else "utf-8"
        texts = self.texts(stored, declared, str(self.path))
        pairs = list(zip(stored, texts, strict=True))
        self._stored_names |= {text: raw for raw, text in pairs if not raw.isascii()}
        return pairs

    def _identity(self, opened: Any) -> _Identity:
        found = self.h5py.h5g.get_objinfo(opened)
        return found.fileno, found.objno

    @cached_property
    def _contents(self) -> dict[str, _Identity | DatasetError]:
        found: dict[str, _Identity | DatasetError] = {}
        for name, identity in self._walk():
            found[name] = identity
            if not len(found) % 1000:
                self.progress("listing arrays", len(found), None)
        return found

    @cached_property
    def names(self) -> list[str]:
        return [name for name, x in self._contents.items() if not isinstance(x, DatasetError)]

    @cached_property
    def broken_links(self) -> dict[str, DatasetError]:
        return {name: x for name, x in self._contents.items() if isinstance(x, DatasetError)}

    def arrays(self, wanted: Iterable[str] = (), strict: bool = True) -> dict[str, StoredArray]:
        """Find each array once, through links too. Unless `strict`, skip what cannot be reached."""
        named = {name: array for name in wanted if (array := self.plain_array(name))}
        arrays = {name: self._servable(array) for name, array in named.items()}
        seen = {self._identity(array.array.id) for array in named.values()}
        for name, identity in self._contents.items():
            if isinstance(identity, DatasetError):
                if strict:
                    raise identity
            elif len(seen) >= _MAX_ARRAYS:
                if strict and not is_internal(name):
                    raise DatasetError(
                        f"{self.path} holds over {_MAX_ARRAYS:,} arrays. Name the fields with "
                        '`select`. If each array is one record, set axis="new"'
                    )
            elif identity not in seen and (found := self.find(name)):
                seen.add(identity)
                arrays[name] = found
        return arrays

    def attribute_names(self, name: str) -> list[str]:
        found = self._object(name)
        return [] if found is None else [x for x in found.attrs if isinstance(x, str)]

    def attribute(self, name: str, attribute: str) -> StoredArray | None:
        found = self._object(name)
        if found is None or (value := found.attrs.get(attribute)) is None:
            return None
        values = np.asarray(value)
        if values.dtype.kind == "O" and all(isinstance(item, str) for item in values.flat):
            values = values.astype(str)
        return MemoryArray(values, [self.stamp])

    def texts(self, strings: list[bytes], declared: str, label: str) -> list[str]:
        """Decode strings. HDF5 declares them UTF-8 or ASCII, and writers put anything in ASCII."""
        name = self.encoding or "utf-8"
        if not self.encoding and declared == "ascii" and not all(map(bytes.isascii, strings)):
            found = TextEncoding.of(io.BytesIO(b"\n".join(strings)))
            name = found.name
            self.warnings += found.warnings(label)
        return [string.decode(name, "backslashreplace") for string in strings]


class Hdf5Array(StoredArray):
    """One HDF5 array. It is read in place where possible, and otherwise copied to the cache."""

    def __init__(self, file: Hdf5File, array: Any, nesting: int = 0) -> None:
        self.file, self.array, self._nesting = file, array, nesting
        self.progress = file.progress
        self.real_path, self.stamps = file.path, [file.stamp]
        if not is_remote(file.path):  # Links cross files.
            self.real_path, self.stamps = file.holder_of(array)
        self._sources: list[tuple[Any, Hdf5Array]] | None = None
        self.shape, self._is_widened = array.shape or (), False
        try:
            self.dtype = array.dtype
        except (TypeError, ValueError):
            self.dtype, self.flaw = np.dtype("V1"), "has a type that h5py cannot read"
            return
        if array.shape is None:
            self.flaw = "has no values"
        elif pairs := complex_dtype(self.dtype):
            self._is_widened = pairs.itemsize != self.dtype.itemsize
            self.dtype, self.is_optional = pairs, True
        elif self.dtype.kind == "V" and not self.dtype.names and not self.dtype.shape:
            self.is_optional = True  # Opaque values are served as bytes.
        elif self.dtype.kind != "O":
            self.flaw = flaw_of(self.dtype)
        elif not file.h5py.check_string_dtype(self.dtype) or len(self.shape) > 1:
            self.flaw = "holds references or nested rows; serve it by a Python dataset"

    @property
    def label(self) -> str:
        return f"{self.array.name} in {self.real_path}"

    @property
    def is_matlab(self) -> bool:
        return "MATLAB_class" in self.array.attrs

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
        if self._is_widened:
            return np.asarray(self[()])
        with _reading(self.label):
            if self.dtype.kind != "O":
                return np.asarray(self.array[()], self.array.dtype).view(self.dtype)
            strings = list(self.array[()]) if self.shape else [self.array[()]]
            declared = self.file.h5py.check_string_dtype(self.dtype).encoding
            texts = self.file.texts(strings, declared, self.label)
            return texts if self.shape else np.array(texts[0])

    def pieces(self, axis: int) -> list[Piece]:
        if self.dtype.kind == "O" or not self.nbytes:
            return MemoryArray(self.load(), self.stamps).pieces(axis)
        in_place = _stacked(self, axis) if self.sources() else self._in_place(axis)
        return in_place or self._copied(self.array.name, axis, self, self.progress)

    def whole_piece(self, compare: bool) -> Piece:
        if self.dtype.kind != "O" and self.nbytes and not self.sources():
            for piece in self._in_place(None, compare):
                return piece
        return super().whole_piece(compare)

    def __getitem__(self, index: Any) -> Any:
        with _reading(self.label):
            values = self.array[index]
        return as_complex(np.asarray(values), self.dtype) if self._is_widened else values

    def _in_place(self, axis: int | None, compare: bool = True) -> list[Piece]:
        """Locate the records. With no axis, the whole array is one."""
        array, store = self.array, bytes_of(self.stamps)
        usual = self.file.h5py.h5t.py_create(array.dtype, logical=True)
        if self._is_widened or (array.id.get_type() != usual and self.dtype.kind != "V"):
            return []  # such as 12-bit integers: the stored bytes are not NumPy's
        if array.chunks:
            piece = chunk_piece(self, store, axis, compare)
            return [piece] if piece else []
        offset = array.id.get_offset()
        if offset is None or array.id.get_storage_size() != self.nbytes or array.external:
            return []
        if offset + self.nbytes > self.stamps[0].size:
            raise DatasetError(f"{self.label} is cut short; copy the file again")
        if axis is None:
            extents = Extents.even(store, offset, self.nbytes, 1)
            return [Piece(Rows(self.dtype, self.shape), extents, 1)]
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
        source = files[path].plain_array(mapping.dset_name) if path else None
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
