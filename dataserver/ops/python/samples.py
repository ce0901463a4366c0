"""Turns columns into the whole samples that a function is given, and its results into columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver.ops.base import RowBatch, images_of, refuse_bfloat16, whole_pixels
from dataserver.ops.images import put_values
from dataserver.usercode.columns import Cells, Links, Stacked, is_tensor, leaves
from dataserver_client.common.schema import SPATIAL_KINDS, Array, Kind
from dataserver_client.usercode.nesting import (
    DICT,
    FIELDS,
    STORED,
    PathEntry,
    TreeSpec,
    place_of,
)


def column_pixels(rows: RowBatch, name: str) -> list[Array]:
    refuse_bfloat16(name)
    return [whole_pixels(image, rows.clock) for image in images_of(rows.columns[name])]


def column_values(rows: RowBatch, name: str) -> Sequence[Any]:
    """A column's rows in the form that a function is given them."""
    column, kind = rows.columns[name], rows.kinds.get(name)
    if kind in SPATIAL_KINDS:
        flat = kind == "mask"
        return [x[..., 0] if flat and x.shape[2] == 1 else x for x in column_pixels(rows, name)]
    if isinstance(column, Cells | Stacked):
        return column.values
    if isinstance(column, np.ndarray):
        native = column.ndim == 1 and column.dtype.name in ("int64", "float64", "bool")
        return column.tolist() if native else list(column)
    return column


def copied(value: Any) -> Any:
    """A function may change its argument, which must not reach a dataset's own storage."""
    if type(value) is list:
        return list(map(copied, value))
    if type(value) is dict:
        return {key: copied(member) for key, member in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if is_tensor(value) else value


def put_samples(rows: RowBatch, tree: TreeSpec, samples: Sequence[Any]) -> None:
    """Replace all columns. `tree` is the form that the samples had before."""
    found = list(leaves(samples))
    if tree.form == STORED or tree.form.startswith(FIELDS):
        found = [(_as_fields(links), column) for links, column in found]
    kinds = {place_of(name).keys: rows.kinds[name] for name in rows.named(*SPATIAL_KINDS)}
    old_kinds: dict[Links, Kind] = {
        links: kinds[keys]
        for links, _ in found
        if (keys := tuple(link.key for link in links)) in kinds
    }
    rows.columns = {}
    put_values(rows, found, old_kinds)


def _as_fields(links: Links) -> Links:
    """A dict made from stored fields is still those fields, so the batch stays a named tuple."""
    first = links[0]
    if not first.form.startswith(DICT):
        return links
    return (PathEntry(FIELDS + first.form, first.number, str(first.key)), *links[1:])
