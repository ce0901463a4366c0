import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    """Ten records: record n is [2n, 2n + 1]."""
    path = tmp_path_factory.mktemp("numbers") / "numbers.npy"
    np.save(path, np.arange(20, dtype="<i2").reshape(10, 2))
    return path


@pytest.fixture
def short():
    """A folder whose path is short enough for sockets."""
    folder = Path(tempfile.mkdtemp(prefix="ds-"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def no_real_key(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("DATASERVER_KEY", raising=False)
