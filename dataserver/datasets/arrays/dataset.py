"""Arrays that share a record axis, as a dataset."""

import copy
import hashlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dataserver.codecs.arrays import ArrayLayout, Chunks
from dataserver.datasets.arrays.field_selection import FieldSelection
from dataserver.datasets.arrays.stored import MemoryArray, Piece, StoredArray, as_bytes
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import fingerprint_of
from dataserver.sources.base import Progress, Read, RecordBytes
from dataserver.sources.changes import FileStamp, unwatched_writers
from dataserver.sources.extents import Extents, ExtentSource, split_runs
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Column, Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError

log = logging.getLogger("dataserver")

_HASHED_BYTES = 32 << 20
_LEAST_HASHED_BYTES = 64 << 10
_CONSTANT_BYTES = 64 << 20
# Small fields such as labels are kept in memory. Reading one value would cost a seek or a chunk.
_LOADED_RECORD_BYTES = 64
_LOADED_BYTES = 64 << 20
_MAX_GROUP_CHUNKS = 8


@dataclass(frozen=True)
class LayoutRun:
    """What a worker needs of a Piece: everything but its store."""

    layout: ArrayLayout
    first: int  # the layout's record at which this run starts
    entry: int  # the source's entry at which the layout's entries start


@dataclass(frozen=True)
class StoredField:
    """A field whose records lie in runs, one after another. It takes one Read."""

    field: Field
    runs: tuple[LayoutRun, ...]
    starts: Indices  # each run's first record

    def split(self, records: Indices) -> Iterator[tuple[LayoutRun, Indices | slice, Indices]]:
        for number, rows, own in split_runs(self.starts, records):
            run = self.runs[number]
            yield run, rows, own + run.first

    def entries(self, records: Indices) -> Indices:
        parts = [run.layout.entries(own) + run.entry for run, _, own in self.split(records)]
        return np.concatenate(parts) if parts else records

    def decode(self, records: Indices, raw: RecordBytes) -> Column:
        is_text, shape, done = self.field.kind == "text", self.field.shape or (), 0
        result = np.empty((len(records), *shape), object if is_text else self.field.dtype)
        for run, rows, own in self.split(records):
            part = slice(done, done := done + len(run.layout.entries(own)))
            values = run.layout.decode(
                own, RecordBytes(raw.buffer, raw.starts[part], raw.sizes[part])
            )
            if isinstance(values, list):
                values = np.array(values, object)
            values = values.reshape(len(own), *shape)
            if isinstance(rows, slice):
                result = values.astype(result.dtype, copy=False)
            else:
                result[rows] = values
        return list(result.tolist()) if is_text else result


@dataclass(frozen=True)
class ArrayDecoder:
    fields: tuple[StoredField, ...]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = {}
        for stored, raw in zip(self.fields, reads, strict=True):
            try:
                columns[stored.field.name] = stored.decode(records, raw)
            except BadRecordError as error:
                raise BadRecordError(f"in {stored.field.name}, {error}") from None
        return columns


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

    def add(self, choice: FieldSelection, where: str) -> None:
        """Add one file's fields. Call this while the file is open."""
        if self.names and choice.fields.keys() != self.schema.keys():
            raise DatasetError(
                f"{where} has the fields {list(choice.fields)}, but {self.names[0]} has "
                f"{list(self.schema)}. Name those that all files have with `select`"
            )
        for name, (array, axis) in choice.fields.items():
            self.schema[name] = self._widened(_field(name, array, axis), where)
            self.pieces.setdefault(name, []).extend(self._loaded_if_small(array, axis).pieces(axis))
            self.stamps += array.stamps
        self.left_out |= choice.left_out
        if self._files == 1:
            self._load_constants(choice.constants, where)
        self.names.append(where)
        self.lengths.append(choice.length)

    def _widened(self, new: Field, where: str) -> Field:
        old = self.schema.get(new.name, new)
        if old == new:
            return old
        if old.shape == new.shape and old.kind == new.kind == "array":
            with suppress(TypeError):
                return Field(
                    new.name, "array", str(np.promote_types(old.dtype, new.dtype)), new.shape
                )
        raise DatasetError(
            f"a record of {new.name} is {new.dtype} {new.shape} in {where}, but {old.dtype} "
            f"{old.shape} in {self.names[0]}. List only files that agree, or leave it out with "
            "`select`"
        )

    def _loaded_if_small(self, array: StoredArray, axis: int) -> StoredArray:
        if array.nbytes <= min(
            _LOADED_RECORD_BYTES * array.shape[axis], _LOADED_BYTES // self._files
        ):
            # A damaged array stays on disk, so that only its damaged records fail.
            with suppress(DatasetError):
                return MemoryArray(array.load(), array.stamps)
        return array

    def _load_constants(self, constants: Mapping[str, StoredArray], where: str) -> None:
        room = _CONSTANT_BYTES
        for name, array in sorted(constants.items(), key=lambda item: item[1].nbytes):
            if array.nbytes > room:
                self.left_out[name] = f"is beyond the {byte_text(_CONSTANT_BYTES)} for constants"
                continue
            room -= array.nbytes
            try:
                values = array.load()
            except DatasetError as error:
                self.left_out[name] = str(error)
                log.warning("%s is left out of the constants of %s: %s", name, where, error)
                continue
            if isinstance(values, np.ndarray):
                values = values.astype(_native_dtype(values.dtype))
            self.constants[name] = values
            self.stamps += array.stamps


