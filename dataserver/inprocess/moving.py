"""Imitates the random crop and the flips that nearly every training pipeline has.

Their own code would work on a LazyImage too, as that of the other geometric steps does. But it
takes three times as long as drawing the same numbers here.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from dataserver.codecs.base import Box
from dataserver.inprocess.lazy_image import FILTERS, LazyImage, is_size

_ATTEMPTS = 10
_FILTER_NUMBERS = {name: number for number, name in FILTERS.items()}


def move(name: str, step: Any, image: LazyImage) -> Any:
    return _MOVERS[name](step, image) if name in _MOVERS else step(image)


def _flip(method: int, step: Any, image: LazyImage) -> Any:
    return image.transpose(method) if sys.modules["torch"].rand(1) < step.p else image


def _random_resized_crop(step: Any, image: LazyImage) -> Any:
    torch, (width, height), own = sys.modules["torch"], image.size, vars(step)
    kernel = getattr(step.interpolation, "value", step.interpolation)
    if kernel not in _FILTER_NUMBERS or not is_size(step.size) or len(step.ratio) != 2:
        return step(image)
    kept = own.get("_log_ratio")  # v2's, from when the step was made
    least, most = _logs(*step.ratio, torch.get_default_dtype()) if kept is None else kept.tolist()
    drawn = torch.empty(1)
    for _ in range(_ATTEMPTS):
        area = width * height * drawn.uniform_(step.scale[0], step.scale[1]).item()
        ratio = drawn.uniform_(least, most).exp_().item()
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            top = torch.randint(height - down + 1, ()).item()
            box = Box(torch.randint(width - across + 1, ()).item(), top, across, down)
            break
    else:
        box = _central_box(width, height, min(step.ratio), max(step.ratio))
    cropped = image.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    return cropped.resize((step.size[1], step.size[0]), _FILTER_NUMBERS[kernel])


@functools.lru_cache(64)
def _logs(least: float, most: float, dtype: Any) -> Any:
    return sys.modules["torch"].tensor([least, most]).log().tolist()


def _central_box(width: int, height: int, narrowest: float, widest: float) -> Box:
    across = round(height * widest) if width / height > widest else width
    down = round(width / narrowest) if width / height < narrowest else height
    return Box((width - across) // 2, (height - down) // 2, across, down)


_MOVERS: dict[str, Callable[[Any, LazyImage], Any]] = {
    "RandomHorizontalFlip": functools.partial(_flip, 0),
    "RandomVerticalFlip": functools.partial(_flip, 1),
    "RandomResizedCrop": _random_resized_crop,
}
