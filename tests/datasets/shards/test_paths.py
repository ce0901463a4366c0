"""Globs, brace patterns and lists."""

import pytest

from dataserver.sources.patterns import expand_braces
from dataserver_client import DatasetError, DatasetSpec, UsageError
from support.reading import load
from support.shards import write_shards


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its own name looks like a pattern."""
    folder = tmp_path_factory.mktemp("paths") / "[v1] {a,b}"
    write_shards(folder / "train", [1, 1, 1])
    (folder / "train/notes.txt").write_text("side file")
    (folder / "train/._train-000.tar").write_text("from macOS")
    return folder


@pytest.mark.parametrize(
    ("path", "labels"),
    [
        ("train", [0, 1, 2]),
        ("", [0, 1, 2]),
        ("tr*", [0, 1, 2]),
        ("train/*", [0, 1, 2]),
        ("**/train-00[12].tar", [1, 2]),
        ("*/train-00?.tar", [0, 1, 2]),
        ("train/train-{001..002}.tar", [1, 2]),
        ("train/train-00{2,0}.t*", [2, 0]),
        (["train/train-002.tar", "train/train-{000..001}.tar"], [2, 0, 1]),
        ("train/train-001.tar::train/train-000.tar", [1, 0]),
    ],
)
def test_a_path_names_shards_in_order(folder, path, labels):
    assert load(DatasetSpec(path or ".")._anchored(str(folder)).path)["label"].tolist() == labels


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("train/train-{002..003}.tar", r"train-003\.tar does not exist"),
        ("train/val-*.tar", "matches no file"),
        ("train/*.txt", "no shards of a known format.*side file"),
        ("train/{train-000.tar,notes.txt}", r"notes\.txt is (not a tar|cut short)"),
    ],
)
def test_a_wrong_path_says_what_is_wrong(folder, path, message):
    with pytest.raises(DatasetError, match=message):
        load(folder / path)


def test_braces():
    assert expand_braces("{08..10}{a,b}") == ["08a", "08b", "09a", "09b", "10a", "10b"]
    assert expand_braces("{9..10}{x}") == ["9{x}", "10{x}"]
    assert sorted(expand_braces("{a,b{1..2}}")) == ["a", "b1", "b2"]
    with pytest.raises(UsageError, match="more than 1,000,000"):
        expand_braces("{0..99999999999}")


def test_a_pipe_is_never_run(tmp_path):
    with pytest.raises(UsageError, match="never run"):
        load(f"pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()
