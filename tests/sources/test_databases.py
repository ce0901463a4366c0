"""What LMDB and LevelDB sources both promise."""

import os
import random
import shutil

import numpy as np
import pytest

from dataserver.sources.base import RecordBytes, fetch
from dataserver_client.errors import DataChangedError, DatasetError
from support.data import checksums, write_entries, write_values
from support.reading import database, entries_of

pytestmark = pytest.mark.parametrize("backend", ["lmdb", "leveldb"])


def test_entries_come_in_key_order_and_files_stay_as_they_were(tmp_path, backend):
    draw = random.Random(0)
    sizes = [0, 1, 100, 2030, 4080, 4081, 20_000]
    stored = {
        draw.randbytes(draw.randint(1, 40)): draw.randbytes(draw.choice(sizes)) for _ in range(900)
    }
    path = write_entries(tmp_path / "db", stored.items(), backend)
    before, expected = checksums(path), sorted(stored.items())
    for _ in ("built", "cached"):
        with database(path) as source:
            assert entries_of(source) == expected
            values = fetch(source, [7, 800, 7, 0])
            assert [bytes(values[row]) for row in range(4)] == [
                expected[entry][1] for entry in (7, 800, 7, 0)
            ]
    assert checksums(path) == before


def test_lookup_by_key_and_prefix(tmp_path, backend):
    keys = [b"a", b"image-1", b"image-2", b"label-1", b"\xff", b"\xff\xff"]
    with database(write_entries(tmp_path / "db", [(k, k * 2) for k in keys], backend)) as source:
        assert [source.find(key) for key in keys] == list(range(6))
        assert [source.find(key) for key in (b"", b"image", b"\xff\xff\xff")] == [None] * 3
        assert source.prefixed(b"image-") == range(1, 3)
        assert source.prefixed(b"\xff") == range(4, 6)
        assert not source.prefixed(b"b")
        assert (source.get(b"label-1"), source.get(b"b")) == (b"label-1label-1", None)


def test_empty_database_is_refused(tmp_path, backend):
    path = write_values(tmp_path / "db", [], backend)
    with pytest.raises(DatasetError, match="is empty"), database(path):
        pass


@pytest.mark.parametrize("change", ["written", "replaced", "removed"])
def test_change_on_disk_is_noticed(tmp_path, backend, change):
    path = write_values(tmp_path / "db", [b"old"] * 5, backend)
    with database(path) as source:
        assert not source.changed()
        if change != "written":
            shutil.rmtree(path)
        if change != "removed":
            write_values(path, [b"new"] * 5, backend)
        assert source.changed()
        with pytest.raises(DataChangedError, match="while in use"):
            fetch(source, [0])
    if change != "removed":
        with database(path) as source:
            assert source.get(b"00000004") == b"new"


def test_fingerprint_survives_a_copy_and_covers_keys_and_content(tmp_path, backend):
    def fingerprint(path):
        with database(path) as source:
            return source.fingerprint

    entries = [(b"%04d" % n, b"value") for n in range(2000)]
    original = write_entries(tmp_path / "a", entries, backend)
    assert fingerprint(shutil.copytree(original, tmp_path / "copy")) == fingerprint(original)
    for name, entry in {"key": (b"0777x", b"value"), "value": (b"0777", b"valuf")}.items():
        other = write_entries(tmp_path / name, [*entries[:777], entry, *entries[778:]], backend)
        assert fingerprint(other) != fingerprint(original)


def test_closing_or_cancelling_leaves_nothing_open(tmp_path, backend, cache):
    def cancel(what, done, total):
        raise KeyboardInterrupt

    path = write_values(tmp_path / "db", [b"value"] * 5, backend)
    before = len(os.listdir("/dev/fd"))
    with pytest.raises(KeyboardInterrupt), database(path, cancel):
        pass
    assert not list(cache.iterdir())
    with database(path) as source:
        assert len(source) == 5
    assert len(os.listdir("/dev/fd")) <= before
    assert [file.is_file() for file in cache.iterdir()] == [True]


def test_a_matrix_never_reaches_past_its_buffer(tmp_path, backend):
    with database(write_values(tmp_path / "db", [b"x" * 900, b"y"], backend)) as source:
        assert fetch(source, [0, 1]).matrix() is None
    rows = RecordBytes(np.arange(6, dtype=np.uint8), np.array([0, 3]), np.array([3, 2])).matrix()
    assert rows.tolist() == [[0, 1, 2], [3, 4, 5]]
