import pytest

from dataserver_client import Loader
from support.data import write_folder


@pytest.fixture(scope="module", autouse=True)
def running_daemon():
    """One embedded daemon for a whole file, instead of one a test."""
    with Loader([0], workers=2, timeout=60) as loader:
        len(loader)
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("pictures"), 12)


@pytest.fixture
def batches():
    def read(data, batch_size=4, **arguments):
        with Loader(data, batch_size, timeout=60, **arguments) as loader:
            return list(loader)

    return read
