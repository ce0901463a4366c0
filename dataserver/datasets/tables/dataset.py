"""The rows of Parquet or Arrow files as records, with a field for each column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dataserver.codecs.cells import CellType
from dataserver.datasets.base import Decoder
from dataserver.datasets.context import OpenContext
from dataserver.datasets.field_names import chosen_fields, field_names
from dataserver.datasets.media import HEAD_BYTES, common_media_role
from dataserver.datasets.shards.dataset import ShardDataset
from dataserver.datasets.shards.values import are_pictures
from dataserver.datasets.tables.columns import TableColumn
from dataserver.datasets.tables.files import TableFile, reporting_damage
from dataserver.datasets.tables.scanners import ColumnScanner, RowScanner, open_table
from dataserver.sources.base import Read, RecordBytes, Source
from dataserver.sources.ranges import RangeSource, open_ranges
from dataserver.sources.store import StoredObject
from dataserver_client.common.schema import Bytes, Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DataChangedError, DatasetError

_COLUMNS_OF_A_SOURCE = 1024
_SAMPLED_CELLS = 16


@dataclass(frozen=True)
class _RowDecoder:
    cells: tuple[tuple[str, CellType], ...]
    exif_orientation: bool

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = {}
        for (name, cell), raw in zip(self.cells, reads, strict=True):
            try:
                columns[name] = cell.decode(raw, self.exif_orientation)
            except BadRecordError as error:
                raise BadRecordError(f"in {name}, {error}") from None
        return columns


class TableDataset(ShardDataset):
    """Opening reads only metadata. Columns are indexed once it is known which are wanted."""

    def __init__(self, format: str, context: OpenContext, shards: Sequence[StoredObject]) -> None:
        files, spec = context.files, context.spec
        rows = open_ranges(files, shards, RowScanner(), context.opener)
        self._context, self._first = context, shards[int(rows.shards_of(np.zeros(1, int))[0])]
        table = open_table(files.store, self._first)
        stored = table.columns
        usual = {name: own for own, name in field_names(stored).items() if not stored[own].flaw}
        chosen = chosen_fields(spec, usual, stored, files.title)
        for own in chosen.values() if chosen else stored:
            if stored[own].flaw:
                raise DatasetError(
                    f"the column {own!r} of {files.title} {stored[own].flaw}; convert it, or "
                    "`select` others"
                )
        self._columns = {name: _by_content(table, stored[own]) for name, own in chosen.items()}
        self._cells = {name: x.cell for name, x in self._columns.items() if x.cell}
        schema = [
            replace(cell.field(name), role=self._columns[name].role)
            for name, cell in self._cells.items()
        ]
        super().__init__(format, rows, schema, schema, chosen, spec.exif_orientation)
        self.facts["row groups"] = len(self.spans)
        if not spec.select and (left := {x.name: x.flaw for x in stored.values() if x.flaw}):
            self.facts["left out"] = left
            self.facts["warnings"] = [
                f"the column {name!r} of {files.title} is left out: it {flaw}"
                for name, flaw in list(left.items())[:5]
            ]
        labels = [name for name, column in self._columns.items() if column.classes]
        if labels and ("label" in labels or "label" not in chosen):
            label = "label" if "label" in labels else labels[0]
            self.facts |= {"classes": list(self._columns[label].classes), "classes of": label}

    def _use(self, schema: tuple[Field, ...]) -> None:
        super()._use(schema)
        self.compressed |= any(field.role for field in schema)
        self._indexed: dict[str, RangeSource] | None = None

    def prepare(self) -> None:
        if self._indexed is not None:
            return
        wanted = {
            self._columns[field.name].name: self._columns[field.name] for field in self.schema
        }
        names, context = sorted(wanted), self._context
        indexed: dict[str, RangeSource] = {}
        for start in range(0, len(names), _COLUMNS_OF_A_SOURCE):
            some = names[start : start + _COLUMNS_OF_A_SOURCE]
            scanner = ColumnScanner([wanted[name] for name in some], self._first.name)
            try:
                source = open_ranges(context.files, self.source.shards, scanner, context.opener)
            except OSError as error:
                raise DatasetError(f"cannot read {context.files.title}: {error}") from error
            source.readers = max(source.readers, context.spec.readers)
            indexed |= dict.fromkeys(some, source)
        self._indexed = indexed

    def reads(self, records: Indices) -> list[Read]:
        names = [self._columns[field.name].name for field in self.schema]
        if (indexed := self._indexed) is not None:
            return [indexed[name].read_of(records, name) for name in names]
        usual_bytes = self.source.stored_bytes // self.length // max(len(names), 1)
        return [Read(_UnindexedColumn(self, name, usual_bytes), records) for name in names]

    def indexed_read(self, records: Indices, column: str) -> Read:
        self.prepare()
        assert self._indexed is not None
        return self._indexed[column].read_of(records, column)

    def decoder(self) -> Decoder:
        cells = tuple((field.name, self._cells[field.name]) for field in self.schema)
        return _RowDecoder(cells, self._context.spec.exif_orientation)


class _UnindexedColumn(Source):
    """Stands in for a column until `prepare`, which whoever really reads it sets off."""

    def __init__(self, dataset: TableDataset, name: str, usual_bytes: int) -> None:
        self.path, self.fingerprint = dataset.source.path, dataset.fingerprint
        self._dataset, self._name, self._usual_bytes = dataset, name, usual_bytes

    def __len__(self) -> int:
        return self._dataset.length

    def rough_bytes(self, entries: Indices) -> int:
        return self._usual_bytes * len(entries)

    def sizes(self, entries: Indices) -> Indices:
        read = self._dataset.indexed_read(entries, self._name)
        return read.source.sizes(read.entries)

    def keys(self, entries: Indices) -> list[bytes]:
        return self._dataset.source.record_keys(entries)

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        read = self._dataset.indexed_read(entries, self._name)
        read.source.read(read.entries, into, starts)

    def changed(self) -> bool:
        return self._dataset.source.changed()

    def close(self) -> None:
        """It holds nothing."""


def _by_content(table: TableFile, column: TableColumn) -> TableColumn:
    """Bytes that no metadata describes are pictures, audio or video if the first of them are."""
    if not column.cell or column.cell.form != "bytes" or column.is_described:
        return column
    group = next(n for n, length in enumerate(table.group_lengths) if length)
    try:
        with table.store.open(table.stored) as file, reporting_damage(table.stored):
            content, bounds = next(table.cells(file, group, column))
    except DataChangedError:
        raise
    except DatasetError:  # It is reported to whoever asks for the column.
        return column
    sample = np.split(content, bounds[: _SAMPLED_CELLS + 1])[1:-1]
    if are_pictures(sample):
        return replace(column, cell=CellType("image"))
    return replace(column, role=common_media_role([x[:HEAD_BYTES].tobytes() for x in sample]))
