import os
import shutil

import numpy as np
import pytest

from dataserver.datasets.catalog import open_dataset
from dataserver.sources import files
from dataserver.sources.base import fetch
from dataserver.sources.registry import Opener, Registry
from dataserver_client.errors import DataChangedError, DatasetError
from dataserver_client.spec import DatasetSpec
from support.data import write_folder
from support.reading import decode, fingerprint, opened, was_indexed


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "images", 6)


def same_size_edit(file):
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "added": lambda file: shutil.copy(file, file.with_name("new.jpg")),
    "removed": lambda file: file.unlink(),
    "renamed": lambda file: file.rename(file.with_name("000002b.jpg")),
    "grown": lambda file: file.write_bytes(file.read_bytes() + b"\0"),
    "edited": same_size_edit,
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_gives_a_new_index_and_fingerprint(folder, change):
    before = fingerprint(folder)
    assert not was_indexed(folder)
    CHANGES[change](folder / "class_000/000002.jpg")
    assert fingerprint(folder) != before


def test_a_source_in_use_is_checked_in_full_before_it_is_shared(folder, monkeypatch):
    monkeypatch.setattr(files, "_SAMPLED", 1)
    with Opener(Registry()) as opener:
        before = open_dataset(DatasetSpec(folder), opener).fingerprint
        open_dataset(DatasetSpec(folder), opener)
        assert opener.sources[0] is opener.sources[1]
        same_size_edit(folder / "class_000/000002.jpg")
        assert open_dataset(DatasetSpec(folder), opener).fingerprint != before


@pytest.mark.parametrize("change", ["removed", "grown"])
def test_change_found_while_reading_invalidates_the_index(folder, monkeypatch, change):
    monkeypatch.setattr(files, "_SAMPLED", 1)
    monkeypatch.setattr(files, "CHECKED_AT_OPEN", 0)
    with opened(folder) as dataset:
        CHANGES[change](folder / "class_000/000002.jpg")
        with pytest.raises(DataChangedError, match=r"000002\.jpg"):
            decode(dataset)
        assert dataset.reads(np.arange(1))[0].source.changed()
    assert was_indexed(folder)


def test_replaced_folder_is_not_read(folder, tmp_path):
    with opened(folder) as dataset:
        shutil.copytree(folder.rename(tmp_path / "old"), folder)
        with pytest.raises(DataChangedError):
            decode(dataset)


def test_fingerprints_survive_a_copy_even_with_absolute_paths(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "elsewhere")
    assert fingerprint(copy) == fingerprint(folder)
    for top, name, label in ((folder, "a", 1), (copy, "b", 1), (copy, "c", 2)):
        lines = [f"{file} {label}\n" for file in sorted(top.rglob("*.jpg"))]
        (tmp_path / name).write_text("".join(lines))
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b") != fingerprint(tmp_path / "c")


def test_an_open_folder_holds_no_descriptor(folder):
    before = len(os.listdir("/dev/fd"))
    with opened(folder) as dataset:
        decode(dataset)
        assert len(os.listdir("/dev/fd")) <= before


def test_opening_never_reads_a_file_that_is_too_large_for_memory(folder):
    with open(folder / "class_001/huge.jpg", "wb") as file:
        file.truncate(200 << 30)  # The file is sparse, so it takes no room.
    with opened(folder) as dataset:
        assert len(decode(dataset, [0])["image"]) == 1
        (read,) = dataset.reads(np.array([6]))
        with pytest.raises(DatasetError, match=r"huge\.jpg has .* too large"):
            fetch(read.source, read.entries)
    (folder / "class_001/huge.jpg").unlink()
