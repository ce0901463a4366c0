"""What a format of shards provides: where in one shard each record's bytes are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from dataserver.sources.compression import decompressed
from dataserver.sources.index import Strings
from dataserver.sources.store import Store, StoredObject
from dataserver.sources.unit_cache import Piece
from dataserver_client.common.schema import Indices


@dataclass(frozen=True)
class Shard:
    """One object, while it is being indexed."""

    stored: StoredObject
    store: Store
    # Returns what `Scanner.unpack` makes of the whole shard, which is then cached as its unit 0.
    open_unpacked: Callable[[], BinaryIO]

    @property
    def name(self) -> str:
        return self.stored.name

    def open(self) -> BinaryIO:
        return self.store.open(self.stored)

    def side_file(self, *names: str) -> bytes | None:
        """The content of the first of these that exists, such as an index beside the shard."""
        try:
            found = next(filter(None, self.store.find(names)), None)
            return found and self.store.content(found)
        except PermissionError:
            return None


@dataclass(frozen=True)
class ShardIndex:
    """One shard's records. A record is made of named parts, which other shards may lack."""

    count: int
    # Each part's offsets and sizes, one of each for every record. A size may be 0.
    ranges: Mapping[str, tuple[Indices, Indices]]
    keys: Strings | None = None  # Without them, a record is called `shard[number]`.
    # Parts that the index itself holds. Each reads as a little-endian int64.
    numbers: Mapping[str, Indices] = field(default_factory=dict)
    # The parts whose offsets count in their unit's unpacked bytes, not in the shard.
    packed: Collection[str] = ()
    # Each unit's first record, ascending from 0. Without them, the whole shard is one unit.
    unit_starts: Indices | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)  # Small JSON data, kept in the index.


class Scanner(ABC):
    """Indexes shards, and unpacks their units. Both run on several threads at once."""

    # Whether each packed part has units of its own, as the columns of a row group have.
    units_by_part = False
    records = "records"  # what a message calls them

    @property
    @abstractmethod
    def identity(self) -> tuple[object, ...]:
        """The index's key: the format, a version, and any setting that changes `scan`."""

    @abstractmethod
    def scan(self, shard: Shard) -> ShardIndex:
        """Index a shard. Raise DatasetError, with its name, if it is cut short or damaged."""

    def unpack(
        self, store: Store, stored: StoredObject, unit: int, part: str | None
    ) -> Iterable[Piece]:
        """Yield a unit's bytes, in bounded pieces so that a decompression bomb can be stopped.

        `unit` counts within the shard, and `part` is None unless `units_by_part` is set.
        """
        with store.open(stored) as file:
            yield from decompressed(file, stored.name)
