import sys

import pytest
from typer.testing import CliRunner

from dataserver.cli import app


@pytest.fixture
def cli(monkeypatch):
    """Runs a command in this process, so that all share one embedded daemon. Errors are raised."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
