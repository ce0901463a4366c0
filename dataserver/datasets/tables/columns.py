"""Says which columns a table's schema has, and turns their Arrow arrays into cells."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from dataserver.codecs.cells import VARIES, CellType, flawed_cell
from dataserver_client.common.schema import Array, Bytes, Indices

_NULL = (
    "the value is null or holds one; fill it in, or leave the column out with `fields` or `select`"
)


@dataclass(frozen=True)
class TableColumn:
    """One leaf of a schema. Each member of a struct is a column, also within lists."""

    path: tuple[str, ...]
    leaves: tuple[int, ...]  # the numbers of the Parquet columns that hold it
    cell: CellType | None
    flaw: str = ""  # why it has no CellType
    classes: tuple[str, ...] = ()
    is_media: bool = False  # the file of a struct of `bytes` and `path`
    is_described: bool = False  # whether Hugging Face's metadata says what kind of file that is
    role: str | None = None  # "audio" or "video", if each value is such a file
    is_null: bool = False  # Its type is that of nulls, as writers give a column without values.

    @property
    def name(self) -> str:
        return ".".join(self.path)


class CellBytes(NamedTuple):
    """Row r is `content[bounds[r]:bounds[r + 1]]`."""

    content: Bytes
    bounds: Indices


def features_of(schema: Any) -> Mapping[str, Any]:
    """Hugging Face's description of the columns, if the schema has one."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return features if isinstance(features, dict) else {}


def columns_of(schema: Any, features: Mapping[str, Any]) -> list[TableColumn]:
    columns: list[TableColumn] = []
    for field in schema:
        first = columns[-1].leaves[-1] + 1 if columns else 0
        columns += _columns((field.name,), field.type, features.get(field.name), (), first)
    return columns


def _columns(
    path: tuple[str, ...], kind: Any, feature: Any, shape: tuple[int, ...], leaf: int
) -> Iterator[TableColumn]:
    known = feature if isinstance(feature, dict) else {}
    if isinstance(kind, pa.FixedShapeTensorType):
        (column,) = _columns(path, kind.value_type, None, (*shape, *kind.shape), leaf)
        is_plain = sorted(order := kind.permutation or []) == order
        yield column if is_plain else replace(column, cell=None, flaw="holds permuted tensors")
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _columns(path, kind.storage_type, feature, shape, leaf)
    elif types.is_dictionary(kind):
        yield from _columns(path, kind.value_type, feature, shape, leaf)
    elif types.is_map(kind):
        members = pa.struct([("key", kind.key_type), ("value", kind.item_type)])
        yield from _columns(path, members, None, (*shape, VARIES), leaf)
    elif _is_list(kind):
        side = kind.list_size if types.is_fixed_size_list(kind) else VARIES
        inner = feature[0] if isinstance(feature, list) and feature else known.get("feature")
        if str(known.get("_type")).startswith("Array") and known.get("shape"):
            side = known["shape"][0] if isinstance(known["shape"][0], int) else VARIES
            inner = {**known, "shape": known["shape"][1:]}
        yield from _columns(path, kind.value_type, inner, (*shape, side), leaf)
    elif _is_media(kind):
        is_image = known.get("_type") == "Image"
        cell = CellType("image") if is_image else CellType("bytes", "bytes")
        role = {"Audio": "audio", "Video": "video"}.get(str(known.get("_type")))
        column = TableColumn(
            path, (leaf, leaf + 1), cell, is_media=True, is_described="_type" in known, role=role
        )
        yield replace(column, cell=None, flaw="holds lists of files") if shape else column
    elif types.is_struct(kind):
        # The older Sequence of a dict is stored as a dict of lists.
        inner = known.get("feature") if known.get("_type") == "Sequence" else None
        for member in kind:
            own = {"feature": inner.get(member.name)} if isinstance(inner, dict) else None
            own = own or known.get(member.name)
            for column in _columns((*path, member.name), member.type, own, shape, leaf):
                leaf = column.leaves[-1] + 1
                yield column
    else:
        names = known.get("names") if known.get("_type") == "ClassLabel" else None
        names = names.values() if isinstance(names, dict) else names or ()
        plain = _cell_type(kind, shape)
        flaw = "" if plain else f"has the type {kind}, which no array can hold"
        is_null = types.is_null(kind) and not shape
        yield TableColumn(path, (leaf,), plain, flaw, tuple(map(str, names)), is_null=is_null)


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_media(kind: Any) -> bool:
    if not types.is_struct(kind) or sorted(member.name for member in kind) != ["bytes", "path"]:
        return False
    return _text_form(kind.field("bytes").type) == "bytes"


def _text_form(kind: Any) -> str:
    name = str(kind)
    return "str" if "string" in name else "bytes" if "binary" in name else ""


def _cell_type(kind: Any, shape: tuple[int, ...]) -> CellType | None:
    if types.is_nested(kind):
        return None
    if text := _text_form(kind):
        return CellType("lists" if shape else "str" if text == "str" else "bytes", text, shape)
    if types.is_timestamp(kind) or types.is_duration(kind):
        unit = "datetime64" if types.is_timestamp(kind) else "timedelta64"
        return CellType("numbers", f"{unit}[{kind.unit}]", shape)
    if types.is_date(kind):
        return CellType("numbers", "datetime64[D]", shape)
    if types.is_boolean(kind):
        return CellType("numbers", "bool", shape)
    if types.is_integer(kind) or types.is_floating(kind):
        family = "float" if types.is_floating(kind) else str(kind).rstrip("0123456789")
        return CellType("numbers", f"{family}{kind.bit_width}", shape)
    return None


