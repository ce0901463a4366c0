"""Runs the manual's Python examples as they are printed, on generated data and with no GPU."""

import importlib
import pkgutil
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dataserver_client import DatasetSpec, Loader
from support import samples
from support.arrays import write_hdf5
from support.data import picture, write_datums, write_folder
from support.prototxt import layer, write_net
from support.scans import make_scan, write_cxi
from support.shards import write_shards
from support.tables import write_photos

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

GUIDES = ROOT / "docs/guides"  # Each is a whole program, which tests/guides runs.


class Example(NamedTuple):
    name: str
    source: str

    @property
    def needs_torch(self):
        return bool(re.search("torch|accelerator", re.sub("#.*", "", self.source)))

    @property
    def needs_cluster(self):
        """tests/cluster and tests/container run what these show."""
        return self.name.startswith("deploy")


def examples():
    return [
        Example(f"{page.stem}-{number}", source)
        for page in PAGES
        if page.parent != GUIDES
        for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    ]


def write_files(folder):
    """What the examples name."""
    pixels = np.stack([picture(n, 32, 24) for n in range(40)])
    write_datums(folder / "train_lmdb", pixels.transpose(0, 3, 1, 2), range(40))
    write_folder(folder / "train", 12)
    write_net(folder, layer("train_lmdb"), name="train_val.prototxt")
    write_hdf5(folder / "cats.h5", {"test_set_x": pixels, "test_set_y": np.arange(40)})
    write_cxi(folder / "scan.cxi", make_scan())
    for split in ("train", "test"):
        write_photos(folder / "pets", [3, 2], split=split)
    write_shards(folder / "shards", [2, 1, 3, 2])
    for name in ("web.bin", "code.bin"):
        np.arange(5000, dtype=np.uint16).tofile(folder / name)
    for module in pkgutil.iter_modules(samples.__path__, f"{samples.__name__}."):
        importlib.import_module(module.name).write(folder)


def run(example, folder, **names):
    """Every loader that it makes, and does not close, must also give a batch."""
    loaders = []

    def loader(*arguments, **options):
        loaders.append(Loader(*arguments, **options))
        return loaders[-1]

    source = re.sub(r'"(/data/(?=\w)|(?=\w+\.(prototxt|h5|cxi)"))', f'"{folder}/', example.source)
    stand_in = '"emulated"' if 'decode="gpu"' in source else "None"
    source = re.sub(r'device=f?"cuda[^"]*"', f"device={stand_in}", source)
    source = source.replace("cupy.", "np.").replace(".get()", "")
    source = re.sub(r"(import .*)\bLoader\b", r"\1Loader as _", source)
    exec(source, {"Loader": loader, "DatasetSpec": DatasetSpec, "np": np, **names})
    for each in loaders:
        if not each._closed:
            with each:
                assert len(next(iter(each)))
