"""Reads one column of a Parquet row group, and finds values that lie in the file as they are."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from pyarrow import parquet

from dataserver.datasets.tables.columns import CellBytes, TableColumn, cells_of
from dataserver.datasets.tables.files import TableFile
from dataserver.sources.store import Store, StoredObject
from dataserver_client.common.schema import Indices

_BATCH_BYTES = 8 << 20
_MOST_ROWS = 65_536
# One entry of a dictionary may be as large as its column chunk, and stand for every row.
_MOST_EXPANDED_BYTES, _LEAST_DICTIONARY_ROWS = 1 << 30, 256
_BUFFER_BYTES = 1 << 20
_SOUGHT_BYTES = 64


class ParquetTable(TableFile):
    def __init__(self, store: Store, stored: StoredObject) -> None:
        super().__init__(store, stored)
        with store.open(stored) as file:
            opened = parquet.ParquetFile(file)
            self._metadata, self.schema = opened.metadata, opened.schema_arrow
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self.group_lengths = [group.num_rows for group in groups]
        if sum(self.group_lengths) != self._metadata.num_rows or min([0, *self.group_lengths]):
            raise ValueError("its row groups do not add up")

    def is_packed(self) -> bool:
        columns = self.columns.values() if self.group_lengths else ()
        large = [x for x in columns if x.cell and (x.cell.shape or x.cell.form != "numbers")]
        size = {x: sum(y.total_uncompressed_size for y in self._chunks(0, x)) for x in large}
        return bool(large) and not self._may_lie_whole(0, max(large, key=size.__getitem__))

    def cells(self, file: BinaryIO, group: int, column: TableColumn) -> Iterator[CellBytes]:
        return self._cells(file, group, column, _BUFFER_BYTES)

    def located(
        self, file: BinaryIO, group: int, column: TableColumn
    ) -> Iterator[tuple[CellBytes, Indices | None]]:
        if not self._may_lie_whole(group, column):
            yield from ((cells, None) for cells in self.cells(file, group, column))
            return
        chunk = _LargestRead(file)  # Without a buffer, pyarrow reads the column chunk at once.
        for cells in self._cells(chunk, group, column, 0):
            yield cells, chunk.find(cells)

    def _chunks(self, group: int, column: TableColumn) -> list[Any]:
        return [self._metadata.row_group(group).column(leaf) for leaf in column.leaves]

    def _may_lie_whole(self, group: int, column: TableColumn) -> bool:
        chunk = max(self._chunks(group, column), key=lambda x: x.total_compressed_size)
        is_plain = chunk.physical_type == "BYTE_ARRAY" and chunk.compression == "UNCOMPRESSED"
        return bool(is_plain and column.cell and not column.cell.shape)

    def _cells(
        self, file: Any, group: int, column: TableColumn, buffer: int
    ) -> Iterator[CellBytes]:
        chunks, rows = self._chunks(group, column), self.group_lengths[group]
        size = max(sum(max(x.total_uncompressed_size, x.num_values) for x in chunks), 1)
        self.check_size(size, column)
        step = min(max(rows * _BATCH_BYTES // size, 1), _MOST_ROWS)
        if any(x.has_dictionary_page and x.physical_type == "BYTE_ARRAY" for x in chunks):
            step = min(step, max(_MOST_EXPANDED_BYTES // size, _LEAST_DICTIONARY_ROWS))
        leaves = column.leaves
        if "map<" in str(self.schema.field(column.path[0]).type):  # a map is read only whole
            siblings = (x for x in self.columns.values() if x.path[0] == column.path[0])
            leaves = tuple(leaf for x in siblings for leaf in x.leaves)
        opened = parquet.ParquetFile(
            file,
            metadata=self._metadata,
            buffer_size=buffer,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        # Columns go by number, since a dot in a name may or may not stand for nesting.
        for batch in opened.reader.iter_batches(step, [group], list(leaves), use_threads=False):
            yield cells_of(column, batch.column(0))


class _LargestRead(io.RawIOBase):
    """A file that keeps the largest piece that was read from it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset, self._content, self._reached = 0, b"", 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        offset, content = self._file.tell(), self._file.read(-1 if size is None else size)
        if len(content) > len(self._content):
            self._offset, self._content, self._reached = offset, content, 0
        return content

    def find(self, cells: CellBytes) -> Indices | None:
        """Plain values follow each other, each after its length. Every byte is compared."""
        bounds, content, at = cells.bounds.tolist(), cells.content.data, self._reached
        offsets = np.zeros(len(bounds) - 1, np.int64)
        self._reached = len(self._content)  # After one miss, no later search takes any time.
        for row, start in enumerate(bounds[:-1]):
            if value := content[start : bounds[row + 1]]:
                sought = len(value).to_bytes(4, "little") + value[:_SOUGHT_BYTES]
                at = self._content.find(sought, at) + 4
                if at < 4 or not self._content.startswith(value, at):
                    return None
                offsets[row], at = self._offset + at, at + len(value)
        self._reached = at
        return offsets
