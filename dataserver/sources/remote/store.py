"""Object stores and web servers as a Store."""

import _thread
import hashlib
import io
import itertools
import os
import random
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from dataserver.sources.remote.bucket import BucketClient, RemoteObject, split_url, web_origin
from dataserver.sources.remote.disk_cache import DiskCache
from dataserver.sources.remote.fetcher import FETCHER, ObjectRanges
from dataserver.sources.store import Ranges, Store, StoredObject
from dataserver_client.common.folders import cache_folder
from dataserver_client.common.paths import split_paths, title_of
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.common.storage_env import StorageVariables, overridden
from dataserver_client.errors import DatasetError
from dataserver_client.spec import DatasetSpec

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FOUND_AT_ONCE = 64
_LISTED_FROM = 32  # From this many names in one folder, listing the folder is faster.
_WATCH_EVERY_S = 1.0
_REMEMBERED_OBJECTS = 50_000
_FIRST_READ, _LONGEST_READ = 64 << 10, 8 << 20


class RemoteStore(Store):
    """An object's name holds no secret. Its version names the BucketClient that has the secrets."""

    remote = True
    scanners = 32
    readers = 16

    def __init__(self, path: str, spec: DatasetSpec) -> None:
        self._variables = overridden(StorageVariables(), spec.storage_env)
        self._cache = (
            DiskCache(cache_folder() / "objects", spec.disk_cache) if spec.disk_cache else None
        )
        self._lock = threading.Lock()
        self._by_root: dict[str, BucketClient] = {}
        self._by_identity: dict[str, BucketClient] = {}
        self._targets: dict[StoredObject, RemoteObject] = {}
        self._has_found = False
        self._watched_at = time.monotonic()
        self._replaced: list[RemoteObject] = []
        roots = [split_url(url)[0] for url in split_paths(path)]
        # A file beside a shard is named after the shard's name, which lacks password and query.
        origins = dict.fromkeys(map(web_origin, split_paths(path)))
        self._usual_roots = {title_of(x): x for x in origins if title_of(x) not in origins}
        first = self._bucket(roots[0])
        settings = sorted(self._variables.items()), spec.disk_cache, roots, first.access
        self.identity = hashlib.sha256(ascii(settings).encode()).digest()
        weakref.finalize(self, _forget, self._by_root).atexit = False

    def find(self, names: Sequence[str]) -> list[StoredObject | None]:
        places = [self._place(name) for name in names]
        found: dict[tuple[BucketClient, str], RemoteObject | None] = dict(self._listed(places))
        rest = list(dict.fromkeys(place for place in places if place not in found))
        # Without permission to list, a client gets the same answer for missing and forbidden files.
        optional = self._has_found and len(rest) <= 2

        def stat(place: tuple[BucketClient, str]) -> RemoteObject | None:
            return place[0].stat(place[1], optional)

        found.update((place, stat(place)) for place in rest[:1])  # A wrong key costs one request.
        threads = ThreadPoolExecutor(_FOUND_AT_ONCE, "dataserver-finder")
        try:
            found.update(zip(rest[1:], threads.map(stat, rest[1:]), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [self._stored(target) if (target := found[place]) else None for place in places]

    def _listed(
        self, places: list[tuple[BucketClient, str]]
    ) -> Iterator[tuple[tuple[BucketClient, str], RemoteObject]]:
        """Yield the objects that a short listing shows. The others are requested one by one."""
        folders: defaultdict[tuple[BucketClient, str], set[str]] = defaultdict(set)
        for bucket, key in places:
            folders[bucket, key.rpartition("/")[0]].add(key)
        for (bucket, folder), keys in folders.items():
            if len(keys) >= _LISTED_FROM and not bucket.is_web:
                last, most = max(keys), 4 * len(keys) + 999
                with suppress(DatasetError):
                    for target in itertools.islice(
                        bucket.below(folder, min(keys)[:-1] or None), most
                    ):
                        if target.key in keys:
                            yield (bucket, target.key), target
                        if target.key >= last:
                            break

    def walk(self, folder: str, depth: int | None = None) -> Iterator[StoredObject]:
        bucket, prefix = self._place(folder)
        if bucket.is_web and depth is None:
            return  # It is a missing file, or a folder whose metadata names its files.
        for target in bucket.inside(prefix) if depth == 1 else bucket.below(prefix):
            if target.key != prefix:  # A folder may have an empty object as its marker.
                yield self._stored(target)

    def open(self, stored: StoredObject) -> BinaryIO:
        return io.BufferedReader(_RemoteFile(self._target(stored), self._cache))

    def read(self, ranges: Ranges, into: Bytes, starts: Indices) -> None:
        reads = self._by_object(ranges, starts)
        self._watch([read.target for read in reads])
        FETCHER.read(reads, into)

    def advise(self, ranges: Ranges) -> None:
        FETCHER.advise(self._by_object(ranges, ranges.offsets))

    def verify(self, objects: Sequence[StoredObject]) -> None:
        self._watch([self._target(random.choice(objects))] if objects else [])

    def _watch(self, targets: Sequence[RemoteObject]) -> None:
        """Cached reads make no conditional request, so a thread checks one object per second."""
        for target in self._replaced:
            raise target.changed_error()
        if targets and time.monotonic() > self._watched_at + _WATCH_EVERY_S:
            self._watched_at = float("inf")
            with suppress(RuntimeError):  # The system may allow no more threads.
                chosen = (random.choice(targets),)
                threading.Thread(target=self._check, args=chosen, daemon=True).start()

    def _check(self, target: RemoteObject) -> None:
        if target.bucket.has_changed(target):
            self._replaced.append(target)
        self._watched_at = time.monotonic()

    def _by_object(self, ranges: Ranges, starts: Indices) -> list[ObjectRanges]:
        rows: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
        columns = ranges.numbers, ranges.offsets, ranges.sizes, starts
        for number, offset, size, start in zip(*(x.tolist() for x in columns), strict=True):
            rows[number].append((offset, size, start))
        return [
            ObjectRanges(self._target(ranges.objects[number]), self._cache, own)
            for number, own in rows.items()
        ]

    def _place(self, name: str) -> tuple[BucketClient, str]:
        root, key = split_url(name)
        return self._bucket(self._usual_roots.get(root, root)), key

    def _bucket(self, root: str) -> BucketClient:
        with self._lock:
            if root not in self._by_root:
                self._by_root[root] = BucketClient(root, self._variables)
            return self._by_root[root]

    def _stored(self, target: RemoteObject) -> StoredObject:
        bucket, self._has_found = target.bucket, True
        # Each presigned URL has a bucket of its own, though they are all on one server.
        place = f"{bucket.identity}:{target.key}" if bucket.is_web else bucket.identity
        self._by_identity.setdefault(place, bucket)
        if self._cache:
            self._cache.in_use.add(target.identity)
        version = f"{place} {target.modified} {target.tag}"
        return StoredObject(target.name, target.size, version)

    def _target(self, stored: StoredObject) -> RemoteObject:
        if (target := self._targets.get(stored)) is None:
            place, modified, tag = stored.version.split(" ", 2)
            bucket = self._by_identity[place]
            key = stored.name[len(bucket.root) + 1 :]
            if len(self._targets) > _REMEMBERED_OBJECTS:
                self._targets = {}
            target = self._targets[stored] = RemoteObject(
                bucket, key, stored.size, tag, int(modified)
            )
        return target


def _forget(buckets: dict[str, BucketClient]) -> None:
    """Use a new thread, since the garbage collector may call this with the fetcher's lock held."""
    with suppress(RuntimeError):
        _thread.start_new_thread(FETCHER.forget, (set(buckets.values()),))


class _RemoteFile(io.RawIOBase):
    """Fetches more at a time for as long as a parser moves forward in small steps."""

    def __init__(self, target: RemoteObject, cache: DiskCache | None) -> None:
        self.name = target.name
        self._target, self._cache = target, cache
        self._position = self._start = 0
        self._content: Bytes = np.empty(0, np.uint8)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._target.size)[whence]
        if position < 0:
            raise OSError(22, "negative seek position")
        self._position = position
        return position

    def readall(self) -> bytes:
        content = bytearray(max(self._target.size - self._position, 0))
        done = 0
        while done < len(content):
            done += self.readinto(memoryview(content)[done:])
        return bytes(content)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view, position = memoryview(buffer).cast("B"), self._position
        if position >= self._target.size or not len(view):
            return 0
        if not self._start <= position < self._start + len(self._content):
            self._fetch(position, len(view))
        part = self._content.data[position - self._start :][: len(view)]
        view[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _fetch(self, position: int, wanted: int) -> None:
        end = self._start + len(self._content)
        # A request costs about as much as a megabyte does, so a shorter gap is read and not
        # skipped.
        if len(self._content) and 0 <= position - end <= 1 << 20:
            start, stop = end, position + max(wanted, min(4 * len(self._content), _LONGEST_READ))
        else:
            start, stop = position, position + max(wanted, _FIRST_READ)
        content = np.empty(min(stop, self._target.size) - start, np.uint8)
        ranges = ObjectRanges(self._target, self._cache, [(start, len(content), 0)])
        FETCHER.read([ranges], content, keep=True)
        self._start, self._content = start, content
