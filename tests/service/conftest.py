import shutil
import tempfile
from pathlib import Path

import pytest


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
