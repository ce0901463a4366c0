"""Gives the rows of a CSV, JSON Lines or Parquet table as Arrow columns, some thousand at a time.

Each kind of table is read twice: once to learn its types, and once for its values. So memory does
not grow with its length.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pyarrow import parquet, types

from dataserver.datasets.lists.cells import StoredColumn
from dataserver.datasets.lists.json_values import (
    array_of,
    common_type,
    mixed_keys,
    settled,
    type_of,
)
from dataserver.datasets.lists.label import empty_column, label_error
from dataserver.datasets.lists.layout import (
    SAMPLED_ROWS,
    TableLayout,
    layout_of_columns,
    uneven_lists,
)
from dataserver.datasets.lists.lines import (
    NumberedLines,
    OpenFile,
    TextFile,
    joined_bytes,
    matches,
    opener_of,
    split_lines,
)
from dataserver.datasets.lists.splitters import Splitter
from dataserver.datasets.lists.text_column import TextColumn
from dataserver.datasets.tables.columns import (
    TableColumn,
    cells_of,
    columns_of,
    features_of,
    text_cells,
)
from dataserver.sources.base import Progress
from dataserver.sources.index import Strings
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError

_PARQUET_ROWS = 16_384


class TableRows(NamedTuple):
    values: Any  # an Arrow table of the `schema`
    numbers: Indices  # of the lines, or of the rows
    place: str  # such as "line {} of train.csv", without its braces filled
    text: Sequence[Any] = ()  # a text table's cells as they are written


class RowReader(ABC):
    """One table. Making it reads all that is needed to know `schema`."""

    schema: Any
    warnings: list[str]

    @abstractmethod
    def rows(self) -> Iterator[TableRows]: ...

    def stored(self, column: TableColumn) -> StoredColumn:
        assert column.cell is not None
        return StoredColumn(column.name, column.cell, column.classes, column.role)

    @property
    def columns(self) -> list[TableColumn]:
        return columns_of(self.schema, features_of(self.schema))


def _place(unit: str, title: object) -> str:
    return f"{unit} {{}} of " + str(title).replace("{", "{{").replace("}", "}}")


class TextReader(RowReader):
    """A list, a CSV or a TSV file. `headings` has an empty string for a column with no name."""

    def __init__(
        self,
        file: TextFile,
        split: Splitter,
        headings: Sequence[str],
        is_record: Callable[[NumberedLines], Any],
        untyped: Sequence[int],
        as_text: bool,
        progress: Progress,
    ) -> None:
        self._file, self._split, self._is_record = file, split, is_record
        self.warnings = file.encoding.warnings(file.title)
        self.names = _distinct([x or f"column{n}" for n, x in enumerate(headings, 1)])
        self.text_columns = {
            at: TextColumn(heading, file.title, as_text)
            for at, heading in enumerate(headings)
            if at not in untyped
        }
        for lines, cells in self._blocks() if self.text_columns else ():
            progress("reading the table", int(lines.numbers[0]), None)
            for at, column in self.text_columns.items():
                column.add(cells[at], lines)
        kinds = {at: column.arrow_type for at, column in self.text_columns.items()}
        self.schema = pa.schema((x, kinds.get(at, pa.string())) for at, x in enumerate(self.names))

    def _blocks(self) -> Iterator[tuple[NumberedLines, list[Any]]]:
        for block in self._file.blocks(len(self.names)):
            if len((lines := block.where(self._is_record(block))).numbers):
                yield lines, split_lines(lines, self._split, len(self.names), self._file.title)

    def rows(self) -> Iterator[TableRows]:
        for lines, cells in self._blocks():
            own = self.text_columns
            typed = [own[at].typed(x) if at in own else x for at, x in enumerate(cells)]
            values = pa.table(typed, schema=self.schema)
            yield TableRows(values, lines.numbers, _place("line", self._file.title), cells)

    def stored(self, column: TableColumn) -> StoredColumn:
        plain, own = super().stored(column), self.text_columns.get(self.names.index(column.name))
        if own is not None and own.is_empty:
            return replace(plain, warning=empty_column(column.name, self._file.title))
        if own is None or own.is_text:
            return plain
        flaw, warning = own.flaw(), own.dropped_zeros()
        if doubt := own.flaw(gaps_allowed=True).replace("the label", "the value"):
            is_text = own.arrow_type == pa.string()
            warning = f"{doubt}, so the whole column is served as text" if is_text else doubt
        return replace(
            plain,
            warning=warning,
            label_error=flaw and label_error(flaw),
            label_dtype="" if flaw else "int64" if own.is_whole else "float32",
        )


def _distinct(names: Sequence[str]) -> list[str]:
    distinct: dict[str, None] = {}
    for name in names:
        while name in distinct:
            name += "_"
        distinct[name] = None
    return list(distinct)


class JsonLinesReader(RowReader):
    """pyarrow reads the usual blocks, and Python's `json` reads the others."""

    def __init__(self, file: TextFile, progress: Progress) -> None:
        self._file, self.warnings = file, file.encoding.warnings(file.title)
        kind = pa.struct([])
        for lines in self._blocks():
            progress("reading the table", int(lines.numbers[0]), None)
            if (table := self._parsed(lines, None)) is not None:
                kind = common_type(kind, settled(pa.struct(table.schema)))
            else:
                kind = common_type(kind, type_of(self._objects(lines)))
        self.schema, self._mixed = pa.schema(settled(kind)), set(mixed_keys(kind))

    def _blocks(self) -> Iterator[NumberedLines]:
        return (lines for lines in self._file.blocks(join_cells=False) if len(lines.numbers))

    def _parsed(self, lines: NumberedLines, schema: Any) -> Any:
        """Return the lines as a table, or None if pyarrow would refuse or misread them."""
        if not (are_objects := matches(lines.text, r"^\s*\{.*\}\s*$")).all():
            raise self._error(lines.numbers[are_objects.argmin()], "it is not one whole object")
        if matches(lines.text, r"[:\[,]\s*(?:NaN|-?\d{19,})\s*[,\]}]").any():
            return None
        content = joined_bytes(lines.text)
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        try:
            parsing = pyarrow.json.ParseOptions(schema)
            table = pyarrow.json.read_json(pa.BufferReader(content), options, parsing)
        except pa.ArrowException:
            return None
        return table if len(table) == len(lines.numbers) else None

    def _objects(self, lines: NumberedLines) -> list[Any]:
        objects = []
        for number, line in zip(lines.numbers.tolist(), lines.text.to_pylist(), strict=True):
            try:
                objects.append(json.loads(line, strict=False))
            except (ValueError, RecursionError) as error:
                raise self._error(number, getattr(error, "msg", str(error))) from None
        return objects

    def _error(self, line: object, reason: str) -> DatasetError:
        return DatasetError(
            f"line {line} of {self._file.title} cannot be read ({reason[:200]}). Each line must "
            "be one JSON object"
        )

    def rows(self) -> Iterator[TableRows]:
        for lines in self._blocks():
            if self._mixed or (values := self._parsed(lines, self.schema)) is None:
                objects = array_of(self._objects(lines), pa.struct(self.schema))
                values = pa.Table.from_struct_array(objects)
            yield TableRows(values, lines.numbers, _place("line", self._file.title))

    def stored(self, column: TableColumn) -> StoredColumn:
        if column.name not in self._mixed:
            return super().stored(column)
        warning = (
            f"the key {column.name!r} of {self._file.title} has values of several types, or "
            "numbers that are too large for int64, so all its values are served as text"
        )
        return replace(super().stored(column), warning=warning)


