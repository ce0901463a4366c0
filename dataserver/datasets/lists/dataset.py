"""The rows of an indexed table of paths as records, with a field for each column."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dataserver.codecs.cells import CellType
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext, fingerprint_of, key_text
from dataserver.datasets.field_names import chosen_fields, field_names
from dataserver.datasets.image_files import CLASS_LABEL, FilesDecoder, NumberLabels
from dataserver.datasets.lists.cells import CellColumns, StoredColumn, open_cells
from dataserver.datasets.lists.layout import media_name, numbered_name
from dataserver.datasets.media import media_field
from dataserver.datasets.notes import FieldWarning
from dataserver.sources.base import Read, RecordBytes
from dataserver.sources.files import FilesSource
from dataserver_client.common.schema import Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError, UsageError

_LABEL = "\0label"  # It stands for the label among the stored names, and no column is called so.


@dataclass(frozen=True)
class _TableDecoder(FilesDecoder):
    """After the pictures' reads come those of the other fields, in order."""

    # Each has a name, the type of its cells or None for a whole file, and a dtype to cast to.
    others: tuple[tuple[str, CellType | None, str], ...] = ()
    labelled: tuple[str, ...] = ()  # the fields that hold `labels`

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        pictures = len(self.images)
        columns = FilesDecoder(self.images, None, self.exif_orientation)(records, reads[:pictures])
        if self.labels is not None:
            columns |= {name: self.labels(records) for name in self.labelled}
        for (name, cell, dtype), raw in zip(self.others, reads[pictures:], strict=True):
            try:
                values = (
                    cell.decode(raw, self.exif_orientation)
                    if cell
                    else [raw[x] for x in range(len(raw))]
                )
            except BadRecordError as error:
                raise BadRecordError(f"in {name}, {error}") from None
            columns[name] = np.asarray(values, dtype) if dtype else values
        return columns


