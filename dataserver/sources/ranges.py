"""Records in shards: joins a format, which finds their bytes, to a store, which fetches them."""

import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataserver.sources.base import Progress, Read, Source, evenly_spaced
from dataserver.sources.extents import grouped
from dataserver.sources.file_set import FileSet
from dataserver.sources.index import build_index, load_index
from dataserver.sources.range_index import (
    IN_INDEX,
    IN_SHARD,
    IN_UNIT,
    NUMBER_BYTES,
    VERSION,
    IndexBuilder,
    PackedColumns,
)
from dataserver.sources.registry import Opener
from dataserver.sources.scanner import Scanner, Shard
from dataserver.sources.store import Ranges, Store, StoredObject
from dataserver.sources.unit_cache import UNITS, Unit, unpacked_limit
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DataChangedError, DatasetError

_CHECKED_SHARDS = 1000


def open_ranges(
    files: FileSet, shards: Sequence[StoredObject], scanner: Scanner, opener: Opener
) -> "RangeSource":
    """Return the source of these shards, which is shared if one is open already."""
    if not shards:
        raise DatasetError(f"{files.title} holds no files of that format; leave out `format`")
    name = "ranges", *scanner.identity, _digest([stored.name for stored in shards])
    stamp = VERSION, _digest(shards)

    def build() -> RangeSource:
        return RangeSource(files.title, files.store, shards, scanner, name, stamp, opener.progress)

    return opener.open_keyed((name, stamp, files.store.identity), build)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


