"""The recipes that people train with, in images for each second of CPU time over all processes.

A ratio is thus the peer's CPU time for an image over ours. Everything is timed in its first epoch,
with default settings, and ends in normalized floats on the host.
"""

import importlib
import itertools
import random
from pathlib import Path

from PIL import Image, ImageFilter

from benchmarks import dali_recipes
from benchmarks.cpu_time import adopt_orphans, cpu_rate
from benchmarks.dali_recipes import MEAN, STD
from benchmarks.data import CLASSES, Data
from benchmarks.harness import Row, Trial
from benchmarks.peers import TORCH_TUNING
from benchmarks.timing import BATCH, GROUP, WARM_UP, WORKERS

# Each view's size, range of areas, and chances of blurring and of solarizing.
DINO_VIEWS = [
    (224, (0.4, 1.0), 1.0, 0.0),
    (224, (0.4, 1.0), 0.1, 0.2),
    *[(96, (0.05, 0.4), 0.5, 0.0)] * 8,
]
_DINO_BATCH = 32  # an image makes 2 MB of floats


class Preset:
    """Holds its steps in an attribute, as the presets of torchvision's reference scripts do."""

    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, image):
        return self.transforms(image)


class SeveralViews:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, image):
        return [transform(image) for transform in self.transforms]


class PillowBlur:
    """The blur of DINO's own code. It only approximates a Gaussian, at far less cost."""

    def __init__(self, kernel_size, sigma):
        self.sigma = sigma

    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(*self.sigma)))


class HandWritten:
    def __init__(self, folder, open_file, transform):
        self.paths = sorted(Path(folder).glob("*/*"))
        self.open_file, self.transform = open_file, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return self.transform(self.open_file(path)), int(path.parent.name)


def _first_epoch(loader, seconds):
    """Stops short of the epoch's end, where a loader no longer works ahead."""
    adopt_orphans()
    count = max(len(loader) - WARM_UP, WARM_UP + GROUP)
    return cpu_rate(itertools.islice(loader, count), seconds)


def _data_loader(module, dataset, seconds, batch_size=BATCH, **arguments):
    kind = importlib.import_module(module).DataLoader
    return _first_epoch(kind(dataset, batch_size, True, **TORCH_TUNING, **arguments), seconds)


def _image_folder(module, folder, transform, seconds, **arguments):
    from torchvision.datasets import ImageFolder

    return _data_loader(module, ImageFolder(folder, transform), seconds, **arguments)


def _loader(folder, steps, seconds, batch_size=BATCH):
    from dataserver_client import Loader

    adopt_orphans()
    settings = {"shuffle": True, "transforms": steps, "output": "torch", "workers": WORKERS}
    with Loader(folder, batch_size, **settings) as loader:
        return _first_epoch(loader, seconds)


def _composed(steps, after=()):
    from torchvision import transforms as T

    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD), *after])


def policy(seconds, module, folder, name):
    from torchvision import transforms as T

    crop = T.RandomResizedCrop(224, interpolation=T.InterpolationMode.BICUBIC)
    steps = [crop, T.RandomHorizontalFlip(), getattr(T, name)()]
    return _image_folder(module, folder, _composed(steps, [T.RandomErasing(0.25)]), seconds)


def timm_transform(seconds, module, folder):
    """With the settings of DeiT, Swin and ConvNeXt."""
    from timm.data import create_transform

    transform = create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    return _image_folder(module, folder, transform, seconds)


def _reference_steps(T, bilinear, to_floats=()):
    """The steps for an image and the step for a batch, from torchvision's v2 or from ours."""
    steps = [
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.TrivialAugmentWide(interpolation=bilinear),
        *to_floats,
        T.Normalize(MEAN, STD),
        T.RandomErasing(0.1),
    ]
    mixes = [T.MixUp(alpha=0.2, num_classes=CLASSES), T.CutMix(alpha=1.0, num_classes=CLASSES)]
    return steps, T.RandomChoice(mixes)


def reference(seconds, module, folder):
    from torchvision.transforms import v2

    import torch

    to_floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    steps, mix = _reference_steps(v2, v2.InterpolationMode.BILINEAR, to_floats)

    def collate(samples):
        return mix(*torch.utils.data.default_collate(samples))

    preset = Preset(v2.Compose([*steps, v2.ToPureTensor()]))
    return _image_folder(module, folder, preset, seconds, collate_fn=collate)


