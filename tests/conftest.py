import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests' indexes and sockets away from the user's own."""
    os.environ["DATASERVER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    with tempfile.TemporaryDirectory(prefix="ds-", ignore_cleanup_errors=True) as sockets:
        os.environ["DATASERVER_RUNTIME_DIR"] = sockets  # pytest's own paths are too long for these
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files written by other people's tools."""
    folder = os.environ.get("DATASERVER_TEST_DATA")
    if not folder:
        pytest.skip("set DATASERVER_TEST_DATA to a folder of real files")
    return Path(folder).resolve()
