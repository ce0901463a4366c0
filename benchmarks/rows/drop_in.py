"""The same torch script, with only the import of DataLoader changed. First epoch."""

import importlib
import itertools
import multiprocessing
import os
import re
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.peers import TORCH_TUNING
from benchmarks.timing import BATCH, endless, rate

_IMAGENET_FILES = 1_300_000


class Spectrograms:
    """Python and NumPy for every record, with nothing that a loader could translate."""

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        sound = np.random.default_rng(index).standard_normal(16_384, np.float32)
        frames = sound.reshape(64, 256) * np.hanning(256)
        return np.log1p(np.abs(np.fft.rfft(frames))).astype(np.float32), index % 10


class Clips:
    """One to three seconds of sound each. They cost so little that the loader's own work shows."""

    def __init__(self):
        import torch

        self.sound = torch.randn(1 << 20)

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        start = index * 7919 % 1_000_000
        return self.sound[start : start + 16_000 + start % 32_000] * 0.5


def pad(clips):
    import torch

    lengths = torch.tensor([len(clip) for clip in clips])
    return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), lengths


def _memory_mib():
    """The proportional set size of this process and its workers, so shared pages count once."""
    processes = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    texts = [Path(f"/proc/{process}/smaps_rollup").read_text() for process in processes]
    return sum(int(re.search(r"^Pss: +(\d+)", text, re.M)[1]) for text in texts) / 1024


def _run(module, dataset, seconds, **arguments):
    arguments = arguments if "num_workers" in arguments else TORCH_TUNING | arguments
    loader = importlib.import_module(module).DataLoader(dataset, BATCH, True, **arguments)
    batches = endless(loader)
    return {"rate": rate(batches, seconds), "memory": _memory_mib()}


def _photos(folder, *more):
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        *more,
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    return datasets.ImageFolder(folder, transforms.Compose(steps))


def image_folder(seconds, module, folder):
    loader = importlib.import_module(module).DataLoader(
        _photos(folder), BATCH, True, **TORCH_TUNING
    )
    return {"rate": rate(loader, seconds)}


def rand_augment(seconds, module, folder):
    from torchvision import transforms

    return _run(module, _photos(folder, transforms.RandAugment()), seconds)


def python_dataset(seconds, module):
    return _run(module, Spectrograms(), seconds)


def padded_audio(seconds, module):
    return _run(module, Clips(), seconds, collate_fn=pad)


def tensors(seconds, module, **arguments):
    import torch

    dataset = torch.utils.data.TensorDataset(torch.rand(100_000, 750), torch.arange(100_000))
    return _run(module, dataset, seconds, **arguments)


def comparison(seconds, folder):
    """What `iter` takes before a later pass, with one label edited each time."""
    from dataserver_client.torch import DataLoader

    dataset = _photos(folder)
    samples = itertools.islice(itertools.cycle(dataset.samples), _IMAGENET_FILES)
    dataset.samples = [(path, label) for path, label in samples]
    loader, times = DataLoader(dataset, BATCH, True, **TORCH_TUNING), []
    next(iter(loader))
    for number in range(5):
        dataset.samples[number] = (dataset.samples[number][0], 7)
        began = time.perf_counter()
        iter(loader)
        times.append(time.perf_counter() - began)
    if loader.stats()["dataset"]["route"] != "built-in":
        raise ValueError("the daemon must serve this dataset")
    return {"seconds": statistics.median(times)}


def _both(function, **arguments):
    modules = {"dataserver": "dataserver_client.torch", "DataLoader": "torch.utils.data"}
    return [
        Trial(label, function, "torchvision", module=module, **arguments)
        for label, module in modules.items()
    ]


def _in_torchs_workers(name, what, function, **arguments):
    ours, theirs = _both(function, **arguments)
    yield Row(name, what, "records/s", ours["rate"], theirs["rate"], at_least=0.95)
    yield Row(f"{name}-memory", what, "MiB", ours["memory"], theirs["memory"], at_most=1.1)


ROWS = [
    Row(
        "image-folder",
        "ImageFolder, crop, flip, ToTensor and Normalize; first epoch",
        "images/s",
        *(trial["rate"] for trial in _both(image_folder, folder=Data.photo_folder)),
        at_least=2.5,
    ),
    Row(
        "folder-comparison",
        "Comparing an ImageFolder of 1.3 million samples before a pass",
        "s",
        Trial("dataserver", comparison, "torchvision", folder=Data.photo_folder)["seconds"],
        at_most=0.5,
    ),
    *_in_torchs_workers(
        "rand-augment", "The same with RandAugment", rand_augment, folder=Data.photo_folder
    ),
    *_in_torchs_workers("python-dataset", "A dataset that computes", python_dataset),
    *_in_torchs_workers("audio", "Clips of unequal length, padded by a collate_fn", padded_audio),
    *_in_torchs_workers("tensors", "A TensorDataset of 300 MB", tensors),
    *_in_torchs_workers("no-workers", "The same with num_workers=0", tensors, num_workers=0),
]