class RangeSource(Source):
    """With k parts, record r has the k entries from k * r on."""

    def __init__(
        self,
        title: str,
        store: Store,
        shards: Sequence[StoredObject],
        scanner: Scanner,
        name: Sequence[object],
        stamp: object,
        progress: Progress,
    ) -> None:
        self.path, self.store, self.shards = title, store, shards
        self.readers, self.remote = store.readers, store.remote
        self.index_name, self.index_stamp = name, stamp
        self._scanner = scanner
        self._owner = object()
        self._has_changed = False
        UNITS.join(self._owner)
        try:
            if (index := load_index(name, stamp)) is None:
                builder = IndexBuilder(len(shards), self._shard, scanner, store.scanners, progress)
                index = build_index(name, stamp, builder.chunks, lambda _: builder.metadata)
            self.index, self.fingerprint = index, index.metadata["fingerprint"]
            # The names of the parts, each with the number of records in which it is not empty.
            self.parts: dict[str, int] = index.metadata["parts"]
            self.facts: list[dict[str, Any]] = index.metadata["facts"]  # one for each shard
            self.firsts = index.whole("firsts")  # each shard's first record, and then the count
            self.count = int(self.firsts[-1])
            if not self.count:
                raise DatasetError(f"{title} holds no {scanner.records}; check what wrote it")
            self._names, self._width = list(self.parts), max(len(self.parts), 1)
            self._offsets = PackedColumns(index, "offsets")
            self._sizes = PackedColumns(index, "sizes")
            self._key_bounds = PackedColumns(index, "key_bounds")
            self._places = index.whole("places")
            self._is_plain = not self._places.any()
            self._unit_starts = index.whole("unit_starts")
            self._first_units = index.whole("first_units")
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return self.count * self._width

    @property
    def stored_bytes(self) -> int:
        return sum(stored.size for stored in self.shards)

    def entries(self, records: Indices, part: str) -> Indices:
        return records * self._width + self._names.index(part)

    def read_of(self, records: Indices, part: str) -> Read:
        return Read(self, self.entries(records, part))

    def shards_of(self, records: Indices) -> Indices:
        return self.firsts.searchsorted(records, "right") - 1

    def telling_records(self, part: str) -> Indices:
        """Return each shard's first record, and all records of one shard where the size varies."""
        columns = self.entries(np.arange(len(self.shards)), part)
        varying = np.flatnonzero(self._sizes.varies(columns))[:1]
        firsts = self.firsts[self.firsts < self.count]
        return np.concatenate([firsts, *(np.arange(*self.firsts[n : n + 2]) for n in varying)])

    def spans(self) -> tuple[tuple[int, bool], ...]:
        """Return `Dataset.spans` for a dataset of these records in this order."""
        packed = (self._places.reshape(len(self.shards), -1) == IN_UNIT).any(axis=1)
        lengths = np.diff(self._unit_starts, append=self.count)
        whole = np.repeat(packed, np.diff(self._first_units))
        return tuple(zip(lengths[lengths > 0].tolist(), whole[lengths > 0].tolist(), strict=True))

    def sizes(self, entries: Indices) -> Indices:
        _, columns, rows = self._locate(entries)
        return self._sizes.take(columns, rows)

    def keys(self, entries: Indices) -> list[bytes]:
        return self.record_keys(entries // self._width)

    def record_keys(self, records: Indices) -> list[bytes]:
        shards = self.shards_of(records)
        rows = records - self.firsts[shards]
        starts, stops = (self._key_bounds.take(shards, rows + step) for step in (0, 1))
        keys = self.index.slices("keys", starts, np.maximum(stops - 1, starts))
        for n in np.flatnonzero(starts == stops).tolist():
            name = os.fsencode(self.shards[shards[n]].name.rpartition("/")[2])
            keys[n] = b"%s[%d]" % (name, rows[n])
        return keys

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        ranges, columns = self._ranges(entries)
        try:
            if self._is_plain and ranges.sizes.all():
                self.store.read(ranges, into, starts)
                return
            places = np.where(ranges.sizes > 0, self._places[columns], -1)
            if len(rows := np.flatnonzero(places == IN_SHARD)):
                self.store.read(_some(ranges, rows), into, starts[rows])
            if len(rows := np.flatnonzero(places == IN_INDEX)):
                content = ranges.offsets[rows, None].astype("<i8").view(np.uint8)
                into[starts[rows, None] + np.arange(NUMBER_BYTES)] = content
            units = list(self._units(entries, ranges, np.flatnonzero(places == IN_UNIT)))
            # Cached units are read first, before the others can push them out of the cache.
            units.sort(key=lambda pair: not UNITS.holds(pair[0]))
            for number, (unit, rows) in enumerate(units):
                for later, _ in units[number + 1 : number + 4]:
                    if not UNITS.holds(later):
                        UNITS.announce(later)
                UNITS.gather(unit, ranges.offsets[rows], ranges.sizes[rows], into, starts[rows])
            if units or IN_INDEX in places:
                self.verify(entries)
        except DataChangedError:
            self._has_changed = True
            raise

    def advise(self, entries: Indices) -> None:
        ranges, columns = self._ranges(entries)
        places = np.where(ranges.sizes > 0, self._places[columns], -1)
        if len(rows := np.flatnonzero(places == IN_SHARD)):
            self.store.advise(_some(ranges, rows))
        for unit, _ in self._units(entries, ranges, np.flatnonzero(places == IN_UNIT)):
            UNITS.announce(unit)

    def verify(self, entries: Indices) -> None:
        numbers = set(self.shards_of(entries // self._width).tolist())
        self.store.verify([self.shards[number] for number in numbers])

    def changed(self) -> bool:
        try:
            some = evenly_spaced(len(self.shards), _CHECKED_SHARDS).tolist()
            self.store.verify([self.shards[number] for number in some])
        except (DataChangedError, OSError):
            return True
        return self._has_changed or self.index.discarded

    def outdated(self, progress: Progress) -> bool:
        """The shards' versions are part of the key that this source was found by."""
        return self._has_changed or self.index.discarded

    def close(self) -> None:
        UNITS.leave(self._owner)

    def _locate(self, entries: Indices) -> tuple[Indices, Indices, Indices]:
        records, parts = np.divmod(entries, self._width)
        shards = self.shards_of(records)
        return shards, shards * self._width + parts, records - self.firsts[shards]

    def _ranges(self, entries: Indices) -> tuple[Ranges, Indices]:
        shards, columns, rows = self._locate(entries)
        offsets, sizes = self._offsets.take(columns, rows), self._sizes.take(columns, rows)
        return Ranges(self.shards, shards, offsets, sizes), columns

    def _units(
        self, entries: Indices, ranges: Ranges, rows: Indices
    ) -> Iterator[tuple[Unit, Indices]]:
        """Group some rows by the unit that holds them."""
        records, parts = np.divmod(entries[rows], self._width)
        units = self._unit_starts.searchsorted(records, "right") - 1
        by_part = self._scanner.units_by_part
        for number, chosen in grouped(units * self._width + parts * by_part):
            unit, part = divmod(number, self._width)
            shard = int(ranges.numbers[rows[chosen][0]])
            own = unit - int(self._first_units[shard])
            yield self._unit(shard, own, self._names[part] if by_part else None), rows[chosen]

    def _unit(self, shard: int, unit: int, part: str | None) -> Unit:
        stored = self.shards[shard]
        unpack = functools.partial(self._scanner.unpack, self.store, stored, unit, part)
        limit = unpacked_limit(stored.size)
        return Unit(self._owner, (shard, unit, part), stored.name, limit, unpack)

    def _shard(self, number: int) -> Shard:
        return Shard(
            self.shards[number], self.store, lambda: UNITS.open(self._unit(number, 0, None))
        )


def _some(ranges: Ranges, rows: Indices) -> Ranges:
    return Ranges(ranges.objects, ranges.numbers[rows], ranges.offsets[rows], ranges.sizes[rows])
