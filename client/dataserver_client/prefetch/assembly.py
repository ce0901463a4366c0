"""Puts a batch's columns together from the blocks in its slot and its loose rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataserver_client.common.schema import Array, Bytes, Column, Columns, Field, Indices
from dataserver_client.errors import ProtocolError, UsageError
from dataserver_client.protocol.messages import Block, Loose
from dataserver_client.protocol.serialization import plain_dtype, unpack

# Smaller columns are copied out, so that keeping labels does not keep a slot.
SMALL_BYTES = 16 << 10


def is_large(block: Block, rows: int) -> bool:
    return rows * math.prod(block.row_shape) * plain_dtype(block.dtype).itemsize > SMALL_BYTES


def view(block: Block, rows: int, memory: Bytes | None) -> Array:
    try:
        if memory is None or block.offset < 0 or min(block.row_shape, default=0) < 0:
            raise ValueError("no such place")
        return np.ndarray((rows, *block.row_shape), plain_dtype(block.dtype), memory, block.offset)
    except (TypeError, ValueError, OverflowError) as error:
        raise ProtocolError(f"column {block.name!r} is not inside its slot: {error}") from None


def complete(
    blocks: Mapping[str, Array],
    parts: Sequence[Loose],
    missing: list[int],
    records: Indices,
    fields: Mapping[str, Field],
) -> Columns:
    """Every column, without the missing rows. A column that needs no change stays where it is."""
    rows = len(records)
    kept = np.ones(rows, bool)
    kept[missing] = False
    patches: dict[str, list[tuple[int, Column]]] = {}
    for loose in parts:
        loose_columns = unpack(loose.columns)
        if not isinstance(loose_columns, dict):
            raise ProtocolError("loose rows are not columns")
        for name, column in loose_columns.items():
            has_rows = isinstance(column, list) or getattr(column, "ndim", 0) > 0
            if not has_rows or not 0 <= loose.start <= rows - len(column):
                raise ProtocolError("loose rows are outside their batch")
            patches.setdefault(name, []).append((loose.start, column))
    columns: Columns = {}
    for name in {**blocks, **patches}:
        block = blocks.get(name)
        if name in patches:
            values: list[Any] = [None] * rows if block is None else _rows(block)
            for start, column in patches[name]:
                values[start : start + len(column)] = _rows(column)
            values = [value for value, keep in zip(values, kept, strict=True) if keep]
            columns[name] = _joined(values, records[kept], fields.get(name.partition("/")[0]))
        elif block is not None:
            columns[name] = block[kept] if missing else block
    return columns


def _rows(column: Column) -> list[Any]:
    if isinstance(column, list):
        return column
    return [column[row, ...] for row in range(len(column))]


def _joined(values: list[Any], records: Indices, field: Field | None) -> Column:
    """One array if the rows allow it. The result never depends on how rows were split."""
    forms = [(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in values]
    odd = next((row for row, form in enumerate(forms) if form != forms[0]), None)
    ragged = field is not None and field.kind == "array" and field.shape is None
    if odd is None and forms and forms[0] is not None and not ragged:
        return np.stack(values)
    if odd is not None and field is not None and field.kind in ("image", "mask"):
        first, other = (
            f"record {records[row]} gives {' '.join(map(str, forms[row] or ['no array']))}"
            for row in (0, odd)
        )
        raise UsageError(
            f"the images of a batch must be of one size, but in {field.name!r} {first} and "
            f"{other}. Add a transform such as Resize((224, 224)), or Resize and CenterCrop; if "
            'the channels differ, set color="rgb"'
        )
    return [value.copy() if isinstance(value, np.ndarray) else value for value in values]
