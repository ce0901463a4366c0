import pytest

from support.daemon import Daemon, digests
from support.data import write_folder
from support.deployed import RECIPE


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    return f"photos={write_folder(tmp_path_factory.mktemp('photos'), 240)}"


@pytest.fixture(scope="package")
def expected(served):
    """An epoch's digests, from one local daemon that nothing disturbs."""
    with Daemon(served, "--workers=1") as daemon:
        return digests(daemon.loader("photos", **RECIPE))
