"""Makes an image's tensor in one pass, however many steps convert and normalize it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataserver import native
from dataserver.inprocess.lazy_image import LazyImage
from dataserver_client.common.schema import Array
from dataserver_client.usercode.known_steps import NoBuiltIn
from dataserver_client.usercode.level_tables import LevelTable, level_table

# It gives memory for an array of a shape and dtype, or None.
Allocate: TypeAlias = Callable[[tuple[int, ...], Any], Array | None]

_ARGUMENTS = ("mean", "std", "dtype", "scale")
_CHANNELS = {"RGB": 3, "L": 1}
_MOST_TABLES = 64

_tables: dict[Any, LevelTable | None] = {}


class PendingTensor(NamedTuple):
    """An image, and the steps that have yet to turn its pixels into a tensor's values."""

    image: Any  # a PIL image, which may be lazy
    steps: tuple[Any, ...]

    def tensor(self, allocate: Allocate | None = None) -> Any:
        torch, image, is_lazy = sys.modules["torch"], self.image, type(self.image) is LazyImage
        if not is_lazy:
            image.load()
        channels = _CHANNELS.get(image.mode)
        table = self._table(channels) if channels else None
        if table is None or (table.values is None and not is_lazy):
            image.load()
            return functools.reduce(lambda value, step: step(value), self.steps, image)
        if is_lazy:
            pixels = image.array()
        else:
            pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(*image.size[::-1], -1)
        dtype = pixels.dtype if table.values is None else table.values.dtype
        shape = (pixels.shape[2], *pixels.shape[:2])
        planes = allocate(shape, dtype) if allocate else None
        planes = np.empty(shape, dtype) if planes is None else planes
        target = planes.transpose(1, 2, 0)
        if table.values is None:
            native.resize(pixels, target, image.size, (0, 0), "nearest")
        else:
            native.lookup(pixels[None], table.values, target[None])
        result = torch.from_numpy(planes)
        result = result.view(table.dtype) if table.dtype is torch.bfloat16 else result
        return result if table.kind is torch.Tensor else result.as_subclass(table.kind)

    def _table(self, channels: int) -> LevelTable | None:
        """Tables are keyed by the steps' arguments, so an edit of a step takes effect at once."""
        key = [channels, sys.modules["torch"].get_default_dtype()]
        for step in self.steps:
            own = vars(step)
            key += [type(step), *(_frozen(own[name]) for name in _ARGUMENTS if name in own)]
        try:
            return _tables[tuple(key)]
        except TypeError:
            return None
        except KeyError:
            pass
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        try:
            table = level_table(self.steps, channels)
        except NoBuiltIn:
            table = None
        _tables[tuple(key)] = table
        return table


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | sys.modules["torch"].Tensor):
        value = value.tolist()
    if isinstance(value, dict):
        value = list(value.items())
    return tuple(value) if isinstance(value, list) else value
