"""Gathers where a dataset's fields lie, from one file or from many."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from dataserver.codecs.arrays import ArrayLayout, Chunks
from dataserver.datasets.arrays.field_selection import FieldSelection, listed
from dataserver.datasets.arrays.stored import ArrayFile, MemoryArray, Piece, StoredArray
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import CopyStore, Extents, MemoryStore
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Field
from dataserver_client.errors import DatasetError

_CONSTANT_BYTES = 64 << 20
# Small fields such as labels are kept in memory. Reading one value would cost a seek or a chunk.
_LOADED_RECORD_BYTES = 64
_LOADED_BYTES = 64 << 20
_MAX_WARNINGS = 16


class FieldTable:
    """Gathers where the fields are, from one file or from several in turn."""

    def __init__(self, files: int = 1) -> None:
        self._files = files
        self.pieces: dict[str, list[Piece]] = {}
        self.schema: dict[str, Field] = {}
        self.constants: dict[str, Any] = {}
        self.left_out: dict[str, str] = {}
        self.stamps: list[FileStamp] = []
        self.names: list[str] = []
        self.lengths: list[int] = []
        self.keys: list[str] = []  # each record's name, if each is a file, a group or an array
        self.classes: list[str] = []
        self.warnings: list[str] = []
        self.optional_constants: set[str] = set()  # These are no part of the fingerprint.
        self._unpacked: set[str] = set()
        self._axes: dict[str, int] = {}  # Numbers, vectors and pictures do not mix in a field.
        self._warned: set[str] = set()

    def add(self, choice: FieldSelection, where: str, file: ArrayFile | None = None) -> None:
        """Add a run of records. Call this while their file is open."""
        is_first, place = not self.names, where
        if choice.key and not where.endswith(choice.key):
            place = f"{choice.key} of {where}"
        if not is_first and bool(choice.key) != bool(self.keys):
            raise DatasetError(
                f"only one of {self.names[0]} and {where} seems to have an array for each record. "
                'Set axis="new" if both have, or else axis=0'
            )
        served = [name for name, field in self.schema.items() if not field.on_request]
        if not is_first and choice.fields.keys() != set(served):
            raise DatasetError(
                f"{place} has the fields {list(choice.fields)}, but {self.names[0]} has "
                f"{served}. Name those that all files have with `select`"
            )
        for name, (array, axis) in choice.fields.items():
            self._add_field(name, array, axis, place, choice.is_one_record)
        self.left_out |= choice.left_out
        self.classes = self.classes or choice.classes
        if self._files == 1:
            self._offer(choice.offered, where)
            self._load_constants(choice.constants, where)
        elif choice.constants and choice.warns_of_constants:
            choice.warnings.append(
                f"{listed(choice.constants)} in {where} are not served, since a dataset of several "
                'files has no constants. If each file is one record, set axis="new". To silence '
                "this, name the fields with `select`"
            )
        self._warn([*choice.warnings, *(file.warnings if file else ())], where)
        self.names.append(where)
        self.lengths.append(choice.length)
        self.keys += [choice.key] if choice.key else []

    def pack(self) -> None:
        """Prepare fields of many small arrays for reading. Call this after the last `add`."""
        for name in self._unpacked:
            self.pieces[name] = list(_packed(self.pieces[name]))
        self._unpacked = set()

    def _add_field(
        self, name: str, array: StoredArray, axis: int, where: str, is_one_record: bool
    ) -> None:
        axes = min(len(array.shape), 3)
        if is_one_record and self._axes.setdefault(name, axes) != axes and not array.varies:
            raise DatasetError(
                f"{name} is {array.shape[1:]} in {where}, which is unlike its other records. Name "
                "the arrays to serve by a narrower pattern in `select`"
            )
        pieces = self._loaded_if_small(array, axis).pieces(axis)
        self.schema[name] = self._widened(_field(name, array, axis), where, is_one_record)
        self.pieces.setdefault(name, []).extend(pieces)
        self.stamps += array.stamps
        if is_one_record or (array.varies and pieces[0].extents is not pieces[-1].extents):
            self._unpacked.add(name)

    def _offer(self, offered: Mapping[str, tuple[StoredArray, int]], where: str) -> None:
        for name, (array, axis) in offered.items():
            try:
                self._add_field(name, array, axis, where, False)
                self.schema[name] = replace(self.schema[name], on_request=True)
            except DatasetError as error:
                self.left_out[name] = str(error)

    def _warn(self, warnings: Sequence[str], where: str) -> None:
        """Keep the first of those that differ only in their file and their numbers."""
        for warning in warnings:
            kind = re.sub(r"\d", "", warning.replace(where, "")) if self._files > 1 else warning
            if kind not in self._warned and len(self.warnings) < _MAX_WARNINGS:
                self._warned.add(kind)
                self.warnings.append(warning)

    def _widened(self, new: Field, where: str, may_vary: bool) -> Field:
        old = self.schema.get(new.name, new)
        if old == new:
            return old
        shape = new.shape if old.shape == new.shape else None
        if old.kind == new.kind and (may_vary or old.shape == new.shape):
            if old.dtype == new.dtype:
                return replace(new, shape=shape)
            with suppress(TypeError):
                if new.kind == "array":
                    dtype = str(np.promote_types(old.dtype, new.dtype))
                    return Field(new.name, "array", dtype, shape)
        single = "" if may_vary else '. If each file is one record, set axis="new"'
        raise DatasetError(
            f"a record of {new.name} is {new.dtype} {new.shape} in {where}, but {old.dtype} "
            f"{old.shape} in {self.names[0]}. List only files that agree, or leave it out with "
            f"`select`{single}"
        )

    def _loaded_if_small(self, array: StoredArray, axis: int) -> StoredArray:
        if not array.varies and array.nbytes <= min(
            _LOADED_RECORD_BYTES * array.shape[axis], _LOADED_BYTES // self._files
        ):
            # A damaged array stays on disk, so that only its damaged records fail.
            with suppress(DatasetError):
                return MemoryArray(array.load(), array.stamps)
        return array

    def _load_constants(self, constants: Mapping[str, StoredArray], where: str) -> None:
        room = _CONSTANT_BYTES
        for name, array in sorted(constants.items(), key=lambda x: (x[1].is_optional, x[1].nbytes)):
            if array.nbytes > room:
                self.left_out[name] = f"is beyond the {byte_text(_CONSTANT_BYTES)} for constants"
                self._warn([f"{name} in {where} is left out: it {self.left_out[name]}"], where)
                continue
            room -= array.nbytes
            try:
                values = array.load()
            except DatasetError as error:
                self.left_out[name] = str(error)
                self._warn([f"{name} is left out of the constants of {where}: {error}"], where)
                continue
            if isinstance(values, np.ndarray):
                values = values.astype(_native_dtype(values.dtype))
            self.constants[name] = values
            self.optional_constants |= {name} if array.is_optional else set()
            self.stamps += array.stamps


def _native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in this machine's byte order, without h5py's metadata."""
    return np.dtype(dtype.newbyteorder("=").str)


