import os
import signal
import sys
import tempfile
from pathlib import Path

import lmdb
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from dataserver_client.loader import _LOADERS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background jobs ignore Ctrl-C, and so would the tests of it and their children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests' indexes and sockets away from the user's own."""
    os.environ["DATASERVER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    with tempfile.TemporaryDirectory(prefix="ds-", ignore_cleanup_errors=True) as sockets:
        os.environ["DATASERVER_RUNTIME_DIR"] = sockets  # pytest's own paths are too long for these
        yield


@pytest.fixture(scope="module", autouse=True)
def loaders_end_with_their_module():
    """One that awaits the collector would still set the embedded daemon's workers and cache."""
    yield
    for loader in list(_LOADERS):
        loader.close()


@pytest.fixture(scope="module", autouse=True)
def other_test_modules_are_hidden(request):
    """A loader with Python copies every module of the user's, and hundreds would slow each test."""
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.rpartition(".")[2].startswith("test_") and module is not request.module:
                patch.delitem(sys.modules, name)
        yield


@pytest.fixture(autouse=True)
def own_lmdb_open(monkeypatch):
    """A worker replaces it, and some tests run a worker's code in this process."""
    monkeypatch.setattr(lmdb, "open", lmdb.open)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files written by other people's tools."""
    folder = os.environ.get("DATASERVER_TEST_DATA")
    if not folder:
        pytest.skip("set DATASERVER_TEST_DATA to a folder of real files")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    """Ten records: record n is [2n, 2n + 1]."""
    path = tmp_path_factory.mktemp("numbers") / "numbers.npy"
    np.save(path, np.arange(20, dtype="<i2").reshape(10, 2))
    return path
