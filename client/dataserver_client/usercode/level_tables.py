"""Folds the steps that convert and normalise pixel values into one lookup table."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.schema import Array
from dataserver_client.usercode.known_steps import NoBuiltIn

_LEVELS = np.arange(256, dtype=np.uint8)[None]


class LevelTable(NamedTuple):
    values: Array | None  # (channels, 256), with bfloat16 as its bits; None if no level changes
    dtype: Any  # torch's
    kind: type  # of the tensor


def level_table(steps: Sequence[Any], channels: int = 3) -> LevelTable:
    """Run the steps on all 256 values, so the rounding is theirs. None of the steps is random.

    Raises NoBuiltIn if no table can stand for them.
    """
    from PIL import Image

    torch = sys.modules["torch"]
    image: Any = Image.fromarray(_LEVELS).convert("RGB" if channels == 3 else "L")
    try:
        for step in steps:
            if varies_by_pixel(step):
                raise ValueError("Normalize has a mean or std for each pixel")
            image = step(image)
    except Exception as error:
        raise NoBuiltIn(f"transforms raise {error!r}") from None
    if not isinstance(image, torch.Tensor) or image.shape != (channels, 1, 256):
        raise NoBuiltIn("transform does not give a (channels, height, width) tensor")
    if image.device.type != "cpu" or image.requires_grad:
        raise NoBuiltIn("transform gives tensors on a device, or with gradients")
    table, name = image.as_subclass(torch.Tensor)[:, 0].contiguous(), dtype_name(image.dtype)
    if name == "uint8" and (table.numpy() == _LEVELS).all():
        return LevelTable(None, image.dtype, type(image))
    if name not in ("float32", "float16", "bfloat16"):
        raise NoBuiltIn(f"transform gives {name}")
    values = (table.view(torch.uint16) if name == "bfloat16" else table).numpy()
    return LevelTable(values, image.dtype, type(image))


def varies_by_pixel(step: Any) -> bool:
    """Whether it is a Normalize with a whole image for its mean or deviation."""
    return any(np.ndim(vars(step).get(name, 0)) > 1 for name in ("mean", "std"))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
