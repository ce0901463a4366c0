"""Datasets side by side, as the fields of one record."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.classes import classes_of
from dataserver.datasets.combine.kinds import with_kinds
from dataserver.datasets.combine.pairs import has_names, matching_records, unpaired_example
from dataserver.datasets.combine.parts import (
    JoinedDecoder,
    Part,
    PartDecoder,
    equal,
    open_part,
    shared_defaults,
)
from dataserver.datasets.context import OpenContext, fingerprint_of
from dataserver.sources.base import Progress, Read, RecordBytes
from dataserver_client.common.schema import SPATIAL_KINDS, Columns, Field, Indices
from dataserver_client.errors import DatasetError, UsageError


@dataclass(frozen=True)
class _PartMapping:
    """Which of a part's fields and records make up those of the zip."""

    names: Mapping[str, str]  # for each field of the zip, the part's own
    order: Indices | None  # the part's record for each of the zip's, unless it is the same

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
    names = [_names(part, field) for part, field in zip(parts, fields, strict=True)]
    _require_distinct(parts, names)
    orders = _orders(parts, spec.pair_by, context.opener.progress)
    zipped = ZipDataset(parts, list(map(_PartMapping, names, orders)))
    # A field named `mask` is taken for a mask. As an image it would be made RGB and blurred.
    is_implied = any((field.name, field.kind) == ("mask", "image") for field in zipped.schema)
    kinds: dict[str, str] = {"mask": "mask"} if is_implied else {}
    return with_kinds(zipped, {**kinds, **(spec.kinds or {})}, spec.channels)


def _names(part: Part, field: str | None) -> dict[str, str]:
    """Map the zip's fields to the part's: all, or for `field` its namesake or only candidate."""
    if part.dataset.leading or part.dataset.transforms:
        raise UsageError(
            f"{part.name} brings Python or transforms of its own, which cannot be applied to "
            "just a part of a record; zip the stored data itself"
        )
    own = [each.name for each in part.dataset.schema]
    if field is None:
        return {name: name for name in own}
    pictures = [each.name for each in part.dataset.schema if each.kind in SPATIAL_KINDS]
    candidates = [field] if field in own else pictures or own
    if len(candidates) != 1:
        raise UsageError(
            f"{part.name} has the fields {own}, so it is not clear which is {field!r}. Use one of "
            "those names, choose an array with `select`, or give `zip` as a list to keep them all"
        )
    return {field: candidates[0]}


def _require_distinct(parts: Sequence[Part], names: Sequence[Mapping[str, str]]) -> None:
    owners: dict[str, Part] = {}
    for part, own in zip(parts, names, strict=True):
        for name in own:
            if (owner := owners.setdefault(name, part)) is not part:
                raise UsageError(
                    f"{owner.name} and {part.name} both have a field {name!r}. Give `zip` as a "
                    'table that names each field, such as {image = "...", mask = "..."}'
                )


def _orders(parts: Sequence[Part], pair_by: str | None, progress: Progress) -> list[Indices | None]:
    """The first part whose records have names sets the order."""
    first = parts[0]
    for part in parts:
        if part.dataset.length != first.dataset.length:
            raise DatasetError(
                f"the parts of a zip must be equally long, but {first.name} has "
                f"{first.dataset.length:,} records and {part.name} has {part.dataset.length:,}"
                f"{unpaired_example(first, part, progress)}. Add or remove records until they match"
            )
    named = [x for x in parts if pair_by == "key" or (pair_by is None and has_names(x))]
    return [
        matching_records(named[0], part, progress) if part in named[1:] else None for part in parts
    ]


class ZipDataset(Dataset):
    """Joins one record of each part into one record, and reads only the parts in use."""

    format = "zip"

    def __init__(self, parts: Sequence[Part], mappings: Sequence[_PartMapping]) -> None:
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
            [(x.fingerprint, mapping.names) for x, mapping in zip(datasets, mappings, strict=True)],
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

    def _use(self, parts: Sequence[tuple[Part, _PartMapping]]) -> None:
        self._parts = [
            (x.only([*mapping.names.values()]), mapping) for x, mapping in parts if mapping.names
        ]
        schema: list[Field] = []
        for part, mapping in self._parts:
            own = {field.name: field for field in part.dataset.schema}
            schema += [replace(own[stored], name=name) for name, stored in mapping.names.items()]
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
        def kept(mapping: _PartMapping) -> _PartMapping:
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
    parts: tuple[tuple[PartDecoder, _PartMapping], ...]

    def read_count(self, records: Indices) -> int:
        return sum(part.read_count(mapping.own(records)) for part, mapping in self.parts)

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        left, columns = list(reads), {}
        for part, mapping in self.parts:
            own = part.take(mapping.own(records), left)
            columns.update({name: own[stored] for name, stored in mapping.names.items()})
        return columns
