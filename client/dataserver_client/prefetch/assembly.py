"""Puts a batch's columns together from the blocks in its slot and its loose rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.padding import SIZES
from dataserver_client.common.schema import (
    SPATIAL_KINDS,
    Array,
    Bytes,
    Column,
    Columns,
    Field,
    Indices,
)
from dataserver_client.errors import ProtocolError, UsageError
from dataserver_client.protocol.messages import BYTES, RAGGED, Block, Loose, Made
from dataserver_client.protocol.mixes import MIXES
from dataserver_client.protocol.packets import ALIGNMENT, HEADER, PACKETS, is_device_column
from dataserver_client.protocol.serialization import plain_dtype, unpack
from dataserver_client.ragged import RaggedFields, RowList

# Smaller columns are copied out, so that keeping labels does not keep a slot.
SMALL_BYTES = 16 << 10


class BlockView(NamedTuple):
    """How to view a block's rows, or a ragged block's table."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    is_large: bool

    @classmethod
    def of(cls, block: Block, rows: int) -> "BlockView":
        name, shape = block.name, block.row_shape
        if block.offset < 0 or min(shape, default=0) < RAGGED:
            raise ProtocolError(f"column {name!r} is not inside its slot: bad offset or shape")
        if RAGGED in shape:
            return cls(name, (rows, 1 + len(shape)), np.dtype("<i8"), block.offset, False)
        dtype = plain_dtype(block.dtype)
        is_large = rows * math.prod(shape) * dtype.itemsize > SMALL_BYTES
        return cls(name, (rows, *shape), dtype, block.offset, is_large)

    def within(self, memory: Bytes | None) -> Array:
        try:
            if memory is None:
                raise ValueError("the slot has no memory")
            return np.ndarray(self.shape, self.dtype, memory, self.offset)
        except (TypeError, ValueError, OverflowError) as error:
            raise ProtocolError(f"column {self.name!r} is not inside its slot: {error}") from None


class PacketRows(NamedTuple):
    """A column of packets, with no object for each row. Other bytes may lie between them."""

    content: Bytes
    starts: Indices

    @classmethod
    def within(cls, table: Array, memory: Bytes, copies: bool = False) -> Any:
        starts, sizes = table[:, 0], table[:, 1]
        if not len(table):
            return cls(memory[:0].copy(), starts)
        first, end = int(starts.min()), int((starts + sizes).max())
        if (
            first < 0
            or end > len(memory)
            or sizes.min() < HEADER.itemsize
            or (table % ALIGNMENT).any()
        ):
            raise ProtocolError("a packet is not inside its slot")
        return cls(memory[first:end].copy() if copies else memory[first:end], starts - first)

    @classmethod
    def joined(cls, packets: list[Any]) -> Any:
        if not all(isinstance(x, np.ndarray) and (x.dtype, x.ndim) == ("u1", 1) for x in packets):
            raise ProtocolError("a packet is not a row of bytes")
        sizes = np.array([x.size for x in packets], np.int64)
        content = np.concatenate(packets) if packets else np.empty(0, np.uint8)
        return cls.within(np.stack([sizes.cumsum() - sizes, sizes], axis=1), content)


def complete(
    made: Made,
    blocks: Mapping[str, Array],
    memory: Bytes | None,
    lent: Bytes | None,
    missing: list[int],
    records: Indices,
    fields: Mapping[str, Field],
    given_ragged: RaggedFields | None,
) -> Columns:
    """Return every column, without the missing rows. A column is copied only if it must change.

    `lent` is the slot's memory if views of it may be kept, and None if they must be copied.
    """
    rows = len(records)
    kept = np.ones(rows, bool)
    kept[missing] = False
    patches = _patches(made.loose, memory, rows)
    tables = {block.name: block for block in made.blocks if RAGGED in block.row_shape}
    columns: Columns = {}
    for name in {**blocks, **patches}:
        block, field = blocks.get(name), fields.get(name.partition("/")[0])
        ragged = None if is_device_column(name) else given_ragged
        if name.startswith(PACKETS) and name in tables and name not in patches:
            assert memory is not None
            table = blocks[name][kept] if missing else blocks[name]
            columns[name] = PacketRows.within(table, memory if lent is None else lent, lent is None)
            continue
        if block is not None and name not in patches and name not in tables:
            column: Column = block[kept] if missing else block
            is_padded = SIZES + name in blocks or name.startswith((SIZES, MIXES))
            columns[name] = (
                ragged.apply(name, field, column) if ragged and not is_padded else column
            )
            continue
        values: list[Any] = [None] * rows if block is None or name in tables else _rows(block)
        in_block = kept.copy()
        for start, patch in patches.get(name, ()):
            values[start : start + len(patch)] = _rows(patch)
            in_block[start : start + len(patch)] = False
        if name in tables:  # The table's entries for all other rows are left from earlier batches.
            found = _ragged_rows(tables[name], blocks[name][in_block], memory, lent)
            for row, value in zip(np.flatnonzero(in_block).tolist(), found, strict=True):
                values[row] = value
        if missing:
            values = [value for value, keep in zip(values, kept, strict=True) if keep]
        if name.startswith(PACKETS):
            columns[name] = PacketRows.joined(values)
            continue
        listed = ragged.apply(name, field, values) if ragged else values
        columns[name] = listed if type(listed) is RowList else _joined(values, records[kept], field)
    return columns


