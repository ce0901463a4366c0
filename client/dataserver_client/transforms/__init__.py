"""Describes what the daemon's workers do to each image. Names and arguments follow torchvision."""

from typing import TYPE_CHECKING, Any

from dataserver_client.transforms.audio import Mono, RandomWindow, Resample, Window
from dataserver_client.transforms.branches import RandomApply, RandomChoice
from dataserver_client.transforms.colors import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from dataserver_client.transforms.descriptions import (
    CenterCrop,
    Normalize,
    Python,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from dataserver_client.transforms.descriptions import Transform as Transform
from dataserver_client.transforms.descriptions import from_dict as from_dict
from dataserver_client.transforms.descriptions import to_dict as to_dict
from dataserver_client.transforms.erasing import RandomErasing, TimmRandomErasing
from dataserver_client.transforms.geometric import (
    Letterbox,
    Pad,
    RandomAffine,
    RandomRotation,
    RandomShortestSize,
    ResizeKeepRatio,
    ScaleJitter,
)
from dataserver_client.transforms.mixing import CutMix, MixUp
from dataserver_client.transforms.policies import (
    AutoAugment,
    RandAugment,
    TimmAutoAugment,
    TimmRandAugment,
    TrivialAugmentWide,
)
from dataserver_client.transforms.targets import SanitizeBoundingBoxes
from dataserver_client.transforms.views import Views

__all__ = [
    "AutoAugment",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "GaussianBlur",
    "Grayscale",
    "Letterbox",
    "MixUp",
    "Mono",
    "Normalize",
    "Pad",
    "Python",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomWindow",
    "Resample",
    "Resize",
    "ResizeKeepRatio",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "TimmAutoAugment",
    "TimmRandAugment",
    "TimmRandomErasing",
    "TrivialAugmentWide",
    "Views",
    "Window",
]

# Advice for the names that people who know torchvision will try.
_KNOWN_AS = {
    "AutoAugmentPolicy": 'a name, as in AutoAugment("cifar10"), or the one of torchvision',
    "Compose": "a plain list",
    "InterpolationMode": 'a name, as in interpolation="bicubic", or the one of torchvision',
    "Lambda": "Python(fn)",
    "ToTensor": 'Normalize(), which divides by 255, and output="torch" in the Loader',
}


if not TYPE_CHECKING:  # A type checker would take every name to exist.

    def __getattr__(name: str) -> Any:
        advice = _KNOWN_AS.get(name) or (
            f"one of {', '.join(__all__)}, or put torchvision's own in the list"
        )
        raise AttributeError(f"{__name__} has no {name!r}; use {advice}")
