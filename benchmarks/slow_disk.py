"""`dataserver`, with each LMDB on a simulated disk of its own.

Usage: python -m benchmarks.slow_disk DISK_AS_JSON FLAG_FOLDER serve ...
A disk stalls while FLAG_FOLDER has a file with the name of its database.
"""

import functools
import json
import sys
import threading
import time
from collections import OrderedDict
from pathlib import Path

_NEIGHBOURS_BYTES = 64 << 10  # the head passes over a gap this short without a seek


class Disk:
    """One head behind a page cache. It serves requests as they come, each in order of offset."""

    def __init__(self, seek_s, bytes_per_s, cache_bytes):
        self._seek_s, self._bytes_per_s, self._room = seek_s, bytes_per_s, cache_bytes
        self._head = float("inf")
        self._free_at = 0.0
        self._cache = OrderedDict()  # offset: (size, when it arrives), oldest first
        self._lock = threading.Lock()

    def request(self, offsets, sizes, now):
        """Queue whatever is neither cached nor on its way. Returns when all will have arrived."""
        done = now
        with self._lock:
            for offset, size in sorted(zip(offsets, sizes, strict=True)):
                done = max(done, (self._cache.get(offset) or self._fetch(offset, size, now))[1])
        return done

    def _fetch(self, offset, size, now):
        gap = offset - self._head
        moving_s = gap / self._bytes_per_s if 0 <= gap <= _NEIGHBOURS_BYTES else self._seek_s
        self._free_at = max(self._free_at, now) + moving_s + size / self._bytes_per_s
        self._head = offset + size
        self._cache[offset] = fetched = (size, self._free_at)
        self._room -= size
        while self._room < 0:
            self._room += self._cache.popitem(last=False)[1][0]
        return fetched


def main():
    from dataserver import cli
    from dataserver.sources.lmdb import LmdbSource

    settings, flags = json.loads(sys.argv.pop(1)), Path(sys.argv.pop(1))
    disk_of = functools.cache(lambda path: Disk(**settings))
    real_read = LmdbSource.read

    def request(source, entries):
        offsets, sizes = source.index.take("offsets", entries), source.sizes(entries)
        return disk_of(source.path).request(offsets.tolist(), sizes.tolist(), time.monotonic())

    def read(source, entries, into, starts):
        while (flags / source.path.name).exists():
            time.sleep(0.005)
        done = request(source, entries)
        real_read(source, entries, into, starts)
        time.sleep(max(done - time.monotonic(), 0))

    LmdbSource.read, LmdbSource.advise = read, request
    cli.main()


if __name__ == "__main__":
    main()
