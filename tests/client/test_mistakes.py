"""What people who come from torch and torchvision will type, and what they are told."""

import numpy as np
import pytest

from dataserver_client import DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T

X, Y = np.zeros((9, 3)), np.zeros(9)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("ToTensor", r"Normalize\(\)"),
        ("Compose", "list"),
        ("AugMix", "torchvision's own"),
        ("InterpolationMode", '"bicubic"'),
        ("AutoAugmentPolicy", '"cifar10"'),
    ],
)
def test_a_transform_that_only_torchvision_has(name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(T, name)


def test_two_sides_that_are_not_a_pair():
    with pytest.raises(UsageError, match=r"Resize\(\(height, width\)\)"):
        T.Resize(224, 224)


def test_a_torchvision_class_that_was_not_called():
    kind = type("ToTensor", (), {"__module__": "torchvision.transforms.transforms"})
    with pytest.raises(UsageError, match=r"Write ToTensor\(\.\.\.\)"):
        Loader("train", transforms=[kind])


@pytest.mark.parametrize(
    ("name", "advice"),
    [("sampler", "DataLoader"), ("generator", "seed="), ("colate_fn", "mean 'collate_fn'")],
)
def test_an_unknown_argument(name, advice):
    with pytest.raises(UsageError, match=advice):
        Loader("train", **{name: 1})


@pytest.mark.parametrize(
    "arguments",
    [
        {"workers": 2, "server": "local"},
        {"pixel_cache": 0, "server": "local"},
        {"max_bad_records": 3},
    ],
)
def test_an_argument_that_would_have_no_effect(arguments):
    with pytest.warns(UserWarning, match=f"{next(iter(arguments))} has no effect") as caught:
        Loader("train", **arguments)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_tuple_of_columns_is_not_taken_for_two_records():
    with pytest.raises(UsageError, match="as a dict"):
        Loader((X, Y), 4)


def test_a_list_of_folders_is_not_taken_for_two_texts(tmp_path):
    with pytest.raises(UsageError, match="sources="):
        Loader([tmp_path, str(tmp_path), DatasetSpec("other")], 4)


def test_lists_of_records_are_still_datasets(tmp_path):
    pairs = ([X, X], (X, Y[:2]), (1, 2), ["a cat", "a dog"], DatasetSpec(python=(X, Y)))
    loaders = [*map(Loader, pairs), Loader([tmp_path], collate_fn=list)]
    assert list(map(len, loaders)) == [2, 2, 2, 2, 2, 1]


def test_a_url_is_not_taken_for_a_relative_path():
    with pytest.raises(UsageError, match="not the URL tcp://host:5555"):
        DatasetSpec("tcp://host:5555")


def test_a_loaders_argument_among_a_datasets_settings():
    with pytest.raises(UsageError, match="batch_size is no dataset setting; give it to the Loader"):
        DatasetSpec("train", batch_size=4)
