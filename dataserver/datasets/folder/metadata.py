"""The columns of Hugging Face's metadata tables, matched to the records of their folder."""

import copy
import hashlib
import itertools
import posixpath
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from dataserver.codecs.cells import CellType
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import fingerprint_of
from dataserver.datasets.folder.contents import listed, stem_of
from dataserver.datasets.folder.records import FolderFiles
from dataserver.datasets.folder.survey import TRANSCRIPTS, Survey
from dataserver.datasets.lists.cells import CellColumns
from dataserver.datasets.lists.layout import media_name, uneven_lists
from dataserver.sources.base import Read, RecordBytes
from dataserver.sources.index import (
    Chunk,
    Index,
    IndexedSource,
    Metadata,
    Strings,
    build_index,
    load_index,
)
from dataserver.sources.registry import Opener
from dataserver_client.common.schema import Bytes, Columns, Indices
from dataserver_client.common.text_files import decode_text
from dataserver_client.errors import BadRecordError, DatasetError

_VERSION = 2


class MetadataDataset(Dataset):
    """Has the rows that name one of the folder's records, in the order of those records."""

    format = "metadata"

    def __init__(
        self,
        records: Dataset,
        files: FolderFiles,
        survey: Survey,
        encoding: str | None,
        opener: Opener,
    ) -> None:
        name = "metadata", encoding, survey["prefix"], *files.index_name
        stamp = _VERSION, files.index_stamp, records.fingerprint

        def build() -> _MetadataSource:
            if (index := load_index(name, stamp)) is None:
                opener.progress("reading metadata", 0, None)
                chunk, facts = _matched(records, files, survey, encoding)
                index = build_index(name, stamp, lambda: [chunk], lambda _: facts)
            return _MetadataSource(survey["metadata"][0], index)

        source = opener.open_keyed((name, stamp), build)
        self._index, facts = source.index, source.index.metadata
        self._cells = CellColumns(source, facts["columns"], opener)
        self._names = list(self._cells.by_name)
        self.length, self.fingerprint = self._index.count("records.0"), source.fingerprint
        self.schema = tuple(x.cell.field(x.name) for x in self._cells.by_name.values())
        self.facts = {"warnings": facts["warnings"]}
        self.further_files: list[str] = facts["further_files"]  # the fields of further pictures
        self.mismatch: str = facts["mismatch"]  # why the rows are not the folder's records, if so
        self.has_class_labels: bool = facts["has_class_labels"]

    def records_of_rows(self, further_file: str | None = None) -> Indices:
        """The folder's record that each row names as its own file, or as a further one."""
        number = 0 if further_file is None else 1 + self.further_files.index(further_file)
        return np.array(self._index.whole(f"records.{number}"))

    def reads(self, records: Indices) -> list[Read]:
        return [self._cells.read(field.name, records) for field in self.schema]

    def keys(self, records: Indices) -> list[str]:
        return list(map(str, records.tolist()))

    def decoder(self) -> Decoder:
        return _MetadataDecoder({x.name: self._cells.by_name[x.name].cell for x in self.schema})

    def only(self, fields: Sequence[str]) -> Self:
        narrowed = copy.copy(self)
        narrowed.schema = tuple(field for field in self.schema if field.name in fields)
        return narrowed


class _MetadataSource(IndexedSource):
    """Holds the index. It is opened under its tables' stamp, so a change gives another one."""

    def __init__(self, name: str, index: Index) -> None:
        self.path = Path(name)
        self._adopt(index)

    def __len__(self) -> int:
        return 0

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        """It has no entries. Its cells are read through `CellColumns`."""

    def changed(self) -> bool:
        return self.index.discarded

    def close(self) -> None:
        """There is nothing to release."""


@dataclass(frozen=True)
class _MetadataDecoder:
    cells: dict[str, CellType]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = {}
        for (name, cell), raw in zip(self.cells.items(), reads, strict=True):
            try:
                columns[name] = cell.decode(raw)
            except BadRecordError as error:
                raise BadRecordError(f"in the column {name} of its metadata, {error}") from None
        return columns


