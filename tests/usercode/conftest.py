import importlib
import sys
import textwrap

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


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules of the user's own, and imports the first."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(load=True, **sources):
        for name, source in sources.items():
            path = tmp_path / (name.replace("_in_", "/").replace("/init", "/__init__") + ".py")
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(next(iter(sources)).replace("_in_", ".")) if load else None

    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