class ParquetReader(RowReader):
    """One or more Parquet files, each given as its title and a way to open it."""

    def __init__(self, files: Sequence[tuple[object, OpenFile]]) -> None:
        self._files, self.warnings = files, []
        schemas = []
        for title, open_file in files:
            with open_file() as file:
                schemas.append(self._guarded(title, parquet.read_schema, file))
            if schemas[-1].names != schemas[0].names:
                raise DatasetError(
                    f"{title} has other columns than {files[0][0]}; name only files that agree"
                )
        self.schema = self._guarded(
            files[-1][0], lambda: pa.unify_schemas(schemas, promote_options="permissive")
        )

    @staticmethod
    def _guarded(title: object, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except (pa.ArrowException, OSError, ValueError) as error:
            if getattr(error, "errno", None):
                raise
            reason = str(error).strip().partition("\n")[0][:300]
            raise DatasetError(
                f"{title} is damaged, or differs from the files before it ({reason}); fetch it "
                "again, or name only files that agree"
            ) from None

    @staticmethod
    def _batches(file: IO[bytes], rows: int, columns: list[str] | None = None) -> Iterator[Any]:
        opened = parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        yield from opened.iter_batches(rows, columns=columns, use_threads=False)

    def head(self, columns: list[str]) -> Any:
        """Return the first rows of these columns as a table, or None if there are none."""
        title, open_file = self._files[0]
        with open_file() as file:
            batch = self._guarded(title, next, self._batches(file, SAMPLED_ROWS, columns), None)
        return None if batch is None else pa.table(batch)

    def rows(self) -> Iterator[TableRows]:
        for title, open_file in self._files:
            with open_file() as file:
                batches, first = self._batches(file, _PARQUET_ROWS), 0
                while (batch := self._guarded(title, next, batches, None)) is not None:
                    values = self._guarded(title, pa.table(batch).cast, self.schema)
                    yield TableRows(values, first + np.arange(len(batch)), _place("row", title))
                    first += len(batch)


def parquet_layout(
    files: Sequence[Path], bases: Sequence[Path], asked: bool, selected: Sequence[str]
) -> TableLayout | None:
    """Return the layout of Parquet files that hold paths in place of their files' bytes.

    The path in one of Hugging Face's structs counts only if that is `asked` for.
    """
    reader = ParquetReader([(path, opener_of(path)) for path in files[:1]])
    columns = [x for x in reader.columns if x.cell and not x.cell.shape]
    stored = [x for x in columns if x.cell and x.cell.form in ("bytes", "image")]
    # Numbers are names only where the user says that files are meant.
    kinds = "str|u?int" if asked else "str"
    names = [x.name for x in columns if x.cell and re.match(kinds, x.cell.dtype) and not x.classes]
    structs = [x.name for x in stored if x.is_media]
    lists = [x.name for x in reader.columns if x.cell and x.cell.form == "lists" and not x.path[1:]]
    if (stored and not asked) or not (names or structs or lists):
        return None
    if (values := reader.head(names + structs + lists)) is None:
        return None
    empty = [x for x in structs if _leaf(values, f"{x}.bytes").null_count == len(values)]
    sample = {x: names_in(values, x).to_pylist() for x in [*(f"{x}.path" for x in empty), *names]}
    sample |= {name: values[name].to_pylist() for name in lists}
    try:
        layout = layout_of_columns(sample, bases, files[0], selected)
    except DatasetError:
        if asked:
            raise
        return None
    # Names beside a file's own bytes are only a note of where it came from.
    return layout if layout and (layout.found or len(empty) == len(stored)) else None


def _leaf(values: Any, column: str) -> Any:
    while column not in values.column_names and any(map(types.is_struct, values.schema.types)):
        values = values.flatten()
    return values[column].combine_chunks()


def names_at(rows: TableRows, column: str, place: int, count: int) -> Any:
    """Return one path from each of a column's lists, which must all have `count` of them."""
    lists = _leaf(rows.values, column)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if (odd := lengths != count).any():
        where = rows.place.format(rows.numbers[odd.argmax()])
        raise DatasetError(uneven_lists(where, column, int(lengths[odd.argmax()]), count))
    return pc.list_element(lists, place).cast(pa.string()).fill_null("")


def names_in(values: Any, column: str) -> Any:
    """Return a column of paths as strings. `column` may name a struct's member."""
    return _leaf(values, column).cast(pa.string()).fill_null("")


def plain_columns(reader: RowReader, columns: Sequence[TableColumn]) -> list[dict[str, Any]]:
    return [asdict(reader.stored(column)) for column in columns]


def cell_strings(values: Any, columns: Sequence[TableColumn]) -> Strings:
    """Return these columns' cells for an index: all of the first row, then all of the second."""
    arrays = []
    for column in columns:
        content, bounds = cells_of(column, values[column.path[0]].combine_chunks())
        buffers = [None, pa.py_buffer(np.ascontiguousarray(bounds)), pa.py_buffer(content)]
        arrays.append(pa.Array.from_buffers(pa.large_binary(), len(values), buffers))
    order = np.arange(len(columns) * len(values)).reshape(len(columns), -1).T.ravel()
    return as_strings(pa.concat_arrays(arrays).take(order))


def as_strings(array: Any) -> Strings:
    empty, end = (pa.scalar(x, pa.large_binary()) for x in (b"", b"\0"))
    text, bounds = text_cells(
        pc.binary_join_element_wise(array.cast(pa.large_binary()), empty, end)
    )
    return Strings(text[bounds[0] : bounds[-1]], np.diff(bounds))
