"""Concatenates datasets. The client's sampler decides which of them a batch draws from."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataserver.codecs.base import WidenedMask
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.parts import (
    JoinedDecoder,
    Part,
    PartDecoder,
    equal,
    open_part,
    shared_defaults,
)
from dataserver.datasets.combine.stored_depth import usual_form
from dataserver.datasets.context import OpenContext, fingerprint_of
from dataserver.datasets.notes import warnings_within
from dataserver.ops.color import recolor_column
from dataserver.ops.rows import images_of
from dataserver.sources.base import Read, RecordBytes
from dataserver.sources.extents import split_runs
from dataserver_client.common.schema import SPATIAL_KINDS, Color, Column, Columns, Field, Indices
from dataserver_client.errors import DatasetError, UsageError

# A mix passes every other setting to each source that does not set it.
_OWN_SETTINGS = ("sources", "mix", "weights", "transforms")


def open_mix(context: OpenContext) -> Dataset:
    spec = context.spec
    assert spec.sources is not None
    shared = {name: getattr(spec, name) for name in spec._given() if name not in _OWN_SETTINGS}
    if spec.format == "mix":
        del shared["format"]
    parts = []
    for number, part in enumerate(spec.sources):
        inherited = {name: value for name, value in shared.items() if name not in part._given()}
        parts.append(open_part(context, f"sources[{number}]", replace(part, **inherited)))
    return ConcatDataset(
        parts, spec.mix or ("weighted" if spec.weights else "concat"), spec.weights
    )


class ConcatDataset(Dataset):
    """Numbers its parts' records consecutively, and converts them to one schema."""

    format = "mix"

    def __init__(self, parts: Sequence[Part], mix: str, weights: Sequence[float] | None) -> None:
        datasets = [part.dataset for part in parts]
        first = datasets[0]
        _require_same_steps(parts)
        self._parts = parts
        self.part_lengths = tuple(dataset.length for dataset in datasets)
        self._starts = np.cumsum([0, *self.part_lengths[:-1]])
        self.length = sum(self.part_lengths)
        if any(dataset.spans for dataset in datasets):
            self.spans = tuple(span for x in datasets for span in x.spans or [(x.length, False)])
        self.schema = _joint_schema(parts)
        _require_same_bands(parts, self.schema)
        self.fingerprint = fingerprint_of("mix", [x.fingerprint for x in datasets], weights)
        self.compressed = any(dataset.compressed for dataset in datasets)
        self.leading, self.transforms = first.leading, first.transforms
        defaults: dict[str, Any] = shared_defaults(datasets)
        if mix != "concat":
            defaults |= {"mix": mix, **({"weights": list(weights)} if weights else {})}
        self.defaults = defaults
        self.constants = {
            name: value
            for name, value in first.constants.items()
            if all(name in x.constants and equal(x.constants[name], value) for x in datasets)
        }
        self.facts = {"mix": mix, "sources": {part.name: part.dataset.length for part in parts}}
        if classes := _classes(parts):
            self.facts = {**self.facts, "classes": classes}
        if warnings := [text for x in parts for text in warnings_within(x.dataset, x.name)]:
            self.facts = {**self.facts, "warnings": warnings}

    def reads(self, records: Indices) -> list[Read]:
        pieces = split_runs(self._starts, records)
        return [read for number, _, own in pieces for read in self._parts[number].reads(own)]

    def keys(self, records: Indices) -> list[str]:
        keys = np.empty(len(records), object)
        for number, rows, own in split_runs(self._starts, records):
            keys[rows] = np.array(self._parts[number].dataset.keys(own), object)
        return list(keys)

    def decoder(self) -> Decoder:
        colors = tuple({f.name: f.color for f in part.dataset.schema} for part in self._parts)
        decoders = tuple(part.decoder for part in self._parts)
        return _ConcatDecoder(decoders, self._starts, self.schema, colors, bool(self.leading))

    def only(self, fields: Sequence[str]) -> Dataset:
        if self.leading:
            return self
        narrowed = copy.copy(self)
        narrowed._parts = [part.only(fields) for part in self._parts]
        narrowed.schema = tuple(field for field in self.schema if field.name in fields)
        narrowed.compressed = any(part.dataset.compressed for part in narrowed._parts)
        return narrowed

    def prepare(self) -> None:
        for part in self._parts:
            part.dataset.prepare()

    def chunks(self, records: Indices) -> Indices | None:
        numbers, any_shared = np.empty_like(records), False
        for number, rows, own in split_runs(self._starts, records):
            chunks = self._parts[number].dataset.chunks(own)
            any_shared |= chunks is not None
            numbers[rows] = (own if chunks is None else chunks) * len(self._parts) + number
        return numbers if any_shared else None


