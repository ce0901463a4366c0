"""What the tests of object storage share."""

import numpy as np

from dataserver.sources.remote.store import RemoteStore
from dataserver.sources.store import Ranges
from dataserver_client import DatasetSpec, Loader
from support.daemon import digests


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def opened(url, **settings):
    """A store, and the object at this URL."""
    store = RemoteStore(url, DatasetSpec(url, **settings))
    return store, store.find([url])[0]


def ranges_of(stored, pairs):
    offsets, sizes = np.array(pairs, np.int64).T
    return Ranges([stored], np.zeros_like(offsets), offsets, sizes)


def read(store, stored, pairs):
    """The bytes at these pairs of an offset and a size, end to end."""
    ranges = ranges_of(stored, pairs)
    into = np.empty(ranges.sizes.sum(), np.uint8)
    store.read(ranges, into, np.cumsum(ranges.sizes) - ranges.sizes)
    return into.tobytes()


def served(path, **options):
    """The fingerprint, and the digests of an epoch's batches."""
    loader = Loader(path, 8, **{"shuffle": True, "pixel_cache": 0, **options})
    return loader.state_dict()["fingerprint"], digests(loader)


def upload(minio, folder, prefix):
    for path in folder.rglob("*"):
        if path.is_file():
            minio.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