def reference_loader(seconds, folder):
    from dataserver_client import transforms as T

    steps, mix = _reference_steps(T, "bilinear")
    return _loader(folder, [*steps, mix], seconds)


def simclr(seconds, module, folder):
    from torchvision import transforms as T

    view = _composed(
        [
            T.RandomResizedCrop(224),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(23, (0.1, 2.0))], 0.5),
        ]
    )
    return _image_folder(module, folder, SeveralViews(view, view), seconds)


def _dino_views(T, bicubic, blur_step):
    for size, scale, blur, solarize in DINO_VIEWS:
        yield [
            T.RandomResizedCrop(size, scale, interpolation=bicubic),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([blur_step(size // 10 | 1, (0.1, 2.0))], blur),
            *([T.RandomSolarize(128, solarize)] if solarize else []),
        ]


def dino(seconds, folder):
    from dataserver_client import transforms as T

    views = T.Views(*_dino_views(T, "bicubic", T.GaussianBlur))
    return _loader(folder, [views, T.Normalize(MEAN, STD)], seconds, _DINO_BATCH)


def dino_in_torch(seconds, folder, pillow_blur):
    from torchvision import transforms as T

    blur = PillowBlur if pillow_blur else T.GaussianBlur
    views = SeveralViews(*map(_composed, _dino_views(T, T.InterpolationMode.BICUBIC, blur)))
    return _image_folder("torch.utils.data", folder, views, seconds, batch_size=_DINO_BATCH)


def hand_written(seconds, module, folder, lazily=False):
    from torchvision import transforms as T

    if lazily:
        from dataserver import open_image
    else:

        def open_image(path):
            return Image.open(path).convert("RGB")

    transform = _composed([T.RandomResizedCrop(224), T.RandomHorizontalFlip()])
    return _data_loader(module, HandWritten(folder, open_image, transform), seconds)


def _trial(label, function, needs="torchvision", **arguments):
    return Trial(label, function, needs, folder=Data.photo_folder, **arguments)["cpu"]


def _both(function, **arguments):
    """The same script, with only the import of DataLoader changed."""
    modules = {"dataserver": "dataserver_client.torch", "DataLoader": "torch.utils.data"}
    return [_trial(label, function, module=name, **arguments) for label, name in modules.items()]


def _row(name, what, ours, peer, at_least=None):
    return Row(name, what, "images/CPU s", ours, peer, at_least)


_rand_augment = _both(policy, name="RandAugment")
_reference = _both(reference)
_hand_written = _both(hand_written)
_dino = _trial("dataserver", dino)
_POLICY = "Bicubic crop, flip, {} and erasing"
_DINO = "DINO's ten crops, with T.Views"

ROWS = [
    _row("randaugment", _POLICY.format("RandAugment"), *_rand_augment, 3.5),
    _row(
        "randaugment-dali",
        _POLICY.format("RandAugment"),
        _rand_augment[0],
        _trial("DALI CPU", dali_recipes.rand_augment, "nvidia.dali"),
        2,
    ),
    _row(
        "trivialaugment",
        _POLICY.format("TrivialAugmentWide"),
        *_both(policy, name="TrivialAugmentWide"),
        3.5,
    ),
    _row("timm", "timm's training transform", *_both(timm_transform, needs="timm"), 3.5),
    _row(
        "reference",
        "torchvision's reference recipe: a preset class, and MixUp or CutMix in collate_fn",
        *_reference,
        2,
    ),
    _row(
        "reference-loader",
        "torchvision's reference recipe, written with Loader and T",
        _trial("dataserver", reference_loader),
        _reference[1],
        4,
    ),
    _row("simclr", "Two SimCLR views, from a wrapper class", *_both(simclr), 3),
    _row("dino", _DINO, _dino, _trial("DataLoader", dino_in_torch, pillow_blur=False), 4),
    _row(
        "dino-pillow-blur",
        _DINO,
        _dino,
        _trial("DataLoader with Pillow's blur", dino_in_torch, pillow_blur=True),
    ),
    _row(
        "dino-dali",
        _DINO,
        _dino,
        _trial(
            "DALI CPU", dali_recipes.dino, "nvidia.dali", views=DINO_VIEWS, batch_size=_DINO_BATCH
        ),
        2,
    ),
    _row("hand-written", "A hand-written dataset with Image.open", *_hand_written, 1.7),
    _row(
        "open-image",
        "A hand-written dataset with open_image",
        _trial("dataserver", hand_written, module="dataserver_client.torch", lazily=True),
        _hand_written[1],
        2.7,
    ),
]
