import os
import random
import signal
import subprocess
import sys

import pytest

from dataserver_client.errors import DatasetError
from support.data import checksums, leveldb, write_values
from support.reading import database, entries_of

VALUES = [random.Random(n).randbytes(1000) for n in range(600)]


@pytest.fixture
def path(tmp_path):
    """A database with several tables and a log."""
    path = write_values(tmp_path / "db", VALUES[:500], "leveldb", write_buffer_size=1 << 16)
    with leveldb().DB(str(path)) as writer:
        writer.compact_range(start=b"0", stop=b"00000200")
    return write_values(path, VALUES, "leveldb", write_buffer_size=1 << 17)


def test_tables_abandoned_by_a_crashed_writer_are_not_written_to(path):
    newest = max(int(file.stem) for file in path.glob("[0-9]*"))
    for number in range(newest + 1, newest + 6):
        (path / f"{number:06d}.ldb").write_bytes(b"half a table")
    before = checksums(path)
    with database(path) as source:
        assert [value for _, value in entries_of(source)] == VALUES
    assert checksums(path) == before


@pytest.mark.parametrize("damage", ["missing", "truncated", "flipped", "log", "manifest"])
def test_damage_is_refused_rather_than_served_short(path, damage):
    pattern = {"log": "*.log", "manifest": "MANIFEST-*"}.get(damage, "*.ldb")
    file = max(path.glob(pattern), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content[:100] if damage == "truncated" else content)
    if damage == "missing":
        file.unlink()
    with pytest.raises(DatasetError, match="is damaged"), database(path):
        pass


def test_private_folder_of_a_killed_process_is_swept_but_not_a_live_one(path, cache):
    script = (
        "import os, pathlib, sys\n"
        "from dataserver.sources.leveldb import Opener, open_leveldb\n"
        "source = open_leveldb(pathlib.Path(sys.argv[1]), Opener())\n"
        "os.kill(os.getpid(), 9)"
    )
    with database(path) as live:
        killed = subprocess.run([sys.executable, "-c", script, path], timeout=60)
        assert killed.returncode == -signal.SIGKILL
        assert len(list(cache.glob(".*"))) == 2
        with database(path):
            pass
        assert len(list(cache.glob(".*"))) == 1
        assert live.get(b"00000003") == VALUES[3]
    assert not list(cache.glob(".*"))


def test_works_without_a_cache_folder(path, monkeypatch):
    monkeypatch.setenv("DATASERVER_CACHE_DIR", os.devnull + "/cache")
    with database(path) as source:
        assert source.get(b"00000599") == VALUES[599]


def test_missing_library_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plyvel", None)
    monkeypatch.setitem(sys.modules, "plyvel_next", None)
    with pytest.raises(DatasetError, match=r"pip install '\.\[leveldb\]'"), database(path):
        pass
