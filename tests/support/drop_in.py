"""Datasets and samplers for the drop-in's tests, and ways to compare batches."""

import random

import numpy as np
from PIL import Image
from torch.utils import data

import torch


class Made(data.Dataset):
    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def noisy(length):
    """Each sample draws from all three global generators."""
    return Made(length, lambda at: (at, torch.rand(()), random.random(), np.random.rand()))


class Buckets:
    """It has no length, and its order depends on the epoch at the time it is iterated."""

    def __init__(self):
        self.epoch, self.iterated = 0, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.iterated.append(self.epoch)
        order = random.Random(self.epoch).sample(range(30), 30)
        return iter([order[:2], order[2:9], order[9:10], order[10:22], order[22:]])


class Drawing:
    """A sampler that yields whatever a function of itself gives."""

    def __init__(self, draw, generator=None):
        self.draw, self.generator = draw, generator

    def __iter__(self):
        yield from self.draw(self)


class Pinnable(list):
    """A batch that shows whether it has been pinned, with no GPU."""

    def pin_memory(self):
        return "pinned", *self


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def plain(value):
    """Comparable, with every type kept."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, plain(member)) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(member) for member in value]
    return type(value), value


def indices(batches):
    return [(batch[0] if isinstance(batch, list) else batch).tolist() for batch in batches]


def flat(batches):
    return [index for batch in indices(batches) for index in batch]


def numbered_folder(root, count):
    """Pictures made by arithmetic alone. The top left pixel of each holds its number."""
    for number in range(count):
        pixels = (np.arange(12 * 14 * 3) ** 2 * (number + 3) % 251).astype(np.uint8)
        pixels[:3] = number
        file = root / f"class{number % 3}" / f"{number:02}.bmp"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.reshape(12, 14, 3)).save(file)
    return root