def _matched(
    records: Dataset, files: FolderFiles, survey: Survey, encoding: str | None
) -> tuple[Chunk, Metadata]:
    import pyarrow as pa

    from dataserver.datasets.lists.whole import table_cells

    table, folders, warnings = _joined_tables(files, survey["metadata"], encoding)
    table, uneven = _with_lists_spread(table, survey["metadata"][0])
    columns = sorted(filter(media_name, table.column_names), key=lambda x: x != "file_name")
    if not columns:
        raise DatasetError(*uneven[:1] or [f"{survey['metadata'][0]} has no column `file_name`"])
    warnings += [f"{text}. Until then the names are served as text" for text in uneven]
    others = [name for name in table.column_names if name not in columns]
    if media_name(columns[0], survey["role"]) != survey["role"]:
        columns.insert(0, columns[0])  # Each row's own file is offered under its column's name too.
    keys = records.keys(np.arange(records.length))
    finder = _RecordFinder([survey["prefix"] + key for key in keys])
    written = [table[column].to_pylist() for column in columns]
    named = np.array([list(map(finder.find, folders, names)) for names in written], np.int64)
    rows = np.flatnonzero((named >= 0).all(0))
    missed = np.flatnonzero((named < 0).any(0)).tolist()
    lost = [str(written[named[:, row].argmin()][row]) for row in missed]
    if not len(rows):
        raise DatasetError(
            f"no row of {survey['metadata'][0]} names a file that the folder serves"
            + f". It names {listed(lost)}" * bool(lost)
        )
    # A table above a split has rows for the other splits as well.
    places = (_place(folders[row], name) for row, name in zip(missed, lost, strict=True))
    lost = [
        name
        for name, place, row in zip(lost, places, missed, strict=True)
        if place.startswith(survey["prefix"]) or f"{folders[row]}/".startswith(survey["prefix"])
    ]
    if lost and not survey["has_pattern"]:
        warnings.append(f"rows of the metadata whose files it lacks are left out: {listed(lost)}")
    rows = rows[np.argsort(named[0, rows], kind="stable")]
    counts = np.bincount(named[0, rows], minlength=len(keys))
    unused = np.bincount(named[:, rows].ravel(), minlength=len(keys)) == 0
    if unused.any():
        names = listed([keys[record] for record in np.flatnonzero(unused).tolist()])
        warnings.append(f"files without a row in the metadata are left out: {names}")
    mismatch = ""
    if len(odd := np.flatnonzero(counts != 1)):
        mismatch = (
            f"the metadata has {counts[odd[0]]} rows for {keys[odd[0]]}, and `fields` needs one "
            "for each file. To get a record for each row, name the fields in `select` instead"
        )
    table = table.select(others).take(rows) if others else None
    chunk: Chunk
    chunk, stored = table_cells(table) if table else ({}, [])
    label = table["label"] if table and "label" in table.column_names else None
    digest = hashlib.sha256(named[:, rows].tobytes())
    if isinstance(cells := chunk.get("cells"), Strings):
        digest.update(cells.text.data)
    facts = {
        "columns": stored,
        "further_files": [media_name(column, survey["role"]) for column in columns[1:]],
        "mismatch": mismatch,
        "has_class_labels": bool(
            label and pa.types.is_integer(label.type) and not label.null_count
        ),
        "warnings": warnings,
        "fingerprint": fingerprint_of(digest.hexdigest(), [x["name"] for x in stored]),
    }
    return {**chunk, **{f"records.{n}": own[rows] for n, own in enumerate(named)}}, facts


def _with_lists_spread(table: Any, title: str) -> tuple[Any, list[str]]:
    """Give each file of a `*_file_names` list a column. Also say which lists have no one length."""
    import pyarrow as pa
    import pyarrow.compute as pc

    uneven = []
    for name in [x for x in table.column_names if media_name(f"{x}[0]") and x.endswith("s")]:
        lists = table[name]
        if not len(lists) or not (
            pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)
        ):
            continue
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if len(odd := np.flatnonzero(lengths != lengths[0])):
            where = f"row {odd[0] + 1} of {title}"
            uneven.append(uneven_lists(where, name, lengths[odd[0]], lengths[0]))
            continue
        table = table.drop_columns([name])
        for place in range(lengths[0]):
            table = table.append_column(f"{name}[{place}]", pc.list_element(lists, place))
    return table, uneven


def _joined_tables(
    files: FolderFiles, names: Sequence[str], encoding: str | None
) -> tuple[Any, list[str], list[str]]:
    """All the tables as one, the folder of each row's table, and the first table's warnings."""
    import pyarrow as pa

    from dataserver.datasets.lists.whole import read_table

    wanted, tables, folders = set(names), [], []
    warnings: list[str] = []
    # A folder may hold one table in several formats.
    found = {
        name if name.endswith(TRANSCRIPTS) else posixpath.dirname(name): (name, number)
        for name, number in sorted(zip(files.names(np.arange(files.count)), itertools.count()))
        if name in wanted
    }
    for name, number in found.values():
        (content,) = files.contents([number])
        table, own = (_read_transcripts if name.endswith(TRANSCRIPTS) else read_table)(
            content, name, encoding
        )
        tables.append(table)
        folders += [posixpath.dirname(name)] * len(table)
        warnings = warnings or own
    try:
        return pa.concat_tables(tables, promote_options="permissive"), folders, warnings
    except pa.ArrowException as error:
        raise DatasetError(
            f"the tables {listed(names)} have columns of different types ({error}); open one "
            "folder, or choose a `split`"
        ) from None


def _read_transcripts(content: bytes, title: str, encoding: str | None) -> tuple[Any, list[str]]:
    import pyarrow as pa

    decoded = decode_text(content, title, encoding)
    lines = [[*line.split(None, 1), ""] for line in decoded.text.split("\n") if line.strip()]
    columns = {"file_name": [x[0] for x in lines], "text": [x[1].strip() for x in lines]}
    return pa.table(columns, pa.schema(dict.fromkeys(columns, pa.string()))), decoded.warnings


class _RecordFinder:
    def __init__(self, names: Sequence[str]) -> None:
        self._records = {name: record for record, name in enumerate(names)}

    @cached_property
    def _alike(self) -> dict[str, int]:
        """Names without their suffixes, and with their accents composed. Two of a kind give -1."""
        records: dict[str, int] = {}
        for name, record in self._records.items():
            for spelling in {_composed(name), _composed(stem_of(name))}:
                records[spelling] = -1 if spelling in records else record
        return records

    def find(self, folder: str, written: object) -> int:
        """The record that a table in `folder` means by this name, or -1."""
        if not isinstance(written, str | int):
            return -1
        name = f"{folder}/{written}" if folder else str(written)
        if name in self._records:
            return self._records[name]
        name = _place(folder, str(written))
        return (
            self._records[name] if name in self._records else self._alike.get(_composed(name), -1)
        )


def _place(folder: str, written: str) -> str:
    return posixpath.normpath(posixpath.join(folder, written.strip().replace("\\", "/")))


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
