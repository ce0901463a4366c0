"""Translates the drop-in's torchvision pipeline into built-in steps that give the same bytes."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

import torch
from dataserver_client import transforms as T
from dataserver_client.common.normalize import NormalizeTable
from dataserver_client.common.pillow_order import order_is_known
from dataserver_client.torch.patches import (
    NeedsPython,
    require_unpatched_modules,
    require_unpatched_object,
)
from dataserver_client.usercode.from_torchvision import FLIPS, NoBuiltIn, geometric_transform
from dataserver_client.usercode.pickles import label_of

_TO_TENSOR = ("ToTensor", "ToImage", "PILToTensor")
# What these make of a pixel depends on its level and its channel alone.
_BY_LEVEL = (*_TO_TENSOR, "Normalize", "ToDtype", "ConvertImageDtype", "ToPureTensor", "Identity")
_MODULES = [
    f"torchvision.transforms.{name}"
    for name in ("functional", "_functional_pil", "_functional_tensor", "v2.functional")
]


@dataclass(frozen=True)
class TranslatedPipeline:
    names: tuple[str, ...]  # of the user's steps
    transforms: tuple[T.Transform, ...]
    dtype: Any


def translate(transform: Any) -> TranslatedPipeline:
    """Raises NeedsPython for a pipeline with any step that is not known exactly."""
    steps = list(_flattened(transform))
    require_unpatched_modules(*_MODULES)
    if not order_is_known():
        raise NeedsPython("this release of Pillow resizes in a way that dataserver does not know")
    before: list[T.Transform] = []
    after: list[T.Transform] = []
    by_level: list[Any] = []
    least = (1, 1)  # the height and width that the image has for certain
    for name, step in steps:
        is_tensor = any(label_of(earlier) in _TO_TENSOR for earlier in by_level)
        if name in _BY_LEVEL:
            by_level.append(step)
        elif name in FLIPS or not is_tensor:
            built_in = _geometric(step, least)
            (after if is_tensor else before).append(built_in)
            least = built_in._least_size(least)
        else:
            raise NeedsPython(f"its {name} follows the conversion to a tensor")
    lookup, dtype = _table(by_level)
    return TranslatedPipeline(tuple(name for name, _ in steps), (*before, *lookup, *after), dtype)


def _flattened(step: Any) -> Iterator[tuple[str, Any]]:
    kind = type(step)
    homes = (
        sys.modules.get(name) for name in ("torchvision.transforms", "torchvision.transforms.v2")
    )
    is_known = any(getattr(home, kind.__name__, None) is kind for home in homes)
    if not is_known or not kind.__module__.startswith("torchvision.transforms."):
        raise NeedsPython(f"its step {label_of(step)} is not torchvision's own")
    require_unpatched_object(step)
    if kind.__name__ != "Compose":
        yield kind.__name__, step
        return
    if type(step.transforms) not in (list, tuple):
        raise NeedsPython("its Compose holds no plain list")
    for member in step.transforms:
        yield from _flattened(member)


def _geometric(step: Any, least: tuple[int, int]) -> T.Transform:
    try:
        built_in = geometric_transform(step, least, _exact_fill)
    except NoBuiltIn as reason:
        raise NeedsPython(f"its {reason}") from None
    # v2 draws from a copy that it made of `ratio`, so an edit reaches only half of its code.
    kept = getattr(step, "_log_ratio", None)
    if kept is not None and not torch.equal(kept, torch.log(torch.tensor(step.ratio))):
        raise NeedsPython(f"its {label_of(step)}'s ratio has been changed since it was made")
    return built_in


def _exact_fill(step: Any) -> Any:
    """A RandomCrop's fill, if it is made of levels that Pillow takes as they are."""
    fill = step.fill
    if hasattr(step, "_fill"):  # v2 reads only this form of it.
        (fill,) = step._fill.values() if list(step._fill) == ["others"] else [None]
    levels = list(fill) if type(fill) in (list, tuple) else [fill]
    if len(levels) not in (1, 3) or not all(
        type(x) in (int, float) and x in range(256) for x in levels
    ):
        raise ValueError(f"fill={fill!r}")
    return fill


def _table(steps: list[Any]) -> tuple[list[NormalizeTable], Any]:
    """Make a table by running the steps on every level. None of them draws a random number."""
    from PIL import Image

    levels = np.repeat(np.arange(256, dtype=np.uint8)[None, :, None], 3, axis=2)
    image: Any = Image.fromarray(levels)
    try:
        for step in steps:
            image = step(image)
        batch: Any = data.default_collate([image]) if isinstance(image, torch.Tensor) else None
    except Exception as error:
        raise NeedsPython(f"its steps raise {error!r}") from None
    if (type(batch), getattr(batch, "shape", None)) != (torch.Tensor, (1, 3, 1, 256)):
        raise NeedsPython("its transform does not give a plain (3, height, width) tensor")
    if batch.device.type != "cpu" or batch.requires_grad:
        raise NeedsPython("its transform gives tensors on a device, or with gradients")
    table, dtype = batch[0, :, 0].contiguous(), str(batch.dtype).removeprefix("torch.")
    if dtype == "uint8" and np.array_equal(table.numpy().T, levels[0]):
        return [], batch.dtype
    if dtype not in ("float32", "float16", "bfloat16"):
        raise NeedsPython(f"its transform gives {dtype}")
    return [NormalizeTable(table.view(torch.uint8).numpy().tobytes(), dtype)], batch.dtype
