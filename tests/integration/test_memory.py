"""The embedded daemon's budget."""

import numpy as np
import pytest

from dataserver_client import LimitError, Loader, UsageError
from dataserver_client import transforms as T
from dataserver_client.connection.control import ask
from dataserver_client.connection.embedded import job_endpoint
from dataserver_client.protocol.messages import Status
from support.daemon import digests, eventually
from support.data import write_folder

CROP = T.RandomResizedCrop(16)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """They take 23 MB when decoded."""
    return write_folder(tmp_path_factory.mktemp("photos"), 64, size=(400, 300))


def memory():
    return ask(job_endpoint(), Status()).status["memory"]


def wait_until_closed():
    """The daemon learns of a close a little later, and until then that loader's `memory` counts."""
    eventually(lambda: not ask(job_endpoint(), Status()).status["datasets"])


def test_memory_is_the_budget_and_bounds_the_cache(photos):
    with Loader(photos, 4, transforms=CROP, memory="12MB", pixel_cache="1GB") as loader:
        assert sum(len(batch.label) for _ in range(2) for batch in loader) == 128
        assert memory()["budget"] == 12e6 and 0 < memory()["pixels"] <= 9e6


def test_a_batch_beyond_it_is_refused():
    def budget():
        with Loader({"x": np.zeros(1)}, memory="2MB") as small:
            len(small)
            return memory()["budget"]

    # The budget covers an earlier loader's cache until the workers have finished with it.
    eventually(lambda: budget() == 2e6)
    loader = Loader({"x": np.zeros((64, 1 << 16), np.uint8)}, 64, memory="2MB")
    with pytest.raises(LimitError, match="`memory` is 2 MB"), loader:
        digests(loader)
    wait_until_closed()


def test_a_small_request_does_not_starve_a_loader_whose_cache_is_larger(photos):
    with Loader(photos, 4, transforms=CROP, pixel_cache="1GB") as first:
        list(first)
        assert memory()["pixels"] > 12e6
        assert len(digests(Loader({"x": np.zeros((8, 9))}, 4, memory="4MB"))) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": "1GB", "server": "local"}, "serve --memory"),
        ({"memory": 8}, "at least 1 MiB"),
        ({"memory": "lots"}, "memory must be a number of bytes"),
    ],
)
def test_a_wrong_request(arguments, message):
    with pytest.raises(UsageError, match=message):
        Loader("train", **arguments)
