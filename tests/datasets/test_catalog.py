import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from dataserver_client.errors import DatasetError, UsageError
from support.data import write_datums, write_folder
from support.reading import load, opened

IMAGES = np.zeros((2, 1, 2, 2), np.uint8)


def test_missing_path_suggests_its_neighbour(tmp_path):
    (tmp_path / "train_lmdb").mkdir()
    with pytest.raises(DatasetError, match=r"does not exist; did you mean .*train_lmdb"):
        load(tmp_path / "train_lmbd")


def test_a_pipe_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DatasetError, match="neither a file nor a folder"):
        load(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("settings", "error", "reason"),
    [
        ({"format": "foldr"}, UsageError, "did you mean 'folder'"),
        ({"stored_color": "grb"}, UsageError, "stored_color"),
        ({"readers": 0}, UsageError, "readers"),
        ({"format": "caffe"}, DatasetError, "not an LMDB"),
        ({"format": "list"}, DatasetError, "not a list"),
    ],
)
def test_wrong_settings(tmp_path, settings, error, reason):
    with pytest.raises(error, match=reason):
        load(write_folder(tmp_path, 2), **settings)


def test_readers_reach_the_source(tmp_path):
    with opened(write_folder(tmp_path, 2), readers=4) as dataset:
        assert dataset.reads(np.arange(1))[0].source.readers == 4


@pytest.fixture
def unprivileged():
    """A folder, and a function that opens a path as a user to whom permissions apply."""

    def attempt(path):
        if os.geteuid():
            return load(path)
        os.seteuid(65534)
        try:
            return load(path)
        finally:
            os.seteuid(0)

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder), attempt


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_read_only_database_is_served_and_unreadable_one_is_named(unprivileged, backend):
    folder, attempt = unprivileged
    path = write_datums(folder / "db", IMAGES, [4, 5], backend)
    load(path)  # imports all that is needed while it can still be read
    for mode in (0o555, 0):
        for file in path.iterdir():
            file.chmod(mode)
        path.chmod(0o555)
        if mode:
            assert attempt(path)["label"].tolist() == [4, 5]
    with pytest.raises(DatasetError, match="Permission denied; give this user read access"):
        attempt(path)


def test_opening_an_lmdb_imports_no_heavy_library(tmp_path):
    script = (
        "import sys\n"
        "from dataserver.datasets.catalog import DatasetSpec, Opener, open_dataset\n"
        "open_dataset(DatasetSpec(sys.argv[1]), Opener())\n"
        "print(sorted({'lmdb', 'plyvel', 'PIL', 'google.protobuf'} & set(sys.modules)))"
    )
    path = write_datums(tmp_path / "db", IMAGES, [0, 1])
    assert subprocess.check_output([sys.executable, "-c", script, path], timeout=60) == b"[]\n"


def test_a_pattern_that_matches_nothing_says_so(tmp_path):
    with pytest.raises(DatasetError, match=r"\*.jpg matches no file"):
        load(tmp_path / "*.jpg")
