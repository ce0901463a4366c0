"""The names of a dataset's labels, and the setting `classes` that fixes them."""

import reprlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dataserver.datasets.base import Dataset
from dataserver_client.common.schema import Indices
from dataserver_client.errors import UsageError


def classes_of(dataset: Dataset) -> tuple[str, ...]:
    names = dataset.facts.get("classes")
    return tuple(names) if isinstance(names, list) else ()


def with_classes(dataset: Dataset, classes: Sequence[str] | None) -> Dataset:
    """Name the labels of a dataset that has just been opened. Their numbers stay as they are."""
    if classes is None:
        return dataset
    for label, own in enumerate(classes_of(dataset)):
        if label >= len(classes) or own != classes[label]:
            given = repr(classes[label]) if label < len(classes) else "none"
            raise UsageError(
                f"label {label} is the class {own!r} in the dataset, but `classes` gives it "
                f"{given}, and only a folder's labels can be renumbered. Leave out `classes`. In a "
                "zip, set it on the part that is a folder"
            )
    dataset.facts = {**dataset.facts, "classes": list(classes)}
    return dataset


def numbers_of_folders(
    path: Path | str, folders: Sequence[str], ends: Indices, classes: Sequence[str]
) -> Indices | None:
    """Each class folder's label, or None if every image keeps the label that it had."""
    if not folders:
        raise UsageError(f"{path} has no sub-folders, so it has no classes; leave out `classes`")
    labels = {name: label for label, name in enumerate(classes)}
    has_images = np.diff(ends, prepend=0) > 0
    numbers = np.array([labels.get(name, -1) for name in folders], np.int64)
    if unknown := [folders[n] for n in np.flatnonzero(has_images & (numbers < 0)).tolist()]:
        raise UsageError(
            f"{path} has images in {reprlib.repr(unknown)}, which `classes` does not name. Add "
            "them to `classes`, or move those folders away"
        )
    return None if (numbers == np.arange(len(numbers)))[has_images].all() else numbers
