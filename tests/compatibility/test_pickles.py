"""Objects that release 645cda8 pickled. A pickle names its classes' modules, so those must stay.

Every later release must pass this with pickles_v1.json unchanged.
"""

import base64
import json
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageOps

import dataserver_client
from dataserver_client import Clustered, DatasetSpec, Loader, plan_batches
from dataserver_client import transforms as T
from support.daemon import digests
from support.data import write_folder

SAVED = Path(__file__).with_name("pickles_v1.json")
ERRORS = [name for name in dataserver_client.__all__ if name.endswith("Error")]


def steps():
    crops = [T.Resize(12), T.CenterCrop(10), T.RandomCrop(9, 1), T.RandomResizedCrop(8)]
    flips = [T.RandomHorizontalFlip()], [T.RandomVerticalFlip()]
    functions = [T.Python(ImageOps.invert), T.Python("PIL.ImageOps:mirror")]
    return [*crops, *functions, T.Views(*flips), T.Normalize(0.5, 0.25)]


VALUES = {
    "spec": lambda: DatasetSpec(
        sources=["first", {"zip": {"image": "a", "mask": "b"}}], mix="weighted", weights=[1, 3]
    ),
    "clustered": lambda: Clustered("place", 5, "spread", 1),
    "plans": lambda: plan_batches(np.arange(24).reshape(12, 2) ** 2 % 17, 2, 2),
}


def unpickled(name):
    return pickle.loads(base64.b64decode(json.loads(SAVED.read_text())[name]))


@pytest.mark.parametrize("name", VALUES)
def test_a_description_opens_whole(name):
    assert unpickled(name) == VALUES[name]()


def test_a_batch_opens_whole():
    batch = unpickled("batch")
    assert (batch.x.tolist(), batch.name) == ([[0, 1], [2, 3]], ["a", "b"])


def test_errors_keep_their_classes():
    found = [(type(error), str(error)) for error in unpickled("errors")]
    assert found == [(getattr(dataserver_client, name), name) for name in ERRORS]


def test_transforms_give_the_same_batches(tmp_path):
    folder = write_folder(tmp_path, 4)
    old, new = (Loader(folder, 4, transforms=each) for each in (unpickled("steps"), steps()))
    assert digests(old) == digests(new)


def test_public_classes_stay_where_pickles_look_for_them():
    """Only ever add lines to classes.txt. A class that moves must leave its name behind."""
    pinned = Path(__file__).with_name("classes.txt").read_text().split()
    public = [getattr(module, name) for module in (dataserver_client, T) for name in module.__all__]
    assert set(map(pkgutil.resolve_name, pinned)) == {x for x in public if isinstance(x, type)}
