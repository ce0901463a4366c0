"""The base class of all shard formats, which is a dataset over a RangeSource."""

import copy
from abc import ABC
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from dataserver.datasets.base import Dataset
from dataserver.datasets.context import fingerprint_of, key_text
from dataserver.datasets.media import SUFFIXES as MEDIA_SUFFIXES
from dataserver.sources.base import evenly_spaced, fetch
from dataserver.sources.ranges import RangeSource
from dataserver_client.common.schema import SPATIAL_KINDS, Bytes, Field, Indices

SHARD_SETTINGS = ("path", "readers", "select", "exif_orientation", "stored_color")
_COMPARED_SIZES = 1 << 16
_SAMPLED_BYTES = 4 << 20
_LEAST_SAMPLED, _MOST_SAMPLED = 16, 256


class ShardDataset(Dataset, ABC):
    """A source's records in their stored order. A subclass reads what `schema` needs."""

    reads_by_row = True

    def __init__(
        self, format: str, source: RangeSource, schema: Iterable[Field], *settings: object
    ) -> None:
        """`settings` are the other values that affect the records, for the fingerprint."""
        self.format, self.source, self.length = format, source, source.count
        self.fingerprint = fingerprint_of(source.fingerprint, *settings)
        self.spans = source.spans()
        self.facts: dict[str, Any] = {"bytes": source.stored_bytes, "shards": len(source.shards)}
        self._use(tuple(schema))

    def _use(self, schema: tuple[Field, ...]) -> None:
        self.schema = schema
        self.compressed = any(x.kind in SPATIAL_KINDS or x.role in MEDIA_SUFFIXES for x in schema)

    def keys(self, records: Indices) -> list[str]:
        return [key_text(key) for key in self.source.record_keys(records)]

    def only(self, fields: Sequence[str]) -> Self:
        narrowed = copy.copy(self)
        narrowed._use(tuple(field for field in self.schema if field.name in fields))
        return narrowed


def sample_of(source: RangeSource, part: str) -> list[Bytes]:
    """Return evenly spaced values of a part, and a short and a long one, to learn its form from.

    If the values differ in size at all, so do those of the sample.
    """
    records = np.union1d(evenly_spaced(source.count, _COMPARED_SIZES), source.telling_records(part))
    sizes = source.sizes(source.entries(records, part))
    records, sizes = records[sizes > 0], sizes[sizes > 0]
    if not len(records):
        return []
    among = len(records)
    if any(whole for _, whole in source.spans()):  # Sampling a shard means unpacking it.
        shards = source.shards_of(records)
        among = int(shards.searchsorted(shards[:_LEAST_SAMPLED][-1], "right"))
    count = min(max(_SAMPLED_BYTES // int(sizes.mean()), _LEAST_SAMPLED), _MOST_SAMPLED)
    chosen = np.union1d(evenly_spaced(among, count), [sizes.argmin(), sizes.argmax()])
    raw = fetch(source, source.entries(records[chosen], part))
    return [raw[row] for row in range(len(raw))]
