import contextlib

import pytest

from dataserver_client import DatasetSpec
from support.data import write_folder
from support.stepping import SteppedEngine


@pytest.fixture(scope="package")
def photos(tmp_path_factory):
    return DatasetSpec(write_folder(tmp_path_factory.mktemp("photos"), 8, size=(128, 96)))


@pytest.fixture(scope="package")
def uncached():
    with contextlib.closing(SteppedEngine(pixel_cache=0)) as engine:
        yield engine


@pytest.fixture(scope="package")
def cached():
    with contextlib.closing(SteppedEngine(pixel_cache=64 << 20)) as engine:
        yield engine


@pytest.fixture(autouse=True)
def no_session_is_left(cached, uncached):
    """It would become a peer of a later test's."""
    yield
    cached.close_sessions()
    uncached.close_sessions()
