import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache folder that this test alone uses. It does not exist yet."""
    monkeypatch.setenv("DATASERVER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
