"""Which files of a folder make a split."""

import json

import pytest

from dataserver_client import DatasetError, UsageError
from support.reading import load
from support.tables import write_table


def numbers(path, **settings):
    return load(path, **settings)["n"].tolist()


def write(folder, names):
    for number, name in enumerate(names):
        write_table(folder / name, {"n": [number]}, "stream" if ".arrow" in name else "parquet")


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001.parquet", "data/validation-00000-of-00001-ab12.parquet"],
        ["training/0.parquet", "val/0.parquet"],
        ["default/train/data-00000-of-00001.arrow", "default/dev/data-00000-of-00001.arrow"],
        ["my_train.parquet", "my_valid1.parquet", "latest.parquet"],
    ],
)
def test_names_tell_the_splits_which_are_never_joined_unasked(tmp_path_factory, names):
    write(folder := tmp_path_factory.mktemp("repository"), names)
    assert numbers(folder, split="train") == [0]
    assert numbers(folder, split="validation") == numbers(folder, split="val") == [1]
    with pytest.raises(UsageError, match=r"'train', 'validation'.*Choose one"):
        numbers(folder)
    with pytest.raises(UsageError, match="no split 'test'"):
        numbers(folder, split="test")
    assert len(numbers(f"{folder}/**/*.{names[0].rpartition('.')[2]}")) == len(names)


def test_a_readme_overrides_the_names(tmp_path):
    write(tmp_path, ["en/test-a.parquet", "en/test-b.parquet", "de/train.parquet"])

    def state(configs):
        (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n# Title")

    english = [{"split": "train", "path": "en/*-b*"}, {"split": "hard", "path": ["en/test-a*"]}]
    configs = [{"config_name": "de", "data_files": "de/*"}, {"config_name": "en"}]
    configs[1]["data_files"] = english
    state(configs)
    with pytest.raises(UsageError, match=r"configurations \['de', 'en'\]"):
        numbers(tmp_path, split="train")
    state([configs[0], {**configs[1], "default": True}])
    assert numbers(tmp_path, split="train") == [1] and numbers(tmp_path, split="hard") == [0]
    for path, words in {
        "../*": "leads outside",
        "/tmp/*": "leads outside",
        "x/*": "matches no",
    }.items():
        state([{"config_name": "default", "data_files": path}])
        with pytest.raises(DatasetError, match=words):
            numbers(tmp_path)
    state(7)
    with pytest.raises(DatasetError, match="make no sense"):
        numbers(tmp_path)


def test_summaries_beside_the_data_are_no_part_of_it(tmp_path):
    write(tmp_path, ["part.0.parquet", "part.1.parquet", "_metadata", "_common_metadata"])
    (tmp_path / "_SUCCESS").touch()
    assert numbers(tmp_path) == [0, 1]


def test_an_unfinished_download_is_refused(tmp_path):
    write(tmp_path, ["train-00000-of-00002.parquet"])
    with pytest.raises(DatasetError, match="only 1 of the 2"):
        numbers(tmp_path)
    assert numbers(tmp_path / "*.parquet") == [0]
    (tmp_path / "train-00001-of-00002.parquet").write_text("version https://git-lfs.example/v1")
    with pytest.raises(DatasetError, match="git lfs pull"):
        numbers(tmp_path)


def test_a_saved_folder_names_its_files(tmp_path):
    write(
        tmp_path, ["in/a/x.arrow", "in/a/y.arrow", "in/a/cache-1.arrow", "in/b/x.arrow", "z.arrow"]
    )
    folder = tmp_path / "in"

    def state(split, *names):
        content = {"_data_files": [{"filename": name} for name in names], "_split": None}
        (folder / split / "state.json").write_text(json.dumps(content))

    state("a", "y.arrow", "x.arrow"), state("b", "x.arrow")
    (folder / "dataset_dict.json").write_text('{"splits": ["a", "b", ".."]}')
    assert numbers(folder, split="a") == numbers(folder / "a") == [1, 0]
    assert numbers(folder, split="b") == numbers(folder / "b", split="b") == [3]
    with pytest.raises(UsageError, match="Choose one"):
        numbers(folder)
    with pytest.raises(UsageError, match="no split 'a'"):
        numbers(folder / "b", split="a")
    with pytest.raises(DatasetError, match="leads outside"):
        numbers(folder, split="..")
    for name, words in [
        ("../../z.arrow", "leads outside"),
        (str(tmp_path / "z.arrow"), "leads outside"),
        ("gone.arrow", "lacks its file b/gone.arrow"),
        (5, "not what `save_to_disk` writes"),
    ]:
        state("b", name)
        with pytest.raises(DatasetError, match=words):
            numbers(folder, split="b")
