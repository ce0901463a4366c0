"""The base of all key-value layouts. A record has one entry from each of a few key groups."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataserver.codecs.images import open_image
from dataserver.codecs.signatures import image_format
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext, fingerprint_of, key_text
from dataserver.sources.base import Read, RecordBytes, Source, evenly_spaced, fetch
from dataserver.sources.key_value import KeyValueSource
from dataserver_client.common.schema import Array, Bytes, Columns, Field, Indices
from dataserver_client.errors import DatasetError

log = logging.getLogger("dataserver")

OTHER_WAYS = (
    'format = "raw" to get each key and value as bytes, or `decoder` to a Python function that '
    "makes a sample from them"
)
_SAMPLED_RECORDS = 64
_SAMPLED_BYTES = 8 << 20

# This maps records to their entries. It runs on the event loop.
Entries: TypeAlias = Callable[[Indices], Indices]


class KeyGroup(NamedTuple):
    """A group of keys with one entry for each record, and the fields that those entries hold."""

    source: Source
    entries: Entries
    fields: tuple[Field, ...]
    decode: Callable[[RecordBytes], Columns]  # pickled to the workers
    compressed: bool = False


class KeyValueDataset(Dataset):
    """The first group's keys name the records. `choices` are settings that picked the groups."""

    reads_by_row = True

    def __init__(
        self,
        format: str,
        context: OpenContext,
        length: int,
        groups: Sequence[KeyGroup],
        warnings: Sequence[str] = (),
        **choices: Any,
    ) -> None:
        database, spec = database_of(context), context.spec
        self.format, self.length, self._key_group = format, length, groups[0]
        self._use(groups)
        self.fingerprint = fingerprint_of(
            format, database.fingerprint, length, spec.exif_orientation, spec.stored_color, choices
        )
        self.facts = {"storage": database.storage, "bytes": database.index.metadata["bytes"]}
        self.facts |= choices | ({"warnings": list(warnings)} if warnings else {})
        for warning in warnings:
            log.warning("%s: %s", database.path, warning)

    def _use(self, groups: Sequence[KeyGroup]) -> None:
        self._groups = groups
        self.schema = tuple(field for group in groups for field in group.fields)
        self.compressed = any(group.compressed for group in groups)

    def reads(self, records: Indices) -> list[Read]:
        return [Read(group.source, group.entries(records)) for group in self._groups]

    def keys(self, records: Indices) -> list[str]:
        return [
            key_text(key) for key in self._key_group.source.keys(self._key_group.entries(records))
        ]

    def decoder(self) -> Decoder:
        return _GroupsDecoder(tuple(group.decode for group in self._groups))

    def lengths(self, field: str) -> Array | None:
        if self.format != "raw":
            return None
        (group,) = (group for group in self._groups if group.fields[0].name == field)
        return group.source.sizes(group.entries(np.arange(self.length))).astype(np.float64)

    def only(self, fields: Sequence[str]) -> Dataset:
        narrowed = copy.copy(self)
        narrowed._use([p for p in self._groups if any(field.name in fields for field in p.fields)])
        return narrowed


@dataclass(frozen=True)
class _GroupsDecoder:
    groups: tuple[Callable[[RecordBytes], Columns], ...]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns: Columns = {}
        for decode, raw in zip(self.groups, reads, strict=True):
            columns |= decode(raw)
        return columns


def database_of(context: OpenContext) -> KeyValueSource:
    if context.database is None:
        raise DatasetError(f"{context.path} is not an LMDB or a LevelDB; leave out `format`")
    return context.database


def title_of(database: KeyValueSource) -> str:
    return f"the {database.storage} {database.path}"


def has_key(context: OpenContext, key: bytes) -> bool:
    return context.database is not None and context.database.find(key) is not None


def every_entry(records: Indices) -> Indices:
    return records


def sampled_entries(database: KeyValueSource, entries: Entries, length: int) -> Indices:
    """Return the entries of evenly spaced records, and fewer of them if they are large."""
    chosen = entries(evenly_spaced(length, _SAMPLED_RECORDS))
    affordable = _SAMPLED_BYTES * len(chosen) // max(int(database.sizes(chosen).sum()), 1)
    return chosen[evenly_spaced(len(chosen), max(affordable, 4))]


def sample(database: KeyValueSource, entries: Entries, length: int) -> list[Bytes]:
    return values_of(fetch(database, sampled_entries(database, entries, length)))


def values_of(raw: RecordBytes) -> list[Bytes]:
    return [raw[row] for row in range(len(raw))]


def mostly_images(database: KeyValueSource, entries: Entries, length: int) -> bool:
    values = sample(database, entries, length)
    return 2 * sum(image_format(value[:32].tobytes()) is not None for value in values) > len(values)


def image_group(context: OpenContext, entries: Entries) -> KeyGroup:
    """Describe entries that are image files."""
    decode = partial(_images, context.spec.exif_orientation)
    field = Field("image", "image", "uint8", None, "rgb")
    return KeyGroup(database_of(context), entries, (field,), decode, compressed=True)


def _images(exif_orientation: bool, raw: RecordBytes) -> Columns:
    return {"image": [open_image(value, exif_orientation) for value in values_of(raw)]}
