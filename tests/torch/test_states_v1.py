"""States that release 645cda8's drop-in saved, with the batches that followed them there.

Every later release must pass this with drop_in_states_v1.json unchanged.
"""

import hashlib
import json
from pathlib import Path

import pytest
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import torch
from dataserver_client import DataChangedError
from dataserver_client.torch import DataLoader
from support.drop_in import Buckets, Drawing, noisy, numbered_folder, seeded

SAVED = Path(__file__).parents[1] / "compatibility" / "drop_in_states_v1.json"
ORDERS = {
    "sequential": lambda: {"batch_size": 8},
    "shuffled": lambda: {"batch_size": 8, "shuffle": True},
    "random": lambda: {"batch_size": 7, "sampler": data.RandomSampler(range(30), False, 50)},
    "replacement": lambda: {"batch_size": 7, "sampler": data.RandomSampler(range(30), True)},
    "subset": lambda: {"batch_size": 3, "sampler": data.SubsetRandomSampler(range(1, 30, 2))},
    "distributed": lambda: {
        "batch_size": 3,
        "sampler": data.DistributedSampler(range(30), 4, 3, seed=5),
    },
    "weighted": lambda: {"batch_size": 8, "sampler": data.WeightedRandomSampler(range(30), 30)},
    "own generator": lambda: {
        "batch_size": 8,
        "sampler": data.WeightedRandomSampler(range(30), 30, generator=seeded(2)),
    },
    "lazy": lambda: {
        "batch_size": 4,
        "sampler": Drawing(lambda _: (int(torch.randint(30, ())) for _ in range(20))),
    },
    "buckets": lambda: {"batch_sampler": Buckets()},
}
CROPS = [v1.RandomCrop(8), v1.RandomHorizontalFlip(), v1.ToTensor()]
DATASETS = {
    "python": lambda root: noisy(30),
    "folder": lambda root: ImageFolder(root, v1.Compose(CROPS)),
    # Version 1 ran Grayscale as Python.
    "grey folder": lambda root: data.Subset(
        ImageFolder(root, v1.Compose([v1.Grayscale(), v1.ToTensor()])), range(32, 2, -1)
    ),
}
CASES = [
    *(("python", order, steps, True) for order in ORDERS for steps in (2, 5, 7)),
    *(("python", order, 7, False) for order in ("shuffled", "distributed", "buckets")),
    *(
        (dataset, order, 2, True)
        for dataset in ("folder", "grey folder")
        for order in ("shuffled", "distributed", "weighted")
    ),
]


def run(loader, epochs, names_epochs):
    for epoch in epochs:
        for sampler in (loader.sampler, loader.batch_sampler):
            if names_epochs and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        for batch in loader:
            yield hashlib.sha256(repr([x.tolist() for x in batch]).encode()).hexdigest()[:8]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return numbered_folder(tmp_path_factory.mktemp("pictures"), 33)


# With a worker_init_fn, the grey folder that version 1's daemon served is loaded by its own code.
@pytest.mark.parametrize(
    ("case", "init"),
    [*((x, None) for x in CASES), *((x, abs) for x in CASES if x[0] == "grey folder")],
    ids=str,
)
def test_the_run_goes_on_as_it_would_have(root, case, init):
    dataset, order, _, names_epochs = case
    saved = json.loads(SAVED.read_text())[str(case)]
    state, found = saved["state"], []
    # The run is saved and resumed once more, so that a new state must keep the old order too.
    for count in (2, None):
        loader = DataLoader(DATASETS[dataset](root), worker_init_fn=init, **ORDERS[order]())
        loader.load_state_dict(state)
        for digest in run(loader, range(state["epoch"], 3), names_epochs):
            found.append(digest)
            if len(found) == count:
                break
        state = json.loads(json.dumps(loader.state_dict()))
    assert " ".join(found) == saved["batches"]


def test_other_data_is_still_noticed(tmp_path):
    saved = json.loads(SAVED.read_text())[str(("folder", "shuffled", 2, True))]
    loader = DataLoader(DATASETS["folder"](numbered_folder(tmp_path, 34)), **ORDERS["shuffled"]())
    with pytest.raises(DataChangedError):
        loader.load_state_dict(saved["state"])