def _patches(
    parts: tuple[Loose, ...], memory: Bytes | None, rows: int
) -> dict[str, list[tuple[int, Column]]]:
    patches: dict[str, list[tuple[int, Column]]] = {}
    for loose in parts:
        packed: Any = loose.columns
        if loose.size:
            if memory is None or not 0 <= loose.offset <= len(memory) - loose.size:
                raise ProtocolError("loose rows are not inside their slot")
            packed = memory.data[loose.offset : loose.offset + loose.size]
        columns = unpack(packed)
        if not isinstance(columns, dict):
            raise ProtocolError("loose rows are not columns")
        for name, column in columns.items():
            has_rows = isinstance(column, list) or getattr(column, "ndim", 0) > 0
            if not has_rows or not 0 <= loose.start <= rows - len(column):
                raise ProtocolError("loose rows are outside their batch")
            patches.setdefault(name, []).append((loose.start, column))
    return patches


def _ragged_rows(block: Block, table: Array, memory: Bytes | None, lent: Bytes | None) -> list[Any]:
    assert memory is not None  # The table is a view of it.
    dtype = np.dtype(np.uint8) if block.dtype == BYTES else plain_dtype(block.dtype)
    sizes = table[:, 1:].prod(axis=1, dtype=float) * dtype.itemsize
    if len(table) and (table.min() < 0 or (table[:, 0] + sizes).max() > len(memory)):
        raise ProtocolError(f"a row of {block.name!r} is not inside its slot")
    if block.dtype == BYTES:
        content = memory.data
        return [content[entry[0] : entry[0] + entry[1]].tobytes() for entry in table.tolist()]
    lent = lent if sizes.sum() > SMALL_BYTES else None
    source = memory if lent is None else lent
    rows: list[Array] = [np.ndarray(x[1:], dtype, source, x[0]) for x in table.tolist()]
    return [row.copy() for row in rows] if lent is None else rows


def _rows(column: Column) -> list[Any]:
    if isinstance(column, list):
        return column
    return [column[row, ...] for row in range(len(column))]


def _joined(values: list[Any], records: Indices, field: Field | None) -> Column:
    """Return one array if the rows allow it. The result never depends on how rows were split."""
    if field is not None and field.is_ragged:
        return values
    forms = [(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in values]
    odd = next((row for row, form in enumerate(forms) if form != forms[0]), None)
    if odd is None and forms and forms[0] is not None:
        return np.stack(values) if values[1:] else np.ascontiguousarray(values[0][np.newaxis])
    if odd is not None and field is not None and field.kind in SPATIAL_KINDS:
        raise unequal_images(field.name, *((records[row], forms[row]) for row in (0, odd)))
    return values


def unequal_images(name: str, *rows: tuple[int, tuple[object, ...] | None]) -> UsageError:
    """Build the error from two (record, (shape, dtype)) pairs."""
    first, other = (
        f"record {record} gives {' '.join(map(str, form or ['no array']))}" for record, form in rows
    )
    return UsageError(
        f"the images of a batch must be of one size, but in {name!r} {first} and {other}. Add a "
        "transform such as Resize((224, 224)), or Resize and CenterCrop; if the channels differ, "
        'set color="rgb". To keep their sizes, pass ragged="list" or "pad"'
    )
