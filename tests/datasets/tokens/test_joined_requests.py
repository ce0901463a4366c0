"""Small batches of windows are requested many at a time, which changes none of them."""

import itertools

import numpy as np
import pytest

from dataserver_client import Loader
from dataserver_client.prefetch import joined
from dataserver_client.prefetch.fetcher import Fetcher
from support.routes import assert_same


@pytest.mark.parametrize("last", ["even", "drop", "pad", "wrap"])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (2, 3)])
def test_the_batches_and_states_are_those_of_single_requests(
    tmp_path, monkeypatch, last, rank, world_size
):
    np.arange(361 * 600, dtype=np.uint32).tofile(path := tmp_path / "train.bin")
    monkeypatch.setattr(joined, "_JOINED_ROWS", 16)
    sizes, request = set(), Fetcher.request

    def noted(fetcher, indices, candidates):
        sizes.add(len(indices.records))
        return request(fetcher, indices, candidates)

    def load(**more):
        settings = {"dtype": "uint32", "window": 600, "shuffle": True, "last": last, "workers": 1}
        fields = ("tokens", "key", "record", *["padding"] * (last == "pad"))
        return Loader(path, 4, rank=rank, world_size=world_size, fields=fields, **settings, **more)

    def steps(loader):
        """Every batch is held, while the slots are used again."""
        return [(batch, loader.state_dict()) for batch in itertools.chain(loader, loader)]

    monkeypatch.setattr(Fetcher, "request", noted)
    with load(prefetch=4) as single, load() as loader:
        expected = steps(single)
        assert max(sizes) == 4
        assert_same(steps(loader), expected)
        assert max(sizes) == 16
        for stop in (5, 2, len(loader) + 1):  # These lie within a request.
            loader.load_state_dict(expected[stop][1])
            batches = list(itertools.islice(loader, 7))
            assert_same(batches, [batch for batch, _ in expected[stop + 1 : stop + 8]])
