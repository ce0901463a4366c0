"""Normalize's arithmetic. Workers and GPUs look bytes up in one table, so they agree exactly."""

from dataclasses import dataclass

import numpy as np

from dataserver_client.common.bfloat16 import to_bfloat16
from dataserver_client.common.checks import choice
from dataserver_client.common.schema import Array
from dataserver_client.errors import UsageError
from dataserver_client.transforms import Normalize, Transform


@dataclass(frozen=True)
class NormalizeTable(Transform):
    """Replaces each pixel value by its entry in a lookup table of shape (channels, 256).

    The drop-in fills the table by running torchvision's own steps, so its rounding is theirs.
    """

    table: bytes
    dtype: str = "float32"

    def __post_init__(self) -> None:
        choice("Lookup's dtype", self.dtype, ("float32", "float16", "bfloat16"))
        if not isinstance(self.table, bytes):
            raise UsageError("Lookup's table must be bytes. In a config file, use Normalize")

    def values(self, channels: int) -> Array:
        dtype = np.dtype(np.uint16 if self.dtype == "bfloat16" else self.dtype)
        if len(self.table) != channels * 256 * dtype.itemsize:
            raise UsageError(f"Lookup's table must have 256 values for each of {channels} channels")
        return np.frombuffer(self.table, dtype).reshape(channels, 256).copy()


def normalized(values: Array, normalize: Normalize) -> Array:
    """Channels are the last axis. bfloat16, which NumPy lacks, comes as its bits in uint16."""
    mean, std = (np.array(x, np.float32) for x in (normalize.mean, normalize.std))
    channels = values.shape[-1]
    if {mean.size, std.size} - {1, channels}:
        raise UsageError(
            f"Normalize has {mean.size} means and {std.size} deviations, but the images have "
            f"{channels} channels. Give one for each channel, or set the Loader's color"
        )
    result = values.astype(np.float32)
    if values.dtype == np.uint8:
        result /= np.float32(255)
    result -= mean
    result /= std
    if normalize.dtype != "bfloat16":
        return result.astype(normalize.dtype, copy=False)
    return to_bfloat16(result)


def table(normalize: Normalize | NormalizeTable, channels: int) -> Array:
    """What each of the 256 levels becomes, as (channels, 256)."""
    if isinstance(normalize, NormalizeTable):
        return normalize.values(channels)
    levels = np.repeat(np.arange(256, dtype=np.uint8)[:, None], channels, axis=1)
    return np.ascontiguousarray(normalized(levels, normalize).T)
