"""Joins datasets side by side, so that each gives some of a record's fields."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.classes import classes_of
from dataserver.datasets.combine.kinds import with_kinds
from dataserver.datasets.combine.pairs import (
    has_names,
    kinds_of_file,
    matching_records,
    unpaired_example,
)
from dataserver.datasets.combine.parts import (
    JoinedDecoder,
    Part,
    PartDecoder,
    equal,
    open_part,
    shared_defaults,
)
from dataserver.datasets.context import OpenContext, fingerprint_of
from dataserver.datasets.notes import warnings_within
from dataserver.sources.base import Progress, Read, RecordBytes
from dataserver_client.common.schema import SPATIAL_KINDS, Columns, Field, Indices
from dataserver_client.errors import DatasetError, UsageError
from dataserver_client.spec import DatasetSpec


@dataclass(frozen=True)
class PartMapping:
    """Which of a part's fields and records make up those of the zip."""

    names: Mapping[str, str]  # This maps the zip's field names to the part's.
    order: Indices | None  # This maps the zip's records to the part's. None means the same order.
    on_request: frozenset[str] = frozenset()  # the zip's fields that a loader must ask for

    @property
    def usual(self) -> dict[str, str]:
        return {name: own for name, own in self.names.items() if name not in self.on_request}

    def own(self, records: Indices) -> Indices:
        return records if self.order is None else self.order[records]


def open_zip(context: OpenContext) -> Dataset:
    spec = context.spec
    assert spec.zip is not None
    fields: Sequence[str | None]
    if isinstance(spec.zip, Mapping):
        fields, specs = list(spec.zip), {f"zip.{name}": part for name, part in spec.zip.items()}
    else:
        fields, specs = [None] * len(spec.zip), {f"zip[{n}]": x for n, x in enumerate(spec.zip)}
    parts = [
        open_part(context, place, replace(part, readers=max(part.readers, spec.readers)))
        for place, part in specs.items()
    ]
    given = list(specs.values())
    is_repeated = [x.path is not None and [y.path for y in given].count(x.path) > 1 for x in given]
    names = list(map(_names, parts, fields, is_repeated))
    further = [_further(x, parts) if isinstance(spec.zip, tuple) else frozenset() for x in parts]
    _require_distinct(parts, names)
    _require_equal_lengths(parts, given, context.opener.progress)
    orders = _orders(parts, spec.pair_by, context.opener.progress)
    offered = [
        own | {name: name for name in sorted(more)}
        for own, more in zip(names, further, strict=True)
    ]
    zipped = ZipDataset(parts, list(map(PartMapping, offered, orders, further)))
    renamed = [None if field is None else own for field, own in zip(fields, names, strict=True)]
    warnings = (
        warnings_within(x.dataset, x.name, own) for x, own in zip(parts, renamed, strict=True)
    )
    if found := [text for own in warnings for text in own]:
        zipped.facts = {**zipped.facts, "warnings": found}
    return with_kinds(zipped, {**implied_kinds(zipped), **(spec.kinds or {})}, spec.channels)


def implied_kinds(dataset: Dataset) -> dict[str, str]:
    """Take an image named `mask` for a mask. As an image it would be made RGB and interpolated."""
    usual = ((field.name, field.kind) for field in dataset.schema if not field.on_request)
    return {"mask": "mask"} if ("mask", "image") in usual else {}


def _names(part: Part, field: str | None, is_repeated: bool) -> dict[str, str]:
    """Map the zip's field names to the part's.

    Without `field`, all of the part's fields are kept. With it, the part gives its field of that
    name, or else its only candidate.
    """
    if part.dataset.leading or part.dataset.transforms:
        raise UsageError(
            f"{part.name} has Python code or transforms of its own, which cannot be applied to "
            "only a part of a record. Zip the stored data directly"
        )
    usual = [each for each in part.dataset.schema if not each.on_request]
    own = [each.name for each in usual]
    if field is None:
        return {name: name for name in own}
    files = [x.name for x in usual if x.kind in SPATIAL_KINDS or x.role in ("audio", "video")]
    candidates = [field] if field in own else files or own
    # A folder that is zipped as "depth" gives its images, even if its metadata has that column.
    is_offered = any(each.name == field for each in part.dataset.schema)
    if is_offered and (is_repeated or field == "text" or len(candidates) != 1):
        candidates = [field]
    if len(candidates) != 1:
        raise UsageError(
            f"{part.name} has the fields {own}, so it is not clear which is {field!r}. Use one of "
            "those names, choose an array with `select`, or give `zip` as a list to keep them all"
        )
    return {field: candidates[0]}


def _further(part: Part, parts: Sequence[Part]) -> frozenset[str]:
    """The part's fields that are served on request, unless another part has one of that name."""
    taken = {field.name for x in parts if x is not part for field in x.dataset.schema}
    return frozenset(x.name for x in part.dataset.schema if x.on_request and x.name not in taken)


def _require_distinct(parts: Sequence[Part], names: Sequence[Mapping[str, str]]) -> None:
    owners: dict[str, Part] = {}
    for part, own in zip(parts, names, strict=True):
        for name in own:
            if (owner := owners.setdefault(name, part)) is not part:
                raise UsageError(
                    f"{owner.name} and {part.name} both have a field {name!r}. Give `zip` as a "
                    'dict or TOML table of named parts, such as {image = "...", mask = "..."}'
                )


