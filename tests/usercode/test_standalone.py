"""A standalone daemon runs the Python that its config names, and no other."""

import subprocess
import sys

import pytest

from dataserver_client import AccessError, Loader
from dataserver_client import transforms as T

MODULE = """
import os, pathlib
(pathlib.Path(__file__).parent / f"imported-by-{os.getpid()}").touch()

def build():
    return [{"n": n, "ids": [n] * n} for n in range(4)]

def longest(samples):
    return max(len(sample["ids"]) for sample in samples)

def grey(image):
    return image.convert("L")

objects = [range(3)]
"""
CONFIG = """
[datasets.numbers]
python = "mine:build"
collate_fn = "mine:longest"

[datasets.objects]
python = "mine:objects"

[datasets.photos]
path = "{folder}"
transforms = [
    {{ name = "Python", fn = "mine:grey" }},
    {{ name = "Views", views = [[{{ name = "RandomResizedCrop", size = 8 }}], [
        {{ name = "RandomResizedCrop", size = 4 }},
    ]] }},
]
"""


def test_a_config_s_python_runs_in_workers_and_a_client_s_is_refused(tmp_path_factory, folder):
    home = tmp_path_factory.mktemp("d")
    (home / "mine.py").write_text(MODULE)
    (home / "config.toml").write_text(CONFIG.format(folder=folder))
    endpoint = f"ipc://{home}/s"
    command = [sys.executable, "-c", "from dataserver.cli import main; main()", "serve"]
    daemon = subprocess.Popen([*command, home / "config.toml", "--listen", endpoint])

    def first(name, **arguments):
        with Loader(name, 4, server=endpoint, timeout=30, **arguments) as loader:
            return next(iter(loader))

    try:
        assert first("numbers") == 3
        assert [view.shape for view in first("photos").image] == [(4, 1, 8, 8), (4, 1, 4, 4)]
        with pytest.raises(AccessError, match="holds a range"):
            first("objects")
        for step in (T.Python("mine:grey"), T.Views([lambda image: image])):
            with pytest.raises(
                AccessError, match="only the Python code that its config file names"
            ):
                first("photos", transforms=[step])
    finally:
        daemon.terminate()
        daemon.wait(30)
    importers = {file.name for file in home.glob("imported-by-*")}
    assert importers and f"imported-by-{daemon.pid}" not in importers
