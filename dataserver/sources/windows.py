"""Evenly spaced windows of some files. Their places are computed, so they need no index."""

import os

import numpy as np

from dataserver.sources.base import Progress, Source
from dataserver.sources.ranges import RangeSource
from dataserver.sources.store import Ranges
from dataserver_client.common.schema import Bytes, Indices


class WindowSource(Source):
    """Windows of `size` bytes, `stride` bytes apart, within one range of each of the shards."""

    def __init__(
        self, whole: RangeSource, offsets: Indices, lengths: Indices, size: int, stride: int
    ) -> None:
        self.path, self.fingerprint, self.readers = whole.path, whole.fingerprint, whole.readers
        self.store, self.shards, self.remote = whole.store, whole.shards, whole.remote
        self._whole, self._size, self._stride = whole, size, stride
        self.counts = np.maximum((lengths - size) // stride + 1, 0)
        self._ends = np.cumsum(self.counts)
        # Window w of the source lies at its shard's base + w * stride.
        self._bases = offsets - (self._ends - self.counts) * stride

    def __len__(self) -> int:
        return int(self._ends[-1])

    def sizes(self, entries: Indices) -> Indices:
        return np.full(len(entries), self._size)

    def keys(self, entries: Indices) -> list[bytes]:
        shards = self._ends.searchsorted(entries, "right")
        rows = entries - (self._ends - self.counts)[shards]
        return [
            b"%s[%d]" % (os.fsencode(self.shards[shard].name.rpartition("/")[2]), row)
            for shard, row in zip(shards.tolist(), rows.tolist(), strict=True)
        ]

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        self.store.read(self._ranges(entries), into, starts)

    def advise(self, entries: Indices) -> None:
        self.store.advise(self._ranges(entries))

    def changed(self) -> bool:
        return self._whole.changed()

    def outdated(self, progress: Progress) -> bool:
        return self._whole.outdated(progress)

    def close(self) -> None:
        """The source of the whole files is closed by whoever opened it."""

    def _ranges(self, entries: Indices) -> Ranges:
        shards = self._ends.searchsorted(entries, "right")
        offsets = self._bases[shards] + entries * self._stride
        return Ranges(self.shards, shards, offsets, self.sizes(entries))