def _native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in this machine's byte order, without h5py's metadata."""
    return np.dtype(dtype.newbyteorder("=").str)


def _field(name: str, array: StoredArray, axis: int) -> Field:
    shape = (*(side for side in array.shape[:axis] if side != 1), *array.shape[axis + 1 :])
    if array.dtype.kind in "SUO":
        is_bytes = array.dtype.kind == "S" or (isinstance(array, MemoryArray) and array.holds_bytes)
        return Field(name, "text", "bytes" if is_bytes else "str", shape)
    return Field(name, "array", str(_native_dtype(array.dtype)), shape)


class ArraySource(ExtentSource):
    """One source for all of a dataset's arrays and files, so that they share one reader."""

    def __init__(self, path: Path | str, table: FieldTable, progress: Progress) -> None:
        pieces = [piece for each in table.pieces.values() for piece in each]
        extents: list[Extents] = list({id(x.extents): x.extents for x in pieces}.values())
        budget = max(_HASHED_BYTES // len(extents), _LEAST_HASHED_BYTES)
        digests: dict[int, str] = {}
        for each in extents:
            progress("fingerprinting", len(digests), len(extents))
            digests[id(each)] = each.digest(budget)
        fingerprint = fingerprint_of(
            list(table.schema.values()),
            [
                (digests[id(x.extents)], x.first, x.count, _layout_identity(x.layout))
                for x in pieces
            ],
            {name: _digest(values) for name, values in table.constants.items()},
        )
        super().__init__(path, extents, fingerprint, table.stamps)
        for stamp in table.stamps:
            stamp.require_unchanged()
        entries = dict(zip(digests, self.firsts.tolist(), strict=False))
        self.table = table
        self.fields = tuple(
            StoredField(
                table.schema[name],
                tuple(LayoutRun(x.layout, x.first, entries[id(x.extents)]) for x in own),
                np.cumsum([0, *(x.count for x in own[:-1])]),
            )
            for name, own in table.pieces.items()
        )


def _layout_identity(layout: ArrayLayout) -> object:
    if isinstance(layout, Chunks):
        return layout.dtype.str, layout.axis, layout.chunk, layout.filters.numbers, str(layout.fill)
    return layout


def _digest(values: Any) -> object:
    if isinstance(values, np.ndarray):
        return values.dtype.str, values.shape, hashlib.sha256(as_bytes(values).data).hexdigest()
    return values


class ArrayDataset(Dataset):
    """Serves the fields of an ArraySource. Each field takes one Read."""

    def __init__(self, format: str, source: ArraySource) -> None:
        self.format, self._source = format, source
        table = source.table
        self.length = sum(table.lengths)
        self.fingerprint = source.fingerprint
        self.constants = table.constants
        self._file_starts = np.cumsum([0, *table.lengths[:-1]])
        self._files = [Path(name).name for name in table.names] if len(table.names) > 1 else []
        local = set() if source.remote else {stamp.path for stamp in table.stamps}
        warnings = [
            f"process {process} has {path} mapped for writing. On a file system in memory only a "
            "sample of it can be watched, so a change may go unnoticed and mix old and new "
            "records. Finish writing first, or move the file to a disk"
            for path, process in unwatched_writers(local).items()
        ]
        facts = {"files": len(self._files), "left out": table.left_out, "warnings": warnings}
        self.facts = {name: value for name, value in facts.items() if value}
        self._use(source.fields)

    def _use(self, fields: Sequence[StoredField]) -> None:
        self._fields = tuple(fields)
        self.schema = tuple(stored.field for stored in fields)
        self.compressed = any(
            isinstance(run.layout, Chunks) and run.layout.filters.numbers
            for stored in fields
            for run in stored.runs
        )
        chunked = [x for x in fields if any(run.layout.depth > 1 for run in x.runs)]
        self._chunked = sorted(chunked, key=_record_bytes, reverse=True)

    def reads(self, records: Indices) -> list[Read]:
        return [Read(self._source, stored.entries(records)) for stored in self._fields]

    def keys(self, records: Indices) -> list[str]:
        if not self._files:
            return list(map(str, records.tolist()))
        files = np.searchsorted(self._file_starts, records, side="right") - 1
        rows = records - self._file_starts[files]
        return [
            f"{self._files[f]}[{r}]" for f, r in zip(files.tolist(), rows.tolist(), strict=True)
        ]

    def decoder(self) -> Decoder:
        return ArrayDecoder(self._fields)

    def only(self, fields: Sequence[str]) -> Dataset:
        narrowed = copy.copy(self)
        narrowed._use([stored for stored in self._fields if stored.field.name in fields])
        return narrowed

    def chunks(self, records: Indices) -> Indices | None:
        """Name each group by its first record. If fields' chunks differ, the largest decides."""
        if not self._chunked:
            return None
        firsts = np.empty_like(records)
        for run, rows, own in self._chunked[0].split(records):
            depth, record = run.layout.depth, records[rows][:1]
            for other in self._chunked[1:]:
                joint = math.lcm(depth, next(other.split(record))[0].layout.depth)
                depth = joint if joint <= _MAX_GROUP_CHUNKS * run.layout.depth else depth
            firsts[rows] = records[rows] - np.minimum(own % depth, own - run.first)
        return firsts


def _record_bytes(stored: StoredField) -> int:
    field = stored.field
    return math.prod(field.shape or ()) * (np.dtype(field.dtype).itemsize or 1)
