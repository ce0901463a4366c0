"""What all layouts share: a record is one entry of each of a few parts of a database."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from dataserver.codecs.images import open_image
from dataserver.codecs.signatures import image_format
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext, fingerprint_of, key_text
from dataserver.sources.base import Read, RecordBytes, Source, evenly_spaced, fetch
from dataserver.sources.key_value import KeyValueSource
from dataserver_client.common.schema import Bytes, Columns, Field, Indices
from dataserver_client.errors import DatasetError

log = logging.getLogger("dataserver")

OTHER_WAYS = (
    'format = "raw" to get each key and value as bytes, or `decoder` to a Python function that '
    "makes a sample of them"
)
_SAMPLED_RECORDS = 64
_SAMPLED_BYTES = 8 << 20

# For each record, its entry. It runs on the event loop.
Entries: TypeAlias = Callable[[Indices], Indices]


class KeyGroup(NamedTuple):
    """One entry of each record, and the fields that it holds."""

    source: Source
    entries: Entries
    fields: tuple[Field, ...]
    decode: Callable[[RecordBytes], Columns]  # pickled to the workers
    compressed: bool = False


class KeyValueDataset(Dataset):
    """The first part names the records. `choices` are the settings that picked the parts."""

    def __init__(
        self,
        format: str,
        target: OpenContext,
        length: int,
        parts: Sequence[KeyGroup],
        warnings: Sequence[str] = (),
        **choices: Any,
    ) -> None:
        database, spec = database_of(target), target.spec
        self.format, self.length, self._naming = format, length, parts[0]
        self._use(parts)
        self.fingerprint = fingerprint_of(
            format, database.fingerprint, length, spec.exif_orientation, spec.stored_color, choices
        )
        self.facts = {"storage": database.storage, "bytes": database.index.metadata["bytes"]}
        self.facts |= choices | ({"warnings": list(warnings)} if warnings else {})
        for warning in warnings:
            log.warning("%s: %s", database.path, warning)

    def _use(self, parts: Sequence[KeyGroup]) -> None:
        self._parts = parts
        self.schema = tuple(field for part in parts for field in part.fields)
        self.compressed = any(part.compressed for part in parts)

    def reads(self, records: Indices) -> list[Read]:
        return [Read(part.source, part.entries(records)) for part in self._parts]

    def keys(self, records: Indices) -> list[str]:
        return [key_text(key) for key in self._naming.source.keys(self._naming.entries(records))]

    def decoder(self) -> Decoder:
        return _PartsDecoder(tuple(part.decode for part in self._parts))

    def only(self, fields: Sequence[str]) -> Dataset:
        narrowed = copy.copy(self)
        narrowed._use([p for p in self._parts if any(field.name in fields for field in p.fields)])
        return narrowed


@dataclass(frozen=True)
class _PartsDecoder:
    parts: tuple[Callable[[RecordBytes], Columns], ...]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns: Columns = {}
        for decode, packed in zip(self.parts, reads, strict=True):
            columns |= decode(packed)
        return columns


def database_of(target: OpenContext) -> KeyValueSource:
    if target.database is None:
        raise DatasetError(f"{target.path} is not an LMDB or a LevelDB; leave out `format`")
    return target.database


def named(database: KeyValueSource) -> str:
    return f"the {database.storage} {database.path}"


def has_key(target: OpenContext, key: bytes) -> bool:
    return target.database is not None and target.database.find(key) is not None


def every_entry(records: Indices) -> Indices:
    return records


def sampled(database: KeyValueSource, entries: Entries, length: int) -> Indices:
    """The entries of a spread of records: fewer if they are large."""
    chosen = entries(evenly_spaced(length, _SAMPLED_RECORDS))
    affordable = _SAMPLED_BYTES * len(chosen) // max(int(database.sizes(chosen).sum()), 1)
    return chosen[evenly_spaced(len(chosen), max(affordable, 4))]


def sample(database: KeyValueSource, entries: Entries, length: int) -> list[Bytes]:
    return values_of(fetch(database, sampled(database, entries, length)))


def values_of(packed: RecordBytes) -> list[Bytes]:
    return [packed[row] for row in range(len(packed))]


def mostly_images(values: Sequence[Bytes]) -> bool:
    return 2 * sum(image_format(value[:32].tobytes()) is not None for value in values) > len(values)


def image_part(target: OpenContext, entries: Entries) -> KeyGroup:
    """Entries that are image files."""
    decode = partial(_images, target.spec.exif_orientation)
    field = Field("image", "image", "uint8", None, "rgb")
    return KeyGroup(database_of(target), entries, (field,), decode, compressed=True)


def _images(exif_orientation: bool, packed: RecordBytes) -> Columns:
    return {"image": [open_image(value, exif_orientation) for value in values_of(packed)]}