def cells_of(column: TableColumn, array: Any) -> CellBytes:
    """`array` is the table's column `path[0]`. Plain text and numbers are not copied."""
    if (cell := column.cell) is None:
        return _joined([flawed_cell(_NULL)] * len(array))
    rows, values, levels, has_null = len(array), *_descend(column, array)
    flaws = dict.fromkeys(np.flatnonzero(has_null).tolist(), _NULL)
    if column.is_media:
        paths, values = pc.struct_field(values, "path"), pc.struct_field(values, "bytes")
        for row in np.flatnonzero(_nulls(values) & ~has_null).tolist():
            flaws[row] = (
                f"it holds no bytes but only the path {paths[row].as_py()!r}, which is not "
                "followed unasked; set `root` to the folder where the paths start, or save the "
                "table with its files embedded"
            )
    if cell.form == "numbers":
        cells = _number_cells(cell, values, levels, rows, flaws)
    elif cell.form == "lists":
        items = values.to_pylist()
        for bounds in reversed(levels):
            items = [items[a:b] for a, b in itertools.pairwise(bounds.tolist())]
        cells = _joined([msgpack.packb(row) for row in items])
    else:
        cells = text_cells(values)
    if not flaws:
        return cells
    bounds = cells.bounds.tolist()
    return _joined(
        [
            flawed_cell(flaws[row]) if row in flaws else cells.content[start : bounds[row + 1]].data
            for row, start in enumerate(bounds[:-1])
        ]
    )


def _descend(column: TableColumn, array: Any) -> tuple[Any, list[Indices], Array]:
    """The leaf's values, the bounds of the lists at each depth, and the rows that hold a null."""
    members, levels = list(column.path[1:]), list[Indices]()
    edges, has_null = np.arange(len(array) + 1), np.zeros(len(array), bool)
    while True:
        kind = array.type
        if array.null_count:
            has_null[edges.searchsorted(np.flatnonzero(_nulls(array)), "right") - 1] = True
        if isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        elif types.is_dictionary(kind):
            array = array.dictionary_decode()
        elif types.is_map(kind):
            pair = pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])
            array = array.view(pa.list_(pair))
        elif _is_list(kind):
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            levels.append(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))
            array, edges = array.flatten(), levels[-1][edges]
        elif members:
            array = pc.struct_field(array, [kind.get_field_index(members.pop(0))])
        else:
            return array, levels, has_null


def _nulls(array: Any) -> Any:
    return array.is_null().to_numpy(zero_copy_only=False)


def _number_cells(
    cell: CellType, values: Any, levels: list[Indices], rows: int, flaws: dict[int, str]
) -> CellBytes:
    if values.null_count:  # NumPy would make floats of integers with nulls
        values = values.fill_null(_zero(values))
    numbers = values.to_numpy(zero_copy_only=False).astype(cell.dtype, copy=False)
    edges, sides = np.arange(rows + 1), []
    for bounds in levels:
        lengths, filled = np.diff(bounds), np.flatnonzero(np.diff(edges))
        side = np.zeros(rows, np.int64)
        side[filled] = lengths[edges[filled]]
        uneven = np.flatnonzero(lengths != np.repeat(side, np.diff(edges)))
        for row in np.unique(edges.searchsorted(uneven, "right") - 1).tolist():
            flaws.setdefault(
                row,
                "its inner lists differ in length, so they are no array; leave the column out "
                "with `fields` or `select`",
            )
        sides.append(side)
        edges = bounds[edges]
    content, bounds = numbers.view(np.uint8), edges * numbers.itemsize
    if len(sides) != len(cell.shape):  # a tensor's axes are stored as one, whose length is fixed
        sides[-1:] = [np.full(rows, side) for side in cell.shape[len(sides) - 1 :]]
    for axis, fixed in enumerate(cell.shape):
        if fixed != VARIES:
            is_empty = np.any([side == 0 for side in sides[:axis]], axis=0)
            for row in np.flatnonzero((sides[axis] != fixed) & ~is_empty).tolist():
                flaws.setdefault(row, f"its shape is not the {cell.shape} that the table states")
            sides[axis] = np.full(rows, fixed)
    if not cell.has_lengths:
        return CellBytes(content, bounds)
    headers = np.stack(sides, 1).astype("<i8").view(np.uint8)
    content = np.insert(content, np.repeat(bounds[:-1], headers.shape[1]), headers.ravel())
    return CellBytes(content, bounds + np.arange(rows + 1) * headers.shape[1])


def _zero(values: Any) -> Any:
    return pa.Array.from_buffers(values.type, 1, [None, pa.py_buffer(bytes(8))])[0]


def text_cells(values: Any) -> CellBytes:
    kind = values.type
    if not (types.is_string(kind) or types.is_binary(kind)):
        values = values.cast(pa.large_string() if _text_form(kind) == "str" else pa.large_binary())
    _, offsets, content = values.buffers()
    width = np.int32 if types.is_string(kind) or types.is_binary(kind) else np.int64
    bounds = np.frombuffer(offsets, width, len(values) + 1, values.offset * width().itemsize)
    return CellBytes(np.frombuffer(content or b"", np.uint8), bounds.astype(np.int64))


def _joined(cells: list[Any]) -> CellBytes:
    bounds = np.cumsum([0, *map(len, cells)], dtype=np.int64)
    return CellBytes(np.frombuffer(b"".join(cells), np.uint8), bounds)
