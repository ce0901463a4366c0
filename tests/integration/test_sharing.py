"""Jobs with the same recipe and seed get one decode between them."""

import itertools

import pytest

from dataserver_client import BadRecordError
from dataserver_client import transforms as T
from support.daemon import Daemon, digest, digests, eventually

RECIPE = {"batch_size": 4, "shuffle": True, "transforms": T.RandomResizedCrop(64)}


@pytest.fixture(scope="module")
def uncached(served):
    with Daemon(*served, "--pixel-cache=0", tcp=True) as daemon:
        yield daemon


def batches_of(loader, epochs=4):
    return itertools.chain(*[loader] * epochs)


def bytes_read(daemon):
    return sum(source["bytes_read"] for source in daemon.status()["sources"])


def test_equal_batches_are_made_once_and_stay_private(uncached):
    began = bytes_read(uncached)
    expected = digests(uncached.loader("large", **RECIPE), 4)
    alone = bytes_read(uncached) - began
    servers = [uncached.endpoint, uncached.tcp, uncached.endpoint]
    loaders = [uncached.loader("large", **RECIPE, server=server) for server in servers]
    for wanted, *batches in zip(expected, *map(batches_of, loaders), strict=True):
        for batch in batches:
            assert digest(batch) == wanted
            batch.image[:] = 0
    assert bytes_read(uncached) - began - alone < 1.4 * alone
    assert uncached.status()["caches"]["shared"]["hit_rate"] > 0.5
    for loader in loaders:
        loader.close()
    eventually(lambda: not uncached.status()["caches"]["shared"]["bytes"])


def test_a_job_goes_on_when_its_twin_leaves(uncached):
    expected = digests(uncached.loader("large", **RECIPE), 4)
    with uncached.loader("large", **RECIPE) as staying:
        batches, seen = batches_of(staying), []
        for _ in range(3):
            with uncached.loader("large", **RECIPE, prefetch=12) as leaving:
                seen.append(digest(next(batches)))
                leaving.load_state_dict(staying.state_dict())
                assert digest(next(iter(leaving))) == expected[len(seen)]
            seen += [digest(next(batches)) for _ in range(7)]
        assert seen + [digest(batch) for batch in batches] == expected


def test_nothing_is_kept_for_ranks_or_other_seeds(uncached):
    before = uncached.status()["caches"]["shared"]["hits"]
    variants = [{"rank": 0, "world_size": 2}, {"rank": 1, "world_size": 2}, {"seed": 1}]
    loaders = [uncached.loader("large", **RECIPE, **variant) for variant in variants]
    for batches in zip(*loaders, strict=False):
        assert len(set(map(digest, batches))) == 3
    assert uncached.status()["caches"]["shared"] | {"hit_rate": 0} == {
        "bytes": 0,
        "hits": before,
        "hit_rate": 0,
    }
    for loader in loaders:
        loader.close()


def test_each_twin_keeps_its_own_error_policy(uncached):
    options = {"batch_size": 4, "records": slice(1, None)}
    skipping = uncached.loader("flawed", **options, on_error="skip")
    with skipping, uncached.loader("flawed", **options) as raising:
        sizes = []
        with pytest.raises(BadRecordError, match="record 17"):
            for batch, _ in zip(skipping, raising, strict=True):
                sizes.append(len(batch.label))
        assert sizes == [4] * 4
        assert skipping.stats()["skipped"] == 2