def _field(name: str, array: StoredArray, axis: int) -> Field:
    shape = (*(side for side in array.shape[:axis] if side != 1), *array.shape[axis + 1 :])
    if array.varies:
        return Field(name, "array", str(_native_dtype(array.dtype)), None)
    if array.dtype.kind in "SUOV":
        is_bytes = array.dtype.kind in "SV" or (
            isinstance(array, MemoryArray) and array.holds_bytes
        )
        return Field(name, "text", "bytes" if is_bytes else "str", shape)
    return Field(name, "array", str(_native_dtype(array.dtype)), shape)


def _store_key(piece: Piece) -> object:
    """What is equal for pieces whose stores have the same bytes, or that all lie in memory."""
    store = piece.extents.store
    if isinstance(store, MemoryStore):
        return None
    return store if isinstance(store, CopyStore) else store.stamps[0].path


def _packed(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Let neighbours share one Extents, so that many small arrays are read in one call."""
    layouts: dict[object, ArrayLayout] = {}
    for key, group in groupby(pieces, _store_key):
        own = list(group)
        located = [x.extents.locate(np.arange(x.extents.count)) for x in own]
        offsets, sizes = (np.concatenate(column) for column in zip(*located, strict=True))
        store = own[0].extents.store
        if key is None:
            content = [x.extents.store.content for x in own]  # type: ignore[attr-defined]
            store, offsets = MemoryStore(np.concatenate(content)), np.cumsum(sizes) - sizes
        extents, entry = Extents(store, offsets, sizes, 1, len(sizes)), 0
        for piece in own:
            layout = layouts.setdefault(_layout_key(piece.layout), piece.layout)
            yield replace(piece, layout=layout, extents=extents, entry=entry)
            entry += piece.extents.count


def _layout_key(layout: ArrayLayout) -> object:
    if not isinstance(layout, Chunks):
        return layout
    rest = layout.fill.tobytes(), tuple(layout.skipped.items()), layout.unfiltered_edges
    return layout.dtype, layout.shape, layout.chunk, layout.filters, rest
