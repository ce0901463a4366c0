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
_MOST_TABLES = 64

_tables: dict[Any, LevelTable | None] = {}


class PendingTensor(NamedTuple):
    """An image, and the steps that are still to turn its levels into a tensor's values."""

    image: LazyImage
    steps: tuple[Any, ...]

    def tensor(self, allocate: Allocate | None = None) -> Any:
        torch, table = sys.modules["torch"], self._table()
        if table is None:
            return converted(self.image, self.steps)
        pixels = self.image.array()
        dtype = pixels.dtype if table.values is None else table.values.dtype
        shape = (3, *pixels.shape[:2])
        planes = allocate(shape, dtype) if allocate else None
        planes = np.empty(shape, dtype) if planes is None else planes
        target = planes.transpose(1, 2, 0)
        if table.values is None:
            native.resize(pixels, target, self.image.size, (0, 0), "nearest")
        else:
            native.lookup(pixels[None], table.values, target[None])
        result = torch.from_numpy(planes)
        result = result.view(table.dtype) if table.dtype is torch.bfloat16 else result
        return result if table.kind is torch.Tensor else result.as_subclass(table.kind)

    def _table(self) -> LevelTable | None:
        """Tables are kept by the steps' arguments, so an edit of a step shows at once."""
        key = [sys.modules["torch"].get_default_dtype()]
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
            table = level_table(self.steps)
        except NoBuiltIn:
            table = None
        _tables[tuple(key)] = table
        return table


def converted(image: Any, steps: tuple[Any, ...]) -> Any:
    """Run the steps themselves."""
    image.load()
    return functools.reduce(lambda value, step: step(value), steps, image)


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | sys.modules["torch"].Tensor):
        value = value.tolist()
    if isinstance(value, dict):
        value = list(value.items())
    return tuple(value) if isinstance(value, list) else value
