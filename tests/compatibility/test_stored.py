"""A config and loader states of version 1, with the batches that followed them.

Every later release must pass this with config_v1.toml and states_v1.json unchanged.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dataserver_client import Clustered
from support.daemon import Daemon, digest
from support.data import image_file, write_datums

HERE = Path(__file__).parent
CASES = {
    "sequential": ("plain", {"batch_size": 7, "last": "wrap", "color": "rgb"}),
    "shuffled": ("cropped", {"batch_size": 4, "shuffle": True, "rank": 1, "world_size": 3}),
    "blocks": ("plain", {"batch_size": 9, "shuffle": "blocks", "records": slice(3, 500, 2)}),
    "weighted": ("mixed", {"batch_size": 8, "shuffle": True}),
    "folder": ("pictures", {"batch_size": 3, "shuffle": True, "layout": "NHWC"}),
    "clustered": ("scan", {"batches": Clustered(count=5), "shuffle": True}),
}


def numbers(*shape, step=37):
    """From arithmetic alone, so that no library's generator decides the data."""
    return (np.arange(np.prod(shape)) ** 2 * step % 251).astype(np.uint8).reshape(shape)


def serve(folder):
    write_datums(folder / "first", numbers(600, 3, 10, 12), range(600))
    write_datums(folder / "second", numbers(40, 3, 10, 12, step=5), range(600, 640))
    for number, pixels in enumerate(numbers(12, 11, 14, 3)):
        file = folder / "pictures" / f"class{number % 3}" / f"{number}.bmp"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(image_file(pixels, "bmp"))
    np.savez(folder / "scan.npz", data=numbers(50, 4, 4), position=numbers(50, 2) / 4)
    return Daemon(shutil.copy(HERE / "config_v1.toml", folder))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("stored")) as daemon:
        yield daemon


@pytest.mark.parametrize("case", CASES)
def test_a_saved_state_replays(daemon, case):
    saved = json.loads((HERE / "states_v1.json").read_text())[case]
    name, options = CASES[case]
    with daemon.loader(name, **options) as loader:
        loader.load_state_dict(saved["state"])
        batches = iter(loader)
        assert [digest(next(batches)) for _ in range(2)] == saved["batches"]
