import os
import random
import struct

import lmdb
import pytest

from dataserver.sources import lmdb_tree
from dataserver.sources.base import fetch
from dataserver.sources.lmdb import open_lmdb
from dataserver.sources.registry import Opener, Registry
from dataserver_client.errors import DataChangedError, DatasetError
from support.data import write_values
from support.reading import database, entries_of, opened

both_versions = pytest.mark.parametrize("version", [0, 1])


@both_versions
def test_deep_tree_after_many_edits_equals_the_librarys_view(tmp_path, version, monkeypatch):
    monkeypatch.setattr(lmdb_tree, "_CHUNK_BYTES", 1 << 16)
    draw, keys = random.Random(version), []
    with lmdb.open(str(tmp_path), 1 << 30, lock=False, sync=False, lib_version=version) as writer:
        for _ in range(4):
            with writer.begin(write=True) as transaction:
                for _ in range(1500):
                    keys.append(draw.randbytes(draw.randint(1, 511)))
                    transaction.put(keys[-1], draw.randbytes(draw.choice([0, 7, 300, 9001])))
                for key in draw.sample(keys, 400):
                    transaction.delete(key)
        assert writer.stat()["depth"] >= 3
        with writer.begin() as transaction:
            expected = list(transaction.cursor())
    with database(tmp_path) as source:
        assert entries_of(source) == expected
    assert os.listdir(tmp_path) == ["data.mdb"]


def test_every_name_of_a_database_gives_one_source(tmp_path):
    path = write_values(tmp_path / "db", [b"value"])
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "bare").hardlink_to(path / "data.mdb")
    registry = Registry()
    with Opener(registry) as opener:
        for name in ("db", "db/data.mdb", "link", "bare"):
            assert open_lmdb(tmp_path / name, opener).get(b"00000000") == b"value"
        assert len(registry.sources()) == 1


@both_versions
@pytest.mark.parametrize("kept", [0, 10, 100, 4096, 4200, 8192, 20_000, 40_960, -4096, -1])
def test_truncated_file_is_refused(tmp_path, version, kept):
    file = write_values(tmp_path / "db", [bytes(9000)] * 20, lib_version=version) / "data.mdb"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(DatasetError, match=r"is (empty or )?truncated"), database(file.parent):
        pass


def test_truncation_while_open_is_an_error(tmp_path):
    path = write_values(tmp_path / "db", [bytes(9000)] * 20)
    with database(path) as source:
        os.truncate(path / "data.mdb", 8192)
        with pytest.raises(DataChangedError):
            fetch(source, [19])


def test_commit_that_keeps_size_and_time_is_noticed(tmp_path):
    file = tmp_path / "db" / "data.mdb"
    write_values(file.parent, [b"old"])
    os.truncate(file, 1 << 20)
    before = file.stat()
    with database(file) as source:
        write_values(file.parent, [b"new"])
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert file.stat().st_size == before.st_size
        with pytest.raises(DataChangedError):
            fetch(source, [0])


@both_versions
def test_damaged_pages_are_refused_or_read_within_bounds(tmp_path, version):
    values = [bytes(3000 if n % 50 == 0 else 10) for n in range(400)]
    sound = (write_values(tmp_path / "db", values, lib_version=version) / "data.mdb").read_bytes()
    draw, refused = random.Random(0), 0
    for trial in range(200):
        damaged = bytearray(sound)
        for _ in range(4):
            within = draw.choice([draw.randrange(160), 4095 - draw.randrange(100)])
            damaged[draw.randrange(len(sound) // 4096) * 4096 + within] = draw.randrange(256)
        (file := tmp_path / f"{trial}.mdb").write_bytes(damaged)
        try:
            with database(file) as source:
                assert len(entries_of(source)) == len(values)
        except DatasetError:
            refused += 1
    assert 20 < refused < 200


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (struct.pack("<IHHIII", 0, 0, 8, 0, 0xBEEFC0DE, 1) + bytes(8172), "32-bit"),
        (struct.pack(">QHHIII", 0, 0, 8, 0, 0xBEEFC0DE, 1) + bytes(8168), "big-endian"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (bytes(8192), "damaged"),
    ],
    ids=["32-bit", "big-endian", "pointer", "zeros"],
)
def test_foreign_file_is_refused_by_name(tmp_path, content, reason):
    (tmp_path / "data.mdb").write_bytes(content)
    with pytest.raises(DatasetError, match=reason), opened(tmp_path):
        pass


def test_sub_databases_are_refused(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as writer:
        writer.open_db(b"images")
    with pytest.raises(DatasetError, match="sub-databases"), opened(tmp_path):
        pass


def test_lock_file_alone_means_missing_data(tmp_path):
    (tmp_path / "lock.mdb").touch()
    with pytest.raises(DatasetError, match=r"missing its data\.mdb"), opened(tmp_path):
        pass


def test_indexing_does_not_read_large_values(tmp_path):
    file = write_values(tmp_path / "db", [bytes(110_000)] * 100) / "data.mdb"
    with file.open("rb") as content, pytest.MonkeyPatch.context() as patch:
        gather, read = lmdb_tree.native.gather, []
        patch.setattr(lmdb_tree.native, "gather", lambda *a: (read.extend(a[2]), gather(*a)))
        assert sum(count for count, _ in lmdb_tree.LmdbTree(content.fileno(), file).scan()) == 100
    assert 0 < sum(read) < 20_000
