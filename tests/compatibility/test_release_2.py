"""Loader states of the second release, with the batches that followed them there.

They pin the orders, draws and bytes of what that release added. Every later release must pass this
with release_2.json unchanged. The data comes from arithmetic and is stored without loss, so that no
library's encoder decides it.
"""

import json
import wave
from pathlib import Path

import numpy as np
import pytest

from dataserver_client import AspectBuckets, LengthBuckets, Loader
from dataserver_client import transforms as T
from support.daemon import digest
from support.data import image_file
from support.shards import write_tar

SAVED = Path(__file__).with_name("release_2.json")
CROP = T.RandomResizedCrop(12)
# Each case is a dataset and the loader's arguments.
CASES = {
    "colours": ("shards", {"transforms": [CROP, T.ColorJitter(0.4, 0.4, 0.4, 0.1)]}),
    "policies": ("shards", {"transforms": [CROP, T.RandAugment(), T.TrivialAugmentWide()]}),
    "geometry": ("shards", {"transforms": [T.RandomAffine(20, (0.1, 0.1)), T.Letterbox(12)]}),
    "mixing": (
        "shards",
        {
            "transforms": [
                *(CROP, T.Normalize(), T.RandomErasing()),
                T.RandomChoice([T.MixUp(num_classes=12), T.CutMix(num_classes=12)]),
            ]
        },
    ),
    "blocks": ("shards", {"shuffle": "blocks", "ragged": "pad"}),
    "aspects": ("shards", {"batches": AspectBuckets(), "ragged": "list"}),
    "tokens": ("tokens.bin", {"dtype": "uint16", "window": 9, "stride": 8}),
    "table": ("table.csv", {"select": {"label": "grade"}, "transforms": [CROP]}),
    "coco": (
        "instances.json",
        {"transforms": [T.ScaleJitter((20, 20), (0.8, 2)), CROP, T.SanitizeBoundingBoxes()]},
    ),
    "windows": ("sounds", {"transforms": [T.Resample(6000), T.RandomWindow(0.01)]}),
    "lengths": ("sounds", {"batches": LengthBuckets(2000), "ragged": "pad"}),
    "clips": ("clips.npy", {"kinds": {"data": "video"}, "frames": 3, "transforms": [CROP]}),
}


def numbers(*shape, step=37):
    return (np.arange(np.prod(shape)) ** 2 * step % 251).astype(np.uint8).reshape(shape)


def write_data(folder):
    pictures = [image_file(numbers(16, 12 + 2 * n, 3, step=n + 1), "bmp") for n in range(12)]
    (folder / "sounds").mkdir()
    for n, picture in enumerate(pictures):
        (folder / f"{n}.bmp").write_bytes(picture)
        with wave.open(str(folder / f"sounds/{n}.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(numbers(400 + 60 * n, step=n + 1).tobytes())
    for shard in range(3):
        records = range(4 * shard, 4 * shard + 4)
        members = [x for n in records for x in ((f"{n}.bmp", pictures[n]), (f"{n}.cls", b"%d" % n))]
        write_tar(folder / f"shards/{shard}.tar", members)
    numbers(400).astype("<u2").tofile(folder / "tokens.bin")
    np.save(folder / "clips.npy", numbers(12, 7, 16, 18, 3))
    rows = "".join(f"{n}.bmp,{n % 5},{n % 3}\n" for n in range(12))
    (folder / "table.csv").write_text("path,site,grade\n" + rows)
    coco = {
        "images": [{"id": n, "file_name": f"{n}.bmp"} for n in range(12)],
        "annotations": [
            {"id": n, "image_id": n % 11, "category_id": 3 + n % 2, "bbox": [n % 5, 2, 6, 9]}
            for n in range(20)
        ],
        "categories": [{"id": 3, "name": "cat"}, {"id": 4, "name": "dog"}],
    }
    (folder / "instances.json").write_text(json.dumps(coco))
    return folder


def loader_of(case, folder):
    path, arguments = CASES[case]
    return Loader(folder / path, 3, **{"shuffle": True, "workers": 1, **arguments})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("case", CASES)
def test_a_saved_state_replays(folder, case):
    saved = json.loads(SAVED.read_text())[case]
    with loader_of(case, folder) as loader:
        loader.load_state_dict(saved["state"])
        assert [digest(batch)[:16] for _ in range(2) for batch in loader] == saved["batches"]
