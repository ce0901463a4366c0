"""A loader's `classes` and `num_records`, and the setting that fixes the numbering."""

import shutil

import numpy as np
import pytest

from dataserver_client import DataChangedError, DatasetSpec, Loader, UsageError
from support.daemon import Daemon
from support.data import write_folder

NAMES = ["class_000", "class_001", "class_002"]


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    """It lacks the middle class."""
    folder = write_folder(tmp_path_factory.mktemp("val"), 9, classes=3)
    shutil.rmtree(folder / NAMES[1])
    return folder


def labels(data, **options):
    with Loader(data, 100, fields=("label",), **options) as loader:
        return next(iter(loader)).label.tolist()


class Pets:
    def __init__(self):
        self.classes = ["cat", "dog"]

    def __len__(self):
        return 4

    def __getitem__(self, n):
        return n % 2


def test_a_loader_tells_its_classes_and_records(data):
    with Loader(data.photos, 8, rank=1, world_size=2) as loader:
        assert (loader.classes, loader.num_records) == (NAMES, 50)
    with Loader(data.raw, records=slice(10, 30)) as loader:
        assert (loader.classes, loader.num_records) == (None, 20)


def test_a_missing_class_shifts_no_label(val):
    assert labels(val) == [0, 0, 0, 1, 1, 1]
    assert labels(val, classes=NAMES) == [0, 0, 0, 2, 2, 2]
    assert labels(DatasetSpec(val, classes=NAMES[::-1], max_pixels=10**6)) == [2, 2, 2, 0, 0, 0]
    assert labels(val, classes={NAMES[0]: 1, NAMES[2]: 0}) == [1, 1, 1, 0, 0, 0]


def test_sources_with_different_folders_share_one_numbering(data, val):
    mixed = labels(DatasetSpec(sources=[val, data.photos], classes=NAMES))
    assert mixed == [0, 0, 0, 2, 2, 2, *labels(data.photos)]


def test_a_config_fixes_the_numbering(val, tmp_path):
    config = tmp_path / "val.toml"
    config.write_text(f'[datasets.val]\npath = "{val}"\nclasses = {NAMES}\n')
    with Daemon(config, "--workers=1") as daemon:
        assert labels("val", server=daemon.endpoint) == [0, 0, 0, 2, 2, 2]
        with daemon.loader("val") as loader:
            assert loader.classes == NAMES


def test_a_state_holds_for_as_long_as_the_labels_do(data):
    with Loader(data.photos) as loader:
        saved = loader.state_dict()
    with Loader(data.photos, classes=[*NAMES, "more"]) as loader:
        loader.load_state_dict(saved)
    with Loader(data.photos, classes=NAMES[::-1]) as loader, pytest.raises(DataChangedError):
        loader.load_state_dict(saved)


def test_stored_labels_are_only_named(val):
    with Loader({"label": np.array([1, 0])}, 2, classes=["no", "yes"]) as loader:
        assert (loader.classes, next(iter(loader)).label.tolist()) == (["no", "yes"], [1, 0])
    with Loader(DatasetSpec(zip=[{"path": val, "classes": NAMES}])) as loader:
        assert loader.classes == NAMES
    with Loader(Pets()) as loader:
        assert loader.classes == ["cat", "dog"]
    with pytest.raises(UsageError, match="label 0 is the class 'cat'"):
        len(Loader(Pets(), classes=["dog", "cat"]))


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (NAMES[:2], "images in .'class_002'., which `classes` does not name"),
        (["a", "a"], "'a' twice"),
        ({"a": 0, "b": 2}, "must be 0 to 1"),
        ({"a", "b"}, "must be a list"),
        (3, "must be a list"),
    ],
)
def test_classes_that_do_not_fit_are_refused(val, classes, message):
    with pytest.raises(UsageError, match=message):
        labels(val, classes=classes)


def test_a_flat_folder_has_no_classes(tmp_path):
    with pytest.raises(UsageError, match="no sub-folders"):
        labels(write_folder(tmp_path, 2, classes=0), classes=NAMES)
