"""Arrays that share a record axis, as a dataset."""

import copy
import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from dataserver.codecs.arrays import ArrayLayout, Chunks, NpyRecords, Rows, Texts
from dataserver.codecs.images import open_image
from dataserver.codecs.signatures import image_format
from dataserver.datasets.arrays.field_table import FieldTable
from dataserver.datasets.arrays.stored import Piece, as_bytes
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import fingerprint_of, key_text
from dataserver.datasets.media import HEAD_BYTES, common_media_role, media_field
from dataserver.sources.base import Progress, Read, RecordBytes, evenly_spaced, fetch
from dataserver.sources.changes import unwatched_writers
from dataserver.sources.extents import Extents, ExtentSource, MemoryStore, split_runs
from dataserver_client.common.schema import Bytes, Column, Columns, Field, Indices
from dataserver_client.errors import BadRecordError

_HASHED_BYTES = 32 << 20
_LEAST_HASHED_BYTES = 64 << 10
_HASHED_FILES = 512
_SAMPLED_FILES = 5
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
    holds_files: bool = False  # whether each record is an image, audio or video file
    is_padded: bool = False  # whether those are strings that zeros fill to one width

    def split(self, records: Indices) -> Iterator[tuple[LayoutRun, Indices | slice, Indices]]:
        for number, rows, own in split_runs(self.starts, records):
            run = self.runs[number]
            yield run, rows, own + run.first

    def entries(self, records: Indices) -> Indices:
        parts = [run.layout.entries(own) + run.entry for run, _, own in self.split(records)]
        return np.concatenate(parts) if parts else records

    def decode(self, records: Indices, raw: RecordBytes) -> Column:
        if self.holds_files:
            files = self.files(records, raw)
            if self.field.kind == "image":
                return [open_image(file) for file in files]
            return [_without_padding(x) if self.is_padded else x.tobytes() for x in files]
        is_text, shape = self.field.kind == "text", self.field.shape
        if shape is None:
            rows = self._rows(records, raw)
            if is_text:
                return [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]
            return [row.astype(self.field.dtype, copy=False) for row in rows]
        result = np.empty((len(records), *shape), object if is_text else self.field.dtype)
        for places, values in self._runs(records, raw):
            if isinstance(values, list):
                values = np.array(values, object)
            values = values.reshape(len(values), *shape)
            if isinstance(places, slice):
                result = values.astype(result.dtype, copy=False)
            else:
                result[places] = values
        return list(result.tolist()) if is_text else result

    def files(self, records: Indices, raw: RecordBytes) -> list[Bytes]:
        """Return each record's stored bytes, with any padding."""
        rows = self._rows(records, raw)
        return [np.frombuffer(x, np.uint8) if isinstance(x, bytes) else as_bytes(x) for x in rows]

    def _rows(self, records: Indices, raw: RecordBytes) -> list[Any]:
        rows: list[Any] = [None] * len(records)
        for places, values in self._runs(records, raw):
            for number, place in enumerate(np.arange(len(records))[places].tolist()):
                rows[place] = values[number] if isinstance(values, list) else values[number, ...]
        return rows

    def _runs(self, records: Indices, raw: RecordBytes) -> Iterator[tuple[Indices | slice, Column]]:
        done = 0
        for run, rows, own in self.split(records):
            part = slice(done, done := done + len(run.layout.entries(own)))
            stored = RecordBytes(raw.buffer, raw.starts[part], raw.sizes[part])
            yield rows, run.layout.decode(own, stored)


def _without_padding(file: Bytes) -> bytes:
    """Strip the zeros after a string, unless it is a kind of image file that may end in zeros."""
    content = file.tobytes()
    return content.rstrip(b"\0") if image_format(content[:32]) in (None, "JPEG", "PNG") else content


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


class ArraySource(ExtentSource):
    """One source for all of a dataset's arrays and files, so that they share one reader."""

    def __init__(self, path: Path | str, table: FieldTable, progress: Progress) -> None:
        table.pack()
        pieces = [piece for each in table.pieces.values() for piece in each]
        extents: list[Extents] = list({id(x.extents): x.extents for x in pieces}.values())
        super().__init__(path, extents, _fingerprint(table, progress), table.stamps)
        for stamp in dict.fromkeys(table.stamps):
            stamp.require_unchanged()
        entries = dict(zip(map(id, extents), self.firsts.tolist(), strict=False))
        self.table = table
        self.fields = tuple(
            self._with_files(_stored_field(table.schema[name], own, entries), own)
            for name, own in table.pieces.items()
        )

    def _with_files(self, stored: StoredField, pieces: Sequence[Piece]) -> StoredField:
        """Recognise a field whose records are image, audio or video files, by a sample of them."""
        field, layout, count = stored.field, pieces[0].layout, sum(self.table.lengths)
        is_string = field.dtype == "bytes" and field.shape == ()
        # A matrix of bytes has been an array since the first release, and strings have been bytes.
        is_new = bool(self.table.keys) or field.shape is None
        is_vector = field.dtype in ("uint8", "int8") and len(field.shape or ()) < 2 and is_new
        if isinstance(layout, Texts) or not (is_string or is_vector):
            return stored
        heads = []
        for record in evenly_spaced(count, _SAMPLED_FILES)[:, None]:
            with suppress(BadRecordError):
                (file,) = stored.files(record, fetch(self, stored.entries(record)))
                heads += [file[:HEAD_BYTES].tobytes()] * bool(len(file))
        is_image = 2 * sum(image_format(head) is not None for head in heads) > len(heads)
        if is_string and not is_new and cast(Rows, layout).dtype.kind == "S":
            return replace(stored, holds_files=is_image, is_padded=is_image)
        if is_image:
            found = Field(field.name, "image", "uint8", None, "rgb")
        elif role := common_media_role(heads):
            found = media_field(field.name, role)
        else:
            return stored
        return replace(stored, field=replace(found, on_request=field.on_request), holds_files=True)