def _require_same_steps(parts: Sequence[Part]) -> None:
    first = parts[0].dataset
    for part in parts:
        # A Python dataset fetches records by number, and would be given the mix's numbers.
        if part.dataset.leading and len(parts) > 1 and not part.decoder.usual_reads:
            raise UsageError(
                f"{part.name} is a Python dataset, which cannot be one of several sources; "
                "join them in Python, as torch's ConcatDataset does"
            )
        if (part.dataset.leading, part.dataset.transforms) != (first.leading, first.transforms):
            raise UsageError(
                f"{parts[0].name} and {part.name} have different decoders or transforms of their "
                "own. Give all sources the same ones, or list the databases directly"
            )


def _classes(parts: Sequence[Part]) -> object:
    """Return the class names. Folders number their classes by name, so the parts must agree."""
    named = [(part, x) for part in parts if (x := part.dataset.facts.get("classes"))]
    lists = [(part, names) for part, names in named if isinstance(names, list)]
    longest, classes = max(lists, key=lambda pair: len(pair[1]), default=(parts[0], []))
    for part, names in lists:
        for label, (one, other) in enumerate(zip(classes, names, strict=False)):
            if one != other:
                raise DatasetError(
                    f"label {label} is the class {one!r} in {longest.name}, but {other!r} in "
                    f"{part.name}. Give each source the same class folders (empty ones count), or "
                    "name all the classes in `classes`"
                )
    return classes


def _joint_schema(parts: Sequence[Part]) -> tuple[Field, ...]:
    shared = set.intersection(*({field.name for field in x.dataset.schema} for x in parts))
    joint, *others = (
        {x.name: x for x in part.dataset.schema if x.name in shared or not x.on_request}
        for part in parts
    )
    unlike = set()  # Optional fields that disagree are dropped, and cause no error.
    for part, own in zip(parts[1:], others, strict=True):
        if own.keys() != joint.keys():
            raise DatasetError(
                f"{part.name} has the fields {list(own)}, but {parts[0].name} has {list(joint)}. "
                "Sources need the same fields; `select` and `zip` choose and rename them"
            )
        for name, field in own.items():
            both = _joint_field(joint[name], field)
            if both is None and field.on_request and joint[name].on_request:
                unlike.add(name)
                continue
            if both is None:
                raise DatasetError(
                    f"{name} is {_described(field)} in {part.name}, but {_described(joint[name])} "
                    "in the sources before it, so they cannot share a batch. Use separate loaders"
                )
            joint[name] = both
    return tuple(field for name, field in joint.items() if name not in unlike)


def _require_same_bands(parts: Sequence[Part], schema: Sequence[Field]) -> None:
    """Compare the bands of records, for images whose schema has no shape and no colour order."""
    names = [x.name for x in schema if x.kind == "image" and not (x.shape or x.color)]
    for name in names if parts[1:] and not parts[0].dataset.leading else ():
        first, *others = (usual_form(part.dataset, name) for part in parts)
        for part, form in zip(parts[1:], others, strict=True):
            if form.bands != first.bands:
                raise DatasetError(
                    f"{name} has {form} in {part.name}, but {first} in {parts[0].name}, so they "
                    "cannot share a batch. Use separate loaders"
                )