class ListDataset(Dataset):
    """Record r has k files, which are the source's k entries from k * r on."""

    reads_by_row = True

    def __init__(self, format: str, source: FilesSource, context: OpenContext) -> None:
        spec, stored = context.spec, source.index.metadata
        self.format, self._source, self._exif = format, source, spec.exif_orientation
        self._files: dict[str, str] = dict(stored["files"])  # Each column of paths has its role.
        self._cells = CellColumns(source, stored["columns"], context.opener)
        self.length = len(source) // len(self._files)
        usual, offered = self._usual_fields(stored)
        self._stored = usual | offered  # Each field has the name of its column.
        if spec.select:
            self._stored, offered = self._selected(context, usual), {}
        elif stored["label_error"]:
            raise DatasetError(stored["label_error"])
        self._labels: NumberLabels | None = None
        if _LABEL in self._stored.values():
            self._open_label(context)
        fields = (self._field(name, bool(spec.select)) for name in self._stored)
        self._use([replace(field, on_request=field.name in offered) for field in fields])
        self.fingerprint = fingerprint_of(source.fingerprint, len(self._files), self._exif)
        if spec.select or stored["by_name"]:
            served = [x for x in self.schema if not x.on_request]
            self.fingerprint = fingerprint_of(
                self.fingerprint,
                stored["cells_digest"],
                served,
                [self._stored[x.name] for x in served],
            )
        self.facts: dict[str, Any] = {"root": str(source.base), "bytes": stored["bytes"]}
        self._describe(stored)

    def _usual_fields(self, stored: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
        """Return the fields that are served unasked, and those that are served on request."""
        numbered: dict[str, str] = {}
        for column, role in self._files.items():
            count = sum(self._files[other] == role for other in numbered.values())
            numbered[numbered_name(role, count)] = column
        own: dict[str, str] = {}
        for column, role in self._files.items() if stored["has_header"] else ():
            several = len(self._files) > 1
            item = stored["in_lists"].get(column)
            plain = numbered_name(*item) if item else column.removesuffix(".path")
            name = media_name(column, role) or (plain if several else role)
            own[field_names([name], own)[name]] = column
        usual = own if stored["by_name"] else numbered
        if stored["label"] is not None:
            usual = usual | {"label": _LABEL}
        cells = {
            x: column for column, x in field_names(self._cells.by_name, [*usual, *own]).items()
        }
        if stored["by_name"]:
            indexes = {name: x for name, x in cells.items() if x in stored["row_numbers"]}
            return usual | {name: x for name, x in cells.items() if name not in indexes}, indexes
        return usual, {name: x for name, x in (own | cells).items() if name not in usual}

    def _selected(self, context: OpenContext, usual: Mapping[str, str]) -> dict[str, str]:
        """The files stay unless `select` chooses among them, since a label alone is of no use."""
        names = [*self._files, *self._cells.by_name]
        # A column called "label" goes before the label that was made of other columns.
        known = self._stored | {name: name for name in self._cells.by_name}
        chosen = chosen_fields(context.spec, known, names, str(context.path))
        if not self._files.keys().isdisjoint(chosen.values()):
            return chosen
        files = {name: column for name, column in usual.items() if column in self._files}
        if clash := files.keys() & chosen.keys():
            name = min(clash)
            raise UsageError(
                f"the column {chosen[name]!r} of {context.path} names no files that are found, so "
                f"it cannot be the field {name!r}; set `root`, or give that field another name"
            )
        return files | chosen

    def _open_label(self, context: OpenContext) -> None:
        index = self._source.index
        if (shape := index.metadata["label"]) == "text":
            self._text = open_cells(self._source, "label_text", "label_bounds", 0, context.opener)
            self._label_field = Field("label", "text", "str")
            return
        values = np.array(index.whole("labels")).reshape(-1, *shape)
        dtype = "float32" if values.dtype.kind == "f" else CLASS_LABEL.dtype
        self._labels = NumberLabels(values, dtype)
        self._label_field = Field("label", "array", dtype, tuple(shape))

    def _field(self, name: str, is_selected: bool) -> Field:
        stored = self._stored[name]
        if stored == _LABEL:
            return replace(self._label_field, name=name)
        if role := self._files.get(stored):
            picture = Field(name, "image", "uint8", None, "rgb")
            return picture if role == "image" else media_field(name, role)  # type: ignore[arg-type]
        column = self._cells.by_name[stored]
        if name == "label" and column.label_error and is_selected:
            raise DatasetError(column.label_error)
        field = column.cell.field(name)
        return replace(field, role=column.role, dtype=_cast(name, column) or field.dtype)

    def _describe(self, stored: Mapping[str, Any]) -> None:
        warnings = list(stored["warnings"])
        columns = {
            x: self._cells.by_name[y] for x, y in self._stored.items() if y in self._cells.by_name
        }
        if labels := [name for name, column in self._stored.items() if column == _LABEL]:
            warnings += [FieldWarning.of(text, labels) for text in stored["label_warnings"]]
        warnings += [FieldWarning.of(x.warning, [name]) for name, x in columns.items() if x.warning]
        if warnings:
            self.facts["warnings"] = warnings
        if "label" in columns and columns["label"].classes:
            self.facts["classes"] = list(columns["label"].classes)

    def _use(self, schema: Sequence[Field]) -> None:
        self.schema = tuple(schema)
        self.compressed = any(self._stored[field.name] in self._files for field in schema)
        self._pictures = [
            x.name for x in schema if self._files.get(self._stored[x.name]) == "image"
        ]
        self._others = [
            field.name
            for field in schema
            if field.name not in self._pictures
            and (self._stored[field.name] != _LABEL or self._labels is None)
        ]

    def only(self, fields: Sequence[str]) -> Self:
        narrowed = copy.copy(self)
        narrowed._use([x for x in self.schema if x.name in fields or self._is_number_label(x.name)])
        return narrowed

    def _is_number_label(self, name: str) -> bool:
        return self._stored[name] == _LABEL and self._labels is not None

    def reads(self, records: Indices) -> list[Read]:
        return [self._read(self._stored[name], records) for name in self._pictures + self._others]

    def _read(self, column: str, records: Indices) -> Read:
        if column in self._files:
            return Read(self._source, records * len(self._files) + list(self._files).index(column))
        return Read(self._text, records) if column == _LABEL else self._cells.read(column, records)

    def keys(self, records: Indices) -> list[str]:
        return [key_text(name) for name in self._source.keys(records * len(self._files))]

    def decoder(self) -> Decoder:
        others: list[tuple[str, CellType | None, str]] = []
        for name in self._others:
            if column := self._cells.by_name.get(self._stored[name]):
                others.append((name, column.cell, _cast(name, column)))
            else:
                others.append(
                    (name, CellType("str", "str") if self._stored[name] == _LABEL else None, "")
                )
        labelled = tuple(x.name for x in self.schema if self._is_number_label(x.name))
        return _TableDecoder(
            tuple(self._pictures), self._labels, self._exif, tuple(others), labelled
        )


def _cast(name: str, column: StoredColumn) -> str:
    """A text table's label has one of two types, whichever column it comes from."""
    return column.label_dtype if name == "label" else ""
