"""Turns a table of paths into an index of its files, its label and its other cells."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataserver.datasets.lists.file_states import ColumnFiles
from dataserver.datasets.lists.label import ListLabel, empty_column
from dataserver.datasets.lists.layout import (
    LABEL_HEADINGS,
    PathTable,
    is_comment,
    is_pandas_index,
    media_name,
)
from dataserver.datasets.lists.lines import NumberedLines, TextFile, matches, opener_of
from dataserver.datasets.lists.names import UNICODE, FileFinder
from dataserver.datasets.lists.readers import (
    JsonLinesReader,
    ParquetReader,
    RowReader,
    TableRows,
    TextReader,
    as_strings,
    cell_strings,
    names_at,
    names_in,
    plain_columns,
)
from dataserver.datasets.tables.columns import TableColumn
from dataserver.sources.base import Progress
from dataserver.sources.files import Listing
from dataserver.sources.index import Chunk
from dataserver_client.common.schema import Array
from dataserver_client.errors import DataChangedError, DatasetError


class TableIndexer:
    """Reads the table for its types when it is made, and again when its listing is indexed."""

    def __init__(self, table: PathTable, progress: Progress) -> None:
        self._table, self._progress = table, progress
        self._layout = table.layout
        self._finder = FileFinder(self._layout.base, UNICODE)
        self._label: ListLabel | None = None

    def fill(self, listing: Listing) -> None:
        for path in self._table.files:
            listing.watch(path)
        self._reader, layout = self._open(), self._layout
        names = self._reader.names if isinstance(self._reader, TextReader) else layout.names
        self._paths = [names[column.number] for column in layout.paths]
        holders = [*self._paths, *(x.item[0] for x in layout.paths if x.item)]
        others = [x for x in self._reader.columns if not _holds_paths(x, holders)]
        left_out = [x for x in others if not x.cell and not x.is_null]
        empty = [x.name for x in others if x.is_null and x.name.lower() in LABEL_HEADINGS]
        self._columns = [x for x in others if x.cell]
        if label := self._label:
            # Such a column would only repeat the label, or is left by a separator at a line's end.
            text = self._reader.text_columns  # type: ignore[attr-defined]
            spare = {names[at] for at in text if not layout.names[at] and text[at].is_empty}
            sole = label.sole_column
            if sole is not None and layout.names[sole] == "label":
                spare.add("label")
            elif sole is not None and layout.header is None and len(text) - len(spare) == 1:
                spare.add(names[sole])
            self._columns = [x for x in self._columns if x.name not in spare]
        self._metadata = listing.metadata
        listing.metadata |= {
            "files": [[name, x.role] for name, x in zip(self._paths, layout.paths, strict=True)],
            "columns": plain_columns(self._reader, self._columns),
            "by_name": label is None or label.by_name,
            "in_lists": {self._paths[n]: x.item[:2] for n, x in enumerate(layout.paths) if x.item},
            "row_numbers": [x.name for x in self._columns if self._is_row_number(x.name)],
            "has_header": label is None or layout.header is not None,
            "label": label and label.form,
            "label_error": label.error if label else "",
            "label_warnings": label.warnings if label else [],
            "warnings": [
                *self._reader.warnings,
                *layout.warnings,
                *(empty_column(name, self._table.files[0]) for name in empty),
                *(f"the column {x.name!r} is left out: it {x.flaw}" for x in left_out[:5]),
            ],
        }
        form = label and label.form
        hashed = (
            [] if form is None else ["label_text", "label_bounds"] if form == "text" else ["labels"]
        )
        listing.stream(self._chunks, hashed)

    def _is_row_number(self, name: str) -> bool:
        """Whether a column is the index that pandas writes."""
        is_unnamed = name == "column1" and self._layout.header and not self._layout.names[0]
        return bool(is_unnamed) or is_pandas_index(name)

    def _open(self) -> RowReader:
        table, layout = self._table, self._layout
        if table.is_parquet:
            return ParquetReader([(path, opener_of(path)) for path in table.files])
        (path,) = table.files
        file = TextFile(opener_of(path), path, table.encoding)
        self._finder = FileFinder(layout.base, file.encoding)
        if layout.splitter is None:
            return JsonLinesReader(file, self._progress)
        paths = [column.number for column in layout.paths]
        reader = TextReader(
            file,
            layout.splitter,
            layout.names,
            self._are_records,
            paths,
            table.as_text,
            self._progress,
        )
        is_metadata = path.stem == "metadata" and any(map(media_name, layout.names))
        self._label = ListLabel(
            layout, reader.text_columns, reader.names, table.as_text, path, is_metadata
        )
        return reader

    def _are_records(self, lines: NumberedLines) -> Array:
        layout = self._layout
        assert layout.splitter is not None
        kept: Array = lines.numbers >= layout.first_line
        if layout.header is not None:
            kept &= pc.not_equal(lines.text, layout.header).to_numpy(zero_copy_only=False)
        marked = pc.starts_with(lines.text, "#").to_numpy(zero_copy_only=False)
        for row in np.flatnonzero(marked).tolist():
            kept[row] &= not is_comment(lines.text[row].as_py(), layout.splitter, self._finder)
        return kept

    def _chunks(self) -> Iterator[Chunk]:
        folder = os.open(self._layout.base, os.O_RDONLY | os.O_DIRECTORY)
        done, text_bytes, digest = 0, None, hashlib.sha256()
        sizes = hashlib.sha256()

        def report() -> None:
            self._progress("checking listed files", done, None)

        places = " or ".join(map(str, self._table.bases))
        finders = [ColumnFiles(x, self._finder, folder, places, report) for x in self._layout.paths]
        try:
            for rows in self._reader.rows():
                chunk: dict[str, Any] = self._files(rows, finders)
                if self._label:
                    chunk |= self._label.chunk(rows.text, text_bytes)
                    text_bytes = (text_bytes or 0) + len(chunk.get("label_text", ()))
                if self._columns:
                    chunk["cells"] = cells = cell_strings(rows.values, self._columns)
                    digest.update(cells.text.data)
                    sizes.update(cells.lengths.data)
                yield chunk
                done += len(rows.numbers)
        except DatasetError:
            raise
        except (pa.ArrowInvalid, ValueError) as error:  # The first reading had found otherwise.
            raise DataChangedError(
                f"{self._table.files[0]} changed while it was read ({error}); open it again"
            ) from error
        finally:
            os.close(folder)
        self._metadata["cells_digest"] = digest.hexdigest() + sizes.hexdigest()

    def _files(self, rows: TableRows, finders: Sequence[ColumnFiles]) -> dict[str, Any]:
        found = []
        for name, column, finder in zip(self._paths, self._layout.paths, finders, strict=True):
            names = names_at(rows, *column.item) if column.item else names_in(rows.values, name)
            if self._table.stays_inside:
                _refuse_outside(names, rows)
            found.append(finder.find(names, rows))
        order = np.arange(len(found) * len(rows.numbers)).reshape(len(found), -1).T.ravel()
        states = np.concatenate([own for _, own in found])[order]
        return {
            "keys": as_strings(pa.concat_arrays([names for names, _ in found]).take(order)),
            "sizes": states[:, 0],
            "modified": states[:, 1],
            "times": states[:, 2],
        }


def _holds_paths(column: TableColumn, paths: Sequence[str]) -> bool:
    return column.name in paths or (column.is_media and f"{column.name}.path" in paths)


def _refuse_outside(names: Any, rows: TableRows) -> None:
    if (outside := matches(names, r"^[/\\]|(?:^|[/\\])\.\.[/\\]")).any():
        row = int(outside.argmax())
        raise DatasetError(
            f"{rows.place.format(rows.numbers[row])} names {names[row].as_py()!r}, which may lie "
            "outside the table's folder. If you trust the table, set `root` to that folder"
        )