def _require_equal_lengths(
    parts: Sequence[Part], specs: Sequence[DatasetSpec], progress: Progress
) -> None:
    first = parts[0]
    for part, spec in zip(parts, specs, strict=True):
        if part.dataset.length == first.dataset.length:
            continue
        is_longer = part.dataset.length > first.dataset.length
        shorter, longer, path = (
            (first, part, spec.path) if is_longer else (part, first, specs[0].path)
        )
        advice = kinds_of_file(longer, path, shorter.dataset.length, progress) or (
            f"{unpaired_example(first, part, progress)}. Add or remove records until they match"
        )
        raise DatasetError(
            f"the parts of a zip must be equally long, but {first.name} has "
            f"{first.dataset.length:,} records and {part.name} has {part.dataset.length:,}{advice}"
        )


def _orders(parts: Sequence[Part], pair_by: str | None, progress: Progress) -> list[Indices | None]:
    """Return each part's order of records, to match the first part whose records have names."""
    named = [x for x in parts if pair_by == "key" or (pair_by is None and has_names(x))]
    return [
        matching_records(named[0], part, progress) if part in named[1:] else None for part in parts
    ]


class ZipDataset(Dataset):
    """Joins one record of each part into one record, and reads only the parts in use."""

    format = "zip"

    def __init__(self, parts: Sequence[Part], mappings: Sequence[PartMapping]) -> None:
        datasets = [part.dataset for part in parts]
        primary = next((n for n, part in enumerate(parts) if has_names(part)), 0)
        self._key_part = datasets[primary], mappings[primary]
        self.length = datasets[0].length
        self.part_lengths = (
            datasets[primary].part_lengths if mappings[primary].order is None else ()
        )
        in_order = (x.spans for x, own in zip(datasets, mappings, strict=True) if own.order is None)
        self.spans = next(filter(None, in_order), ())
        self.fingerprint = fingerprint_of(
            "zip",
            [(x.fingerprint, own.usual) for x, own in zip(datasets, mappings, strict=True)],
            [x.order is not None and hashlib.sha256(x.order.data).hexdigest() for x in mappings],
        )
        self.defaults = shared_defaults(datasets)
        constants: dict[str, Any] = {}
        for number, dataset in enumerate(datasets):
            for name, value in dataset.constants.items():
                if not equal(constants.setdefault(name, value), value):
                    constants[f"{name}_{number}"] = value
        self.constants = constants
        self.facts = {"parts": {part.name: part.dataset.format for part in parts}}
        for dataset, mapping in zip(datasets, mappings, strict=True):
            if "label" in mapping.names.values() and (classes := classes_of(dataset)):
                self.facts = {**self.facts, "classes": list(classes)}
        self._use(list(zip(parts, mappings, strict=True)))

    def _use(self, parts: Sequence[tuple[Part, PartMapping]]) -> None:
        self._parts = [
            (x.only([*mapping.names.values()]), mapping) for x, mapping in parts if mapping.names
        ]
        schema: list[Field] = []
        for part, mapping in self._parts:
            own = {field.name: field for field in part.dataset.schema}
            schema += [
                replace(own[stored], name=name, on_request=name in mapping.on_request)
                for name, stored in mapping.names.items()
            ]
        self.schema = tuple(schema)
        self.compressed = any(part.dataset.compressed for part, _ in self._parts)

    def reads(self, records: Indices) -> list[Read]:
        return [read for part, mapping in self._parts for read in part.reads(mapping.own(records))]

    def keys(self, records: Indices) -> list[str]:
        dataset, mapping = self._key_part
        return dataset.keys(mapping.own(records))

    def decoder(self) -> Decoder:
        return _ZipDecoder(tuple((part.decoder, mapping) for part, mapping in self._parts))

    def only(self, fields: Sequence[str]) -> Dataset:
        def kept(mapping: PartMapping) -> PartMapping:
            return replace(mapping, names={a: b for a, b in mapping.names.items() if a in fields})

        narrowed = copy.copy(self)
        narrowed._use([(part, kept(mapping)) for part, mapping in self._parts])
        return narrowed

    def prepare(self) -> None:
        for part, _ in self._parts:
            part.dataset.prepare()

    def chunks(self, records: Indices) -> Indices | None:
        """Use the chunks of the part that puts the records in the fewest groups."""
        found = (part.dataset.chunks(mapping.own(records)) for part, mapping in self._parts)
        groupings = [chunks for chunks in found if chunks is not None]
        if len(groupings) > 1:
            groupings.sort(key=lambda chunks: len(np.unique(chunks)))
        return groupings[0] if groupings else None


@dataclass(frozen=True)
class _ZipDecoder(JoinedDecoder):
    parts: tuple[tuple[PartDecoder, PartMapping], ...]

    def read_count(self, records: Indices) -> int:
        return sum(part.read_count(mapping.own(records)) for part, mapping in self.parts)

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        left, columns = list(reads), {}
        for part, mapping in self.parts:
            own = part.take(mapping.own(records), left)
            columns.update({name: own[stored] for name, stored in mapping.names.items()})
        return columns
