"""The op for T.Views, which runs several lists of transforms on one decoded image."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.ops.base import Draws, Op, Path, Step, run_steps
from dataserver.ops.column_names import refuse_bfloat16, spellings_of
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.coordinates import find_coordinates, is_series
from dataserver.ops.deferred import DeviceImages
from dataserver.ops.rows import ColumnAllocator, RowBatch, whole_pixels
from dataserver.ops.sanitize import default_labels, named_labels, refuse_listed_masks
from dataserver_client import transforms as T
from dataserver_client.common.schema import PER_BOX, SPATIAL_KINDS, Array, Column, Field, Indices
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import VIEWS, LeafPath, PathEntry, name_of, place_of
from dataserver_client.usercode.provenance import every_transform

_MAX_COLUMNS = 1024


class ViewsOp(Op, runs=T.Views):
    """Each view sees only the record's images, masks, boxes and keypoints, under plain names."""

    keeps_columns = False

    def __init__(self, transform: T.Views, path: Path) -> None:
        super().__init__(transform, path)
        self._views = [ops_for(view, (*path, n)) for n, view in enumerate(transform.views)]
        ops = [op for view in self._views for op in view]
        self.reads_tags = any(op.reads_tags for op in ops)
        self.reads_all_fields = any(op.reads_all_fields for op in ops)
        self.drops_objects = any(op.drops_objects for op in ops)  # Each view then needs labels.
        self._sanitizers = [
            each for each in every_transform([transform]) if type(each) is T.SanitizeBoundingBoxes
        ]
        self._per_object = {key for each in self._sanitizers for key in named_labels(each)}

    def output_field(self, field: Field) -> Field:
        for op in (op for view in self._views for op in view if op.drops_objects):
            field = op.output_field(field)
        return super().output_field(field)

    @property
    def host_reason(self) -> str:
        return next((op.host_reason for view in self._views for op in view if op.host_reason), "")

    @functools.cached_property
    def _steps(self) -> list[list[Step]]:
        return [fuse(view, after_python=True) for view in self._views]

    def sample_params(self, draws: Draws, sizes: Indices) -> Draws:
        """The ops inside sample their own parameters, once the sizes before them are known."""
        return draws

    def apply(self, draws: Draws, rows: RowBatch) -> None:
        names = rows.named(*SPATIAL_KINDS)
        if not 0 < len(names) * len(self._steps) <= _MAX_COLUMNS:
            raise UsageError(f"Views must make from 1 to {_MAX_COLUMNS} images of each record")
        own = {_plain_name(name, names, rows): name for name in names}
        if self.drops_objects:  # A mask keeps its key, which tells whether it is a stack.
            own = {_mask_key(name, own, rows) or plain: name for plain, name in own.items()}
        found = find_coordinates(rows)
        labels = _labels(rows, self._per_object) if found.typed and self.drops_objects else []
        labels = [name for name in labels if name not in found.typed]
        if found.typed and self._sanitizers:
            # Check here, since a view cannot see all the fields that must stay in line with boxes.
            refuse_listed_masks(rows)
            if not labels and any(x.labels_getter == "default" for x in self._sanitizers):
                labels = default_labels(rows)
        for name in (*found.typed, *labels):
            key, told = place_of(name).keys[-1], self._per_object.intersection(spellings_of(name))
            plain = key if isinstance(key, str) else "labels" if name in labels else "boxes"
            plain = min(told, default=plain)
            own[f"{plain} {len(own)}" if plain in own else plain] = name
        inner = dataclasses.replace(
            rows,
            columns={plain: _decoded(rows, name) for plain, name in own.items()},
            kinds={plain: rows.kinds[name] for plain, name in own.items()},
            traits={plain: rows.traits[name] for plain, name in own.items() if name in rows.traits},
            wanted=rows.wanted and frozenset(x for x, name in own.items() if rows.keeps(name)),
            outside=found.plain,
            roles={plain: role for plain, name in own.items() if (role := rows.role_of(name))},
        )
        for number, steps in enumerate(self._steps):
            link = PathEntry(f"{VIEWS}{len(self._steps)}", number, number)
            rename = functools.partial(_outer_name, own, link)
            view = dataclasses.replace(
                inner, columns={**inner.columns}, kinds={**inner.kinds}, traits={**inner.traits}
            )
            run_steps(steps, view, draws, functools.partial(_allocate_as, rows.allocate, rename))
            for name, column in view.columns.items():
                rows.columns[rename(name)], rows.kinds[rename(name)] = column, view.kinds[name]
                if name in view.traits:
                    rows.traits[rename(name)] = view.traits[name]


def _plain_name(name: str, names: Sequence[str], rows: RowBatch) -> str:
    first, *deeper = place_of(name).links
    if not deeper and isinstance(first.key, str) and len(names) > 1:
        return first.key
    alike = [other for other in names if rows.kinds[other] == rows.kinds[name]]
    return rows.kinds[name] + (f" {alike.index(name)}" if name != alike[0] else "")


def _mask_key(name: str, own: Mapping[str, str], rows: RowBatch) -> str | None:
    key = spellings_of(name)[-1]
    sharing = [other for other in own.values() if spellings_of(other)[-1] == key]
    return key if rows.kinds[name] == "mask" and key not in own and len(sharing) == 1 else None


def _labels(rows: RowBatch, told: set[str]) -> list[str]:
    """Return the columns where torchvision looks for per-object labels, and those in `told`."""
    return [
        name
        for name in rows.named("array")
        if "label" in str(place_of(name).keys[-1]).lower()
        or place_of(name).keys == (1,)
        or told.intersection(spellings_of(name))
        or rows.role_of(name) == PER_BOX
        if is_series(rows, name)
    ]


def _decoded(rows: RowBatch, name: str) -> Column:
    column = rows.columns.pop(name)
    if rows.kinds[name] == "array":
        return column
    refuse_bfloat16(name)
    if isinstance(column, np.ndarray | DeviceImages):
        return column
    return [ArrayImage(whole_pixels(image, rows.clock)) for image in column]


def _outer_name(own: Mapping[str, str], view: PathEntry, name: str) -> str:
    (first, *deeper), mark = place_of(name)
    if first.key not in own:
        raise UsageError(
            f"inside Views, a transform must return a dict with only the keys {list(own)}"
        )
    return name_of(LeafPath((*place_of(own[first.key]).links, view, *deeper), mark))


def _allocate_as(
    allocate: ColumnAllocator,
    rename: Callable[[str], str],
    name: str,
    shape: tuple[int, ...],
    dtype: Any,
) -> Array:
    return allocate(rename(name), shape, dtype)
