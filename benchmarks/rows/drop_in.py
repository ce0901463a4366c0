"""The same torch script, with only the import of DataLoader changed. First epoch."""

import importlib

import numpy as np

from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.peers import TORCH_TUNING
from benchmarks.timing import BATCH, rate


class Spectrograms:
    """Python and NumPy for every record, with nothing that a loader could translate."""

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        sound = np.random.default_rng(index).standard_normal(16_384, np.float32)
        frames = sound.reshape(64, 256) * np.hanning(256)
        return np.log1p(np.abs(np.fft.rfft(frames))).astype(np.float32), index % 10


def _run(module, dataset, seconds):
    loader = importlib.import_module(module).DataLoader(dataset, BATCH, True, **TORCH_TUNING)
    return {"rate": rate(loader, seconds)}


def image_folder(seconds, module, folder):
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    return _run(module, datasets.ImageFolder(folder, transforms.Compose(steps)), seconds)


def python_dataset(seconds, module):
    return _run(module, Spectrograms(), seconds)


def _both(function, **arguments):
    modules = {"dataserver": "dataserver_client.torch", "DataLoader": "torch.utils.data"}
    return [
        Trial(label, function, "torchvision", module=module, **arguments)["rate"]
        for label, module in modules.items()
    ]


ROWS = [
    Row(
        "image-folder",
        "ImageFolder, crop, flip, ToTensor and Normalize; first epoch",
        "images/s",
        *_both(image_folder, folder=Data.photo_folder),
        at_least=1.7,
    ),
    Row("python-dataset", "A dataset that computes", "records/s", *_both(python_dataset), 1),
]
