"""Builds NumPy arrays from parts that a stored record gives, trusting none of them."""

import re
from typing import Any

import numpy as np

from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError

NUMBER_KINDS = "biufc"
_PLAIN_DTYPE = re.compile(rf"[<>|=]?[{NUMBER_KINDS}SU]\d{{1,6}}", re.ASCII)
_MAX_AXES = 32


def as_text(name: Any) -> str:
    """Return a short name as text. Python 2 and old msgpack wrote names as bytes."""
    if not isinstance(name, str | bytes):
        raise TypeError("a name is not text")
    return name[:200] if isinstance(name, str) else name[:200].decode("utf-8", "replace")


def plain_dtype(code: str) -> np.dtype[Any]:
    if not _PLAIN_DTYPE.fullmatch(code):
        raise BadRecordError(f"it holds an array of {code[:20]!a}, which is not a type of number")
    return np.dtype(code)


def array_of(data: Any, dtype: Any, shape: Any) -> Array:
    """A view of `data`. Raises TypeError or ValueError unless the three fit together."""
    if not isinstance(dtype, np.dtype) or not isinstance(shape, list | tuple):
        raise TypeError("an array has no type or shape")
    if dtype.kind not in NUMBER_KINDS:
        raise BadRecordError("it holds an array of strings")
    if len(shape) > _MAX_AXES or not all(isinstance(side, int) and side >= 0 for side in shape):
        raise ValueError("an array's shape makes no sense")
    if not isinstance(data, bytes):
        raise TypeError("an array has no data")
    return np.frombuffer(data, dtype).reshape(shape)


def nested_array(value: Any, budget: int) -> Array:
    """Convert nested lists of numbers to an array, if that takes at most `budget` bytes."""
    level = [value]
    for _ in range(_MAX_AXES):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, list | tuple):
                budget -= 8 * len(item)
                inner += item
            elif isinstance(item, np.ndarray):
                budget -= 8 * item.size
            elif not isinstance(item, int | float):
                raise BadRecordError(
                    f"it holds a {type(item).__name__} where numbers were expected"
                )
            if budget < 0:
                raise BadRecordError("it would unpack to far more than its own size")
        if not (level := inner):
            break
    else:
        raise BadRecordError("its lists are nested too deeply")
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadRecordError("it holds lists of unequal lengths") from None
    if array.dtype.kind not in NUMBER_KINDS:
        raise BadRecordError("it holds a number of more than 64 bits")
    return array
