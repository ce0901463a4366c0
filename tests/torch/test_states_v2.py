"""States that the second release's drop-in saved, with the batches that followed them there.

Every later release must pass this with drop_in_states_v2.json unchanged.
"""

import inspect
import json
import random
from pathlib import Path

import pytest
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder

import dataserver_client.torch
import torch
from dataserver_client import UsageError
from dataserver_client.torch import DataLoader
from dataserver_client.torch.frameworks.checkpoints import _read_states
from support.daemon import digest
from support.drop_in import noisy, numbered_folder, seeded

SAVED = Path(__file__).parents[1] / "compatibility" / "drop_in_states_v2.json"
AUGMENT = transforms.Compose(
    [transforms.RandomCrop(8), transforms.RandAugment(), transforms.ToTensor()]
)


class Stream(data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([n, random.randrange(100)]) for n in range(30))


class StatefulStream(data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < 30:
            self.done += 1
            yield torch.tensor([self.done])
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, saved):
        self.done = saved["done"]


CASES = {
    "shuffled": lambda root: DataLoader(noisy(30), 4, shuffle=True),
    "distributed": lambda root: DataLoader(
        noisy(30), 3, sampler=data.DistributedSampler(range(30), 2, 1, seed=5)
    ),
    "weighted": lambda root: DataLoader(
        noisy(30), 4, sampler=data.WeightedRandomSampler(range(30), 30, generator=seeded(2))
    ),
    "folder": lambda root: DataLoader(ImageFolder(root, AUGMENT), 4, shuffle=True),
    "stream": lambda root: DataLoader(Stream(), 8, num_workers=2, generator=seeded(1)),
    "stateful stream": lambda root: DataLoader(StatefulStream(), 4),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return numbered_folder(tmp_path_factory.mktemp("pictures"), 33)


@pytest.mark.parametrize("case", CASES)
def test_the_epoch_goes_on_as_it_would_have(root, case):
    saved = json.loads(SAVED.read_text())[case]
    loader = CASES[case](root)
    loader.load_state_dict(saved["state"])
    assert [digest(batch)[:16] for batch in loader] == saved["batches"]


def test_the_public_names():
    assert dataserver_client.torch.__all__ == ["DataLoader", "install"]
    assert not inspect.signature(dataserver_client.torch.install).parameters
    added = {name for name in dir(DataLoader) if name[0] != "_"} - set(dir(data.DataLoader))
    assert added == {"close", "load_state_dict", "state_dict", "stats"}
    keywords = ["device", "decode_memory", "max_bad_records", "server", "pixel_cache", "memory"]
    DataLoader([0], **dict.fromkeys(keywords), decode="cpu", on_error="raise", accelerate=True)


def test_the_file_in_a_checkpoint_folder(tmp_path):
    file = tmp_path / "dataserver_0.json"
    for text in ('{"version": 1, "loaders": [null, {"a": 1}]}', '[null, {"a": 1}]'):
        file.write_text(text)
        assert _read_states(file) == [None, {"a": 1}]
    for text, message in (('{"version": 2}', "Upgrade"), ("{", "damaged"), ("3", "damaged")):
        file.write_text(text)
        with pytest.raises(UsageError, match=message):
            _read_states(file)
