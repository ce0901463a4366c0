"""A batch depends on the data, the recipe and its place, and on nothing else."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver_client import Loader, UsageError
from dataserver_client import transforms as T
from support.daemon import Daemon, digest, digests

RECIPES = {
    "large": [T.RandomResizedCrop(56), T.RandomHorizontalFlip()],
    "photos": [T.Resize(40), T.RandomCrop(32, padding=2), T.Normalize([0.4, 0.5, 0.6], 0.2)],
    "raw": [T.RandomCrop(32), T.RandomVerticalFlip()],
}


def recipe(name):
    return {
        "batch_size": 16,
        "shuffle": True,
        "seed": 7,
        "transforms": RECIPES[name],
        "color": "rgb",
    }


def three_epochs(daemon, **options):
    return {name: digests(daemon.loader(name, **recipe(name), **options), 3) for name in RECIPES}


@pytest.fixture(scope="module")
def expected(served):
    """By the plainest route: one worker, no extension and no cache."""
    with Daemon(*served, "--workers=1", "--pixel-cache=0", env={"DATASERVER_NATIVE": "0"}) as plain:
        assert plain.status()["native"] == "python"
        return three_epochs(plain)


def test_no_two_batches_are_alike(expected):
    everything = [each for batches in expected.values() for each in batches]
    assert len(set(everything)) == len(everything) == 3 * (3 + 4 + 7)


def test_over_shared_memory_and_tcp(daemon, expected):
    assert three_epochs(daemon) == expected
    assert three_epochs(daemon, server=daemon.tcp) == expected
    assert daemon.status()["caches"]["pixels"]["hits"]


def test_without_simplejpeg(served, expected, tmp_path):
    (tmp_path / "simplejpeg.py").write_text("raise ImportError")
    with Daemon(*served, "--pixel-cache=0", env={"PYTHONPATH": str(tmp_path)}) as daemon:
        assert three_epochs(daemon) == expected
        assert not daemon.status()["caches"]["marks"]["hits"]
        assert "through Pillow" in daemon.log


def test_with_four_workers_and_crop_only_decoding(served, expected):
    with Daemon(*served, "--workers=4", "--pixel-cache=0") as daemon:
        assert three_epochs(daemon, prefetch=9) == expected
        status = daemon.status()
    assert not status["caches"]["pixels"]["bytes"]
    assert status["caches"]["marks"]["hits"] or status["native"] == "python"


def test_with_a_cache_that_holds_only_a_part(served, expected):
    with Daemon(*served, "--pixel-cache=3MB") as daemon:
        assert digests(daemon.loader("large", **recipe("large")), 3) == expected["large"]
        pixels = daemon.status()["caches"]["pixels"]
        assert 2e6 < pixels["bytes"] <= 3e6
        assert 0 < pixels["records"] < 48 and pixels["hits"]
        assert three_epochs(daemon) == expected


def test_with_too_little_memory_for_the_slots(served, expected):
    with Daemon(*served, "--memory=2MB") as daemon:
        assert three_epochs(daemon, prefetch=30) == expected


def test_through_an_embedded_daemon(data, expected):
    for name in RECIPES:
        assert digests(Loader(getattr(data, name), **recipe(name)), 3) == expected[name]


@pytest.mark.parametrize("steps", [1, 3, 4])
def test_after_a_resume(daemon, data, expected, steps):
    with daemon.loader("large", **recipe("large")) as loader:
        batches = itertools.chain(loader, loader)
        before = [digest(next(batches)) for _ in range(steps)]
        state = json.loads(json.dumps(loader.state_dict()))
    resumed = Loader(data.large, **recipe("large"))
    resumed.load_state_dict(state)
    assert before + digests(resumed, 3 - steps // 3) == expected["large"]


@pytest.mark.parametrize("tcp", [False, True])
def test_after_the_daemon_is_killed_and_restarted(served, expected, tcp, caplog):
    with Daemon(*served, tcp=tcp) as daemon:
        server = daemon.tcp or daemon.endpoint
        with daemon.loader("large", **recipe("large"), server=server, prefetch=2) as loader:
            batches = itertools.chain(loader, loader, loader)
            held = [next(batches), next(batches)]
            daemon.kill()
            daemon.start()
            rest = [digest(batch) for batch in batches]
    assert [*map(digest, held), *rest] == expected["large"]


def test_another_seed_gives_other_batches(daemon, expected):
    other = digests(daemon.loader("raw", **recipe("raw") | {"seed": 8}))
    assert not set(other) & set(expected["raw"])


@settings(max_examples=25)
@given(
    count=st.integers(1, 103),
    world_size=st.integers(1, 5),
    batch_size=st.integers(1, 40),
    shuffle=st.sampled_from([False, True, "blocks"]),
)
def test_ranks_get_each_record_once(daemon, data, count, world_size, batch_size, shuffle):
    options = {"records": slice(count), "world_size": world_size, "shuffle": shuffle}
    seen, steps = [], set()
    for rank in range(world_size):
        with daemon.loader("raw", batch_size, rank=rank, color="bgr", **options) as loader:
            try:
                batches = list(loader)
            except UsageError:
                assert count < world_size * -(-count // (batch_size * world_size))
                return
        steps.add(len(batches))
        for images, labels in batches:
            np.testing.assert_array_equal(images, data.pixels[labels])
            seen += labels.tolist()
    assert sorted(seen) == list(range(count))
    assert len(steps) == 1
