"""Indexes tables: first their rows, and later only the columns that a loader asks for."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from dataserver.datasets.tables.arrow import ArrowTable
from dataserver.datasets.tables.columns import TableColumn
from dataserver.datasets.tables.files import TableFile, reporting_damage
from dataserver.datasets.tables.parquet import ParquetTable
from dataserver.sources.range_index import NUMBER_BYTES
from dataserver.sources.scanner import Scanner, Shard, ShardIndex
from dataserver.sources.store import Store, StoredObject
from dataserver.sources.unit_cache import Piece, unpacked_limit
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError

_VERSION = 1
_KEPT_FILES = 64
# A scan may hold a whole column chunk, and a remote store would run dozens at once.
_SCANS = threading.Semaphore(8)


def open_table(store: Store, stored: StoredObject) -> TableFile:
    head = store.content(stored, 0, 64)
    if head.startswith(b"version https://git-lfs"):
        raise DatasetError(f"{stored.name} only points to Git LFS; run `git lfs pull`")
    with reporting_damage(stored):
        table = (ParquetTable if head.startswith(b"PAR") else ArrowTable)(store, stored)
        if sum(table.group_lengths) > unpacked_limit(stored.size):
            raise ValueError("it states more rows than it can hold")
        return table


def _group_starts(table: TableFile) -> Indices:
    return np.cumsum([0, *table.group_lengths[:-1]])


class RowScanner(Scanner):
    """Reads only a file's metadata. Its one part is empty, and says whether the rest is packed."""

    identity = "table rows", _VERSION

    def scan(self, shard: Shard) -> ShardIndex:
        table = open_table(shard.store, shard.stored)
        empty = np.broadcast_to(np.int64(0), sum(table.group_lengths))
        with reporting_damage(shard.stored):
            packed = ("rows",) if table.is_packed() else ()
        ranges = {"rows": (empty, empty)}
        return ShardIndex(len(empty), ranges, packed=packed, unit_starts=_group_starts(table))


class ColumnScanner(Scanner):
    """Keeps single numbers in the index, and reads what lies whole in the file from there.

    Anything else is unpacked, with one unit for each column of a group of rows.
    """

    units_by_part = True

    def __init__(self, columns: Sequence[TableColumn], first_file: str) -> None:
        self._columns = {column.name: column for column in columns}
        self._first_file = first_file
        self._table = functools.lru_cache(_KEPT_FILES)(open_table)

    @property
    def identity(self) -> tuple[object, ...]:
        return "table columns", _VERSION, *((x.name, repr(x.cell)) for x in self._columns.values())

    def scan(self, shard: Shard) -> ShardIndex:
        table = self._table(shard.store, shard.stored)
        ranges, numbers, packed = {}, {}, []
        with _SCANS, shard.open() as file, reporting_damage(shard.stored):
            for name in self._columns:
                offsets, sizes, is_packed = _scan_column(table, file, self._own(table, name))
                if sizes is None:
                    numbers[name] = offsets
                else:
                    ranges[name] = offsets, sizes
                    packed += [name] * is_packed
        count = sum(table.group_lengths)
        return ShardIndex(count, ranges, None, numbers, packed, _group_starts(table))

    def unpack(
        self, store: Store, stored: StoredObject, unit: int, part: str | None
    ) -> Iterator[Piece]:
        assert part is not None
        table = self._table(store, stored)
        with store.open(stored) as file, reporting_damage(stored):
            for content, bounds in table.cells(file, unit, self._own(table, part)):
                yield content[bounds[0] : bounds[-1]].data
        store.verify([stored])

    def _own(self, table: TableFile, name: str) -> TableColumn:
        """The column as this file has it, which must mean what the first file's does."""
        usual, own, where = self._columns[name], table.columns.get(name), table.stored.name
        assert usual.cell is not None
        if own is None:
            problem = f"{where} lacks the column {name!r} that {self._first_file} has"
        elif not own.is_null and (not own.cell or own.cell.stored() != usual.cell.stored()):
            problem = (
                f"the column {name!r} is {own.cell or 'of another type'} in {where}, but "
                f"{usual.cell} in {self._first_file}"
            )
        elif own.classes and usual.classes and own.classes != usual.classes:
            problem = f"the column {name!r} has other classes in {where} than in {self._first_file}"
        else:
            return own
        raise DatasetError(f"{problem}. Name only files that agree, or leave it out with `select`")


def _scan_column(
    table: TableFile, file: BinaryIO, column: TableColumn
) -> tuple[Indices, Indices | None, bool]:
    """The offsets, the sizes and whether they are in units, or else the numbers themselves."""
    cell, empty = column.cell, np.empty(0, np.int64)
    width = np.dtype(cell.dtype).itemsize if cell and cell.form == "numbers" else 0
    are_numbers = bool(cell and width and not cell.shape)
    in_file, in_units, all_sizes, numbers = [empty], [empty], [empty], [empty]
    is_packed = False
    for group, stated in enumerate(table.group_lengths):
        reached = rows = 0
        for (content, bounds), offsets in table.located(file, group, column) if stated else ():
            sizes = np.diff(bounds)
            all_sizes.append(sizes)
            in_units.append(bounds[:-1] - bounds[0] + reached)
            in_file.append(empty if offsets is None else offsets)
            is_packed |= offsets is None
            rows, reached = rows + len(sizes), reached + int(bounds[-1] - bounds[0])
            table.check_size(reached, column)
            if are_numbers := are_numbers and width <= NUMBER_BYTES and not (sizes != width).any():
                numbers.append(content[bounds[0] : bounds[-1]].view(f"<i{width}").astype(np.int64))
        if rows != stated:
            raise ValueError(f"a group of {stated} rows has {rows} in {column.name!r}")
    if are_numbers:
        return np.concatenate(numbers), None, False
    return np.concatenate(in_units if is_packed else in_file), np.concatenate(all_sizes), is_packed