def _stored_field(field: Field, pieces: Sequence[Piece], entries: Mapping[int, int]) -> StoredField:
    """Neighbours with one layout and one entry a record make one run, which is decoded at once."""
    runs: list[LayoutRun] = []
    starts, done, following = [], 0, -1
    for piece in pieces:
        run = LayoutRun(piece.layout, piece.first, entries[id(piece.extents)] + piece.entry)
        is_plain = not isinstance(run.layout, Chunks)
        if not (is_plain and run.entry + run.first == following and runs[-1].layout == run.layout):
            runs.append(run)
            starts.append(done)
        done += piece.count
        following = run.entry + run.first + piece.count if is_plain else -1
    return StoredField(field, tuple(runs), np.array(starts))


def _fingerprint(table: FieldTable, progress: Progress) -> str:
    """Hash the default fields and the constants. Of thousands of files, read only a sample."""
    schema = [field for field in table.schema.values() if not field.on_request]
    pieces = [piece for field in schema for piece in table.pieces[field.name]]
    extents = list({id(x.extents): x.extents for x in pieces}.values())
    digests = {id(x): hashlib.sha256(x.sizes.tobytes()).hexdigest() for x in extents}
    if table.keys and len(extents) > _HASHED_FILES:
        in_memory = [x for x in extents if isinstance(x.store, MemoryStore)]
        extents = [extents[n] for n in evenly_spaced(len(extents), _HASHED_FILES)] + in_memory
    budget = max(_HASHED_BYTES // len(extents), _LEAST_HASHED_BYTES)
    for number, each in enumerate(extents):
        progress("fingerprinting", number, len(extents))
        digests[id(each)] = each.digest(budget)
    constants = {x: y for x, y in table.constants.items() if x not in table.optional_constants}
    return fingerprint_of(
        schema,
        [(digests[id(x.extents)], x.first, x.count, _layout_identity(x.layout)) for x in pieces],
        {name: _digest(values) for name, values in constants.items()},
        *([table.keys] if table.keys else []),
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
        self._files = [Path(name).name for name in table.names] if not table.keys else []
        self._files = self._files if len(self._files) > 1 else []
        local = set() if source.remote else {stamp.path for stamp in table.stamps}
        warnings = table.warnings + [
            f"process {process} has {path} mapped for writing. On a file system in memory only a "
            "sample of it can be watched, so a change may go unnoticed and mix old and new "
            "records. Finish writing first, or move the file to a disk"
            for path, process in unwatched_writers(local).items()
        ]
        files = len(set(table.names)) if table.keys else len(self._files)
        facts = {"files": files * (files > 1), "left out": table.left_out, "warnings": warnings}
        facts["classes"] = table.classes
        self.facts = {name: value for name, value in facts.items() if value}
        self._use(source.fields)

    def _use(self, fields: Sequence[StoredField]) -> None:
        self._fields = tuple(fields)
        self.schema = tuple(stored.field for stored in fields)
        self.compressed = any(
            stored.field.kind == "image" or _is_compressed(run.layout)
            for stored in fields
            for run in stored.runs
        )
        chunked = [x for x in fields if any(run.layout.depth > 1 for run in x.runs)]
        self._chunked = sorted(chunked, key=_record_bytes, reverse=True)

    def reads(self, records: Indices) -> list[Read]:
        return [Read(self._source, stored.entries(records)) for stored in self._fields]

    def keys(self, records: Indices) -> list[str]:
        if names := self._source.table.keys:
            return [key_text(os.fsencode(names[record])) for record in records.tolist()]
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


def _is_compressed(layout: ArrayLayout) -> bool:
    if isinstance(layout, NpyRecords):
        return layout.crc is not None
    return isinstance(layout, Chunks) and bool(layout.filters.numbers)


def _record_bytes(stored: StoredField) -> int:
    field = stored.field
    return math.prod(field.shape or ()) * (np.dtype(field.dtype).itemsize or 1)