def _described(field: Field) -> str:
    return (
        f"{field.dtype} {field.role or field.kind} of shape "
        f"{field.shape if field.shape is not None else 'any'}"
    )


def _joint_field(one: Field, other: Field) -> Field | None:
    if one == other:
        return one
    dtype = _joint_dtype(one, other)
    if (one.kind, one.role) != (other.kind, other.role) or dtype is None:
        return None
    shapes = [shape for shape in (one.shape, other.shape) if shape is not None]
    color: Color | None = one.color
    if one.color != other.color:
        if one.color is None or other.color is None:
            return None
        color = "rgb" if "rgb" in (one.color, other.color) else "bgr"
    if one.kind in SPATIAL_KINDS:
        if color is None and len({shape[2] for shape in shapes}) > 1:
            return None
        if color not in (None, "gray"):
            shapes = [(*shape[:2], 3) for shape in shapes]
    elif len(set(shapes)) > 1 and not one.role:
        return None
    shape = shapes[0] if len(shapes) == 2 and shapes[0] == shapes[1] else None
    on_request = one.on_request and other.on_request
    return Field(one.name, one.kind, dtype, shape, color, one.role, on_request)


def _joint_dtype(one: Field, other: Field) -> str | None:
    """Return a dtype that holds both exactly. Images must match, since dtype sets their range."""
    if one.dtype == other.dtype:
        return one.dtype
    if {one.kind, other.kind} & {"image", "text"}:
        return None
    dtypes = np.dtype(one.dtype), np.dtype(other.dtype)
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        return None
    joint = np.promote_types(*dtypes)
    inexact = joint.kind in "fc" and any(x.kind in "iu" and x.itemsize == 8 for x in dtypes)
    return None if inexact else str(joint)


@dataclass(frozen=True)
class _ConcatDecoder(JoinedDecoder):
    parts: tuple[PartDecoder, ...]
    starts: Indices
    schema: tuple[Field, ...]
    colors: tuple[dict[str, Color | None], ...]  # of each part's fields
    has_leading_steps: bool  # if so, the columns do not match the schema until those have run

    def read_count(self, records: Indices) -> int:
        return sum(self.parts[n].read_count(own) for n, _, own in split_runs(self.starts, records))

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        left = list(reads)
        found: dict[str, list[tuple[Indices | slice, Column]]] = {}
        for number, rows, own in split_runs(self.starts, records):
            columns = self.parts[number].take(own, left)
            if not self.has_leading_steps:
                colors = self.colors[number]
                columns = {
                    f.name: _conformed(columns[f.name], f, colors[f.name]) for f in self.schema
                }
            for name, column in columns.items():
                found.setdefault(name, []).append((rows, column))
        pictures = {field.name for field in self.schema if field.kind in SPATIAL_KINDS}
        return {name: _merged(each, len(records), name in pictures) for name, each in found.items()}


def _conformed(column: Column, field: Field, color: Color | None) -> Column:
    if field.color and color != field.color:
        return recolor_column(column, color, field.color)
    if field.kind == "mask" and isinstance(column, list):
        return [WidenedMask(image, np.dtype(field.dtype)) for image in column]
    return column.astype(field.dtype, copy=False) if isinstance(column, np.ndarray) else column


def _merged(pieces: list[tuple[Indices | slice, Column]], count: int, is_picture: bool) -> Column:
    if len(pieces) == 1:
        return pieces[0][1]
    forms = {(x.shape[1:], x.dtype) if isinstance(x, np.ndarray) else None for _, x in pieces}
    if len(forms) == 1 and (form := forms.pop()):
        merged = np.empty((count, *form[0]), form[1])
        for rows, column in pieces:
            merged[rows] = column
        return merged
    values = np.empty(count, object)
    for rows, column in pieces:
        values[rows] = np.fromiter(images_of(column) if is_picture else column, object, len(column))
    return list(values)
