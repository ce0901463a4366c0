import pytest

from dataserver_client import Loader


@pytest.fixture(scope="module")
def running_daemon():
    """One embedded daemon for a whole file, so that its workers import torch once."""
    with Loader([0], workers=2, timeout=60) as loader:
        len(loader)
        yield
