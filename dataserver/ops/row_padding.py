"""ragged="pad": brings a batch's rows of unequal size to the size of the largest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver.ops.column_names import title_of
from dataserver.ops.coordinates import find_coordinates, values_of
from dataserver.ops.rows import RowBatch
from dataserver.usercode.columns import Cells
from dataserver_client.common.padding import RowPadding
from dataserver_client.common.schema import SPATIAL_KINDS, Array
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import PLAIN, place_of


@dataclass(frozen=True)
class BatchPadding:
    settings: RowPadding
    fixed: frozenset[str]  # The dataset fixes the shapes of these fields.

    def prepare(self, rows: RowBatch, decoded_later: list[str]) -> dict[str, str]:
        """Make arrays of a task's lists of numbers, and return each column to pad with its kind.

        The kind says which sizes are reported: height and width for "image" and "mask", a count
        for "objects" and "audio", and the whole shape for "array".
        `rows` lacks the images that a device decodes.
        """
        found = find_coordinates(rows)
        kinds = {x: "image" for x in decoded_later if self.settings.pads(place_of(x).keys, True)}
        for name, column in rows.columns.items():
            kind = rows.kinds.get(name)
            is_picture = kind in SPATIAL_KINDS
            if not self.settings.pads(place_of(name).keys, is_picture or name not in self.fixed):
                continue
            if is_picture:
                kinds[name] = "image" if kind == "image" else "mask"
                continue
            if isinstance(column, Cells):
                rows.columns[name] = column = list(map(_as_row, column, values_of(column)))
            if column.ndim > 1 if isinstance(column, np.ndarray) else any(map(_may_pad, column)):
                has_objects = name in found.typed or title_of(name) in found.plain
                kinds[name] = "objects" if has_objects else "array"
                if rows.role_of(name) == "audio":
                    kinds[name] = "audio"
        return kinds


def _as_row(cell: Any, value: Any) -> Any:
    if isinstance(cell, np.ndarray) or not isinstance(value, list | tuple) or not value:
        return cell
    try:
        array = np.array(value)
    except (ValueError, TypeError):
        return cell
    return array if array.dtype.kind in "biufc" else cell


def _is_empty_list(cell: Any) -> bool:
    return type(cell) is list and len(cell) == 2 and cell[0] == PLAIN and cell[1] == []


def _may_pad(cell: Any) -> bool:
    return (isinstance(cell, np.ndarray) and cell.ndim > 0) or _is_empty_list(cell)


def as_arrays(cells: Sequence[Any], name: str, kind: str) -> list[Array] | None:
    """The rows with one dtype and number of axes, or None if they turn out not to be numbers."""
    arrays = [cell for cell in cells if isinstance(cell, np.ndarray)]
    if not arrays and not all(map(_is_empty_list, cells)):
        return None
    # Empty rows are ignored, because torch.tensor([]) has floats and one axis whatever was meant.
    telling = [x for x in arrays if x.size] or sorted(arrays, key=np.ndim)[-1:]
    forms = {(x.ndim, x.dtype) for x in telling} or {(1, np.dtype(np.int64))}
    axes, dtypes = map(set, zip(*forms, strict=True))
    may_promote = kind not in SPATIAL_KINDS and all(x.kind in "biufc" for x in dtypes)
    if len(axes) > 1 or (len(dtypes) > 1 and not may_promote) or not all(map(_may_pad, cells)):
        key = place_of(name).keys[-1]
        raise UsageError(
            f"{title_of(name)} cannot be padded, because its rows differ in more than size. Make "
            f'them arrays of one dtype, or name each field, as in ragged={{{key!r}: "list"}}'
        )
    empty = np.empty((0,) * axes.pop(), np.result_type(*dtypes))
    return [
        x.astype(empty.dtype, copy=False) if getattr(x, "ndim", 0) == empty.ndim else empty
        for x in cells
    ]


def sizes_of_rows(shapes: Array, name: str, kind: str, channels_first: bool) -> Array:
    if kind == "audio":
        if (shapes[:, :-1] != shapes[0, :-1]).any():
            raise UsageError(f"the rows of {title_of(name)} differ in their channels. Add T.Mono()")
        return shapes[:, -1]
    if kind not in SPATIAL_KINDS:
        return shapes[:, 0] if kind == "objects" or shapes.shape[1] == 1 else shapes
    if kind == "image" and len(set(shapes[:, -3 if channels_first else -1].tolist())) > 1:
        raise UsageError(
            f'the images of {title_of(name)} differ in their channels. Set color="rgb"'
        )
    return shapes[:, -2:] if channels_first else shapes[:, -3:-1]


def pad_row(target: Array, row: Array, fill: Array) -> None:
    """Write each item once. `fill` is one value, or one for each channel with all of the axes."""
    inside = tuple(map(slice, row.shape))
    target[inside] = row
    for axis, length in enumerate(row.shape):
        if length < target.shape[axis]:
            target[(*inside[:axis], slice(length, None))] = fill
