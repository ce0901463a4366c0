"""The form in which the trainer receives a batch."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataserver_client.errors import UsageError
from dataserver_client.schema import Columns, Field


@functools.cache
def batch_type(names: tuple[str, ...]) -> Any:
    """A named tuple that can be pickled, though no module defines it."""
    kind = collections.namedtuple("Batch", names, rename=True)  # type: ignore[misc]
    members = {"__slots__": (), "__reduce__": lambda batch: (_rebuild, (names, tuple(batch)))}
    return type("Batch", (kind,), members)


def _rebuild(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return batch_type(names)._make(values)


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UsageError('output="torch" needs PyTorch: `pip install torch`') from None
    return torch


def _tensor_maker() -> Callable[[Any, str], Any]:
    torch = import_torch()

    def convert(value: Any, dtype: str) -> Any:
        if isinstance(value, list):
            return [convert(item, dtype) for item in value]
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
            return value
        tensor = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=False))
        return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor

    return convert


class Shaper:
    """Columns to a named tuple of arrays or tensors. On the host, a tensor costs no copy."""

    def __init__(self, schema: Sequence[Field], output: str) -> None:
        if output != "torch" and any(field.dtype == "bfloat16" for field in schema):
            raise UsageError('NumPy and CuPy have no bfloat16. Use output="torch", or float16')
        self._schema = schema
        self._kind = batch_type(tuple(field.name for field in schema))
        self._convert = _tensor_maker() if output == "torch" else lambda value, dtype: value

    def __call__(self, columns: Columns) -> Any:
        return self._kind._make(
            self._convert(columns.get(field.name, []), field.dtype) for field in self._schema
        )
