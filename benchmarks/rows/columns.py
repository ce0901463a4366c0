"""Photographs in Parquet, and shuffled windows of a token file."""

import time
from pathlib import Path

import numpy as np

from benchmarks.daemon import PHOTO_RECIPE, Daemon
from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.peers import torch_rate
from benchmarks.timing import WARM_UP, endless, rate, touch

_WINDOW, _STRIDE, _WINDOWS = 1025, 1024, 32


def parquet(seconds, folder):
    with Daemon(path=folder) as daemon, daemon.loader(**PHOTO_RECIPE) as loader:
        return {"rate": rate(loader)}


def hugging_face(seconds, folder):
    """`datasets` converts the files to memory-mapped Arrow first, which is not timed."""
    from torchvision import transforms

    import datasets

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    recipe = transforms.Compose([*steps, transforms.PILToTensor()])

    def transform(rows):
        images = [x if x.mode == "RGB" else x.convert("RGB") for x in rows["image"]]
        return {"image": list(map(recipe, images)), "label": rows["label"]}

    files = sorted(map(str, Path(folder).glob("*.parquet")))
    table = datasets.Dataset.from_parquet(files, cache_dir=f"{folder}.arrow")
    return torch_rate(_Pairs(table.with_transform(transform)), seconds)


class _Pairs:
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)

    def __getitems__(self, records):
        rows = self.table[records]
        return list(zip(rows["image"], rows["label"], strict=True))


def _windows(batches, seconds):
    """The rate, and the CPU time of the trainer's process for a batch."""
    for _ in range(WARM_UP):
        touch(next(batches))
    count, began, cpu_s = 0, time.perf_counter(), time.process_time()
    while time.perf_counter() - began < seconds:
        for _ in range(16):
            count += len(next(batches)[0])
    cpu_s, taken_s = time.process_time() - cpu_s, time.perf_counter() - began
    return {"rate": count / taken_s, "µs": 1e6 * cpu_s * _WINDOWS / count}


def tokens(seconds, folder):
    settings = {"dtype": "uint16", "window": _WINDOW, "stride": _STRIDE}
    with (
        Daemon(path=f"{folder}/train.bin", **settings) as daemon,
        daemon.loader(_WINDOWS, shuffle=True) as loader,
    ):
        return _windows(endless(loader), seconds)


def memmap(seconds, folder):
    """The usual loop, but the file is mapped only once and the tokens keep their dtype."""
    stored, random = np.memmap(f"{folder}/train.bin", np.uint16, "r"), np.random.default_rng(0)

    def batches():
        while True:
            starts = random.permutation((len(stored) - _WINDOW) // _STRIDE + 1) * _STRIDE
            for batch in starts[: len(starts) // _WINDOWS * _WINDOWS].reshape(-1, _WINDOWS):
                yield [np.stack([stored[start : start + _WINDOW] for start in batch.tolist()])]

    return _windows(batches(), seconds)


_tokens = Trial("dataserver", tokens, folder=Data.tokens)
_memmap = Trial("NumPy memmap loop", memmap, folder=Data.tokens)
_TOKENS = f"Shuffled windows of {_WINDOW:,} tokens, batch {_WINDOWS}"

ROWS = [
    Row(
        "parquet",
        "Photographs in Parquet, fully shuffled, first epoch, no pixel cache",
        "images/s",
        Trial("dataserver", parquet, folder=Data.photo_parquet)["rate"],
        Trial("datasets with DataLoader", hugging_face, "datasets", folder=Data.photo_parquet)[
            "rate"
        ],
        at_least=2.5,
    ),
    Row("tokens", _TOKENS, "windows/s", _tokens["rate"], _memmap["rate"], at_least=1),
    Row(
        "tokens-cpu",
        f"{_TOKENS}: the trainer's own CPU time for a batch",
        "µs",
        _tokens["µs"],
        _memmap["µs"],
        at_most=0.2,
    ),
]
