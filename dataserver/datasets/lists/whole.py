"""Reads a table that is in memory, such as the metadata of a folder in a bucket or an archive."""

import io
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from dataserver.datasets.lists.cells import StoredColumn
from dataserver.datasets.lists.layout import media_name
from dataserver.datasets.lists.lines import TextFile
from dataserver.datasets.lists.readers import (
    JsonLinesReader,
    ParquetReader,
    RowReader,
    TextReader,
    cell_strings,
)
from dataserver.datasets.lists.splitters import SEPARATORS, Splitter
from dataserver.datasets.tables.columns import columns_of, features_of
from dataserver.sources.index import Chunk
from dataserver_client.errors import DatasetError


def read_table(content: bytes, title: str, encoding: str | None) -> tuple[Any, list[str]]:
    """Return JSON Lines, Parquet or CSV with a header as an Arrow table, and any warnings."""
    reader = _reader(content, title, encoding)
    tables = [rows.values for rows in reader.rows()] or [reader.schema.empty_table()]
    doubts = [reader.stored(column).warning for column in reader.columns if column.cell]
    return pa.concat_tables(tables), [*reader.warnings, *filter(None, doubts)]


def _reader(content: bytes, title: str, encoding: str | None) -> RowReader:
    if content.startswith(b"PAR1"):
        return ParquetReader([(title, lambda: io.BytesIO(content))])
    file = TextFile(lambda: io.BytesIO(content), title, encoding)
    head = next((lines for lines in file.blocks() if len(lines.numbers)), None)
    if head is None:
        raise DatasetError(f"{title} is empty; fill it in, or remove it")
    if head.text[0].as_py().lstrip().startswith("{"):
        return JsonLinesReader(file, lambda *_: None)
    splitters = [Splitter("separator", separator) for separator in SEPARATORS]
    lines = zip(head.numbers.tolist(), head.text[:64].to_pylist(), strict=False)
    readings = [(number, line, split) for number, line in lines for split in splitters]
    # The header is the first line that names a column of files, or else the first of all.
    named = [x for x in readings if any(map(media_name, x[2](x[1])))] or readings
    first, header, split = max(
        (x for x in named if x[0] == named[0][0]), key=lambda x: len(x[2](x[1]))
    )
    names = split(header)
    paths = [at for at, name in enumerate(names) if media_name(name)]
    return TextReader(
        file, split, names, lambda x: x.numbers > first, paths, False, lambda *_: None
    )


def table_cells(table: Any) -> tuple[Chunk, list[dict[str, Any]]]:
    """Return a table's cells for an index, and its columns as `CellColumns` takes them."""
    columns = [x for x in columns_of(table.schema, features_of(table.schema)) if x.cell]
    plain = [asdict(StoredColumn(x.name, x.cell, x.classes, x.role)) for x in columns if x.cell]
    return {"cells": cell_strings(table, columns)} if columns else {}, plain
