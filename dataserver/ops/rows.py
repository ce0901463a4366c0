"""A task's records as columns, and how ops read and allocate columns of images."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.ops.column_names import spellings_of
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.usercode.traits import PLAIN, Traits
from dataserver_client.common.schema import Array, Column, Columns, Indices, Kind

# Both return an array of the given shape and dtype, with any strides. The shape is (rows, height,
# width, channels), and for clips it has an axis of frames after the rows.
Allocator: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
ColumnAllocator: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Array]


def scratch(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Allocate a temporary column. It is stored channels first, as most batches end up."""
    return from_planar(np.empty(planar_shape(shape), dtype))


def planar_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-3], shape[-1], shape[-3], shape[-2])


def from_planar(pixels: Array) -> Array:
    return pixels.swapaxes(-3, -2).swapaxes(-2, -1)


def to_planar(pixels: Array) -> Array:
    return pixels.swapaxes(-2, -1).swapaxes(-3, -2)


@dataclass
class DecodeTimer:
    """Counts the time spent decoding, which happens on demand inside the ops."""

    decode_s: float = 0.0


@dataclass
class RowBatch:
    """A task's records, as columns. An op replaces a column, and never writes into one."""

    columns: Columns
    kinds: dict[str, Kind]
    records: Indices
    epoch: int = 0
    like_pillow: bool = False
    # If true, a dataset's PIL images keep their mode, as torchvision expects, and do not become
    # RGB.
    keeps_modes: bool = False
    clock: DecodeTimer = field(default_factory=DecodeTimer)
    # The running op gets its output arrays from this. The last op writes into the slot itself.
    allocate: ColumnAllocator = scratch
    # This says why rows were left out of a collated batch. Other ops raise BadRecordError.
    bad: dict[int, str] = field(default_factory=dict)
    # These describe the images and masks that came from Python, or whose tags Python will read.
    traits: dict[str, list[Traits]] = field(default_factory=dict)
    # Only these fields will be read, so the others need not be transformed. None means all.
    wanted: frozenset[str] | None = None
    # Inside Views, these are the titles of the record's boxes and keypoints that no op can move.
    outside: Sequence[str] = ()
    # This is true if colour images are BGR, and None if some are BGR and others RGB.
    bgr: bool | None = False
    # This holds each field's role from the dataset's `kinds`, such as "boxes".
    roles: Mapping[str, str] = field(default_factory=dict)

    def named(self, *kinds: Kind) -> list[str]:
        """The names of the columns of these kinds, one kind after another."""
        return [name for kind in kinds for name in self.columns if self.kinds.get(name) == kind]

    def has_arrays(self) -> bool:
        """Whether any column of kind "array" holds more than one number a row."""
        for name, column in self.columns.items():
            if self.kinds[name] == "array" and (type(column) is not np.ndarray or column.ndim > 1):
                return True
        return False

    def keeps(self, name: str) -> bool:
        return self.wanted is None or name in self.wanted or name.partition("/")[0] in self.wanted

    def role_of(self, name: str) -> str | None:
        keys = spellings_of(name) if self.roles else ()
        return next(filter(None, map(self.roles.get, keys)), None)

    def traits_of(self, name: str) -> list[Traits]:
        return self.traits.get(name) or [PLAIN] * len(self.columns[name])


class OutputRows:
    """Allocates rows one by one, in one array if they share a shape and dtype, or else apart."""

    def __init__(self, rows: int, allocate: Allocator | None) -> None:
        self._count = rows
        self._allocate = allocate
        self._block: Array | None = None
        self._rows: list[Array] = []
        self._alike = allocate is not None

    def next_row(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if self._allocate and not self._rows:
            self._block = self._allocate((self._count, *shape), dtype)
        block = self._block
        if block is not None and block.shape[1:] == shape and block.dtype == dtype:
            self._rows.append(block[len(self._rows)])
        else:
            self._rows.append(np.empty(shape, dtype))
            self._alike = False
        return self._rows[-1]

    def column(self) -> Column:
        if self._alike and self._block is not None:
            return self._block
        return [ArrayImage(row) for row in self._rows]


def zero_columns(rows: int, count: int) -> Indices:
    """Return zeros in column-major order, because NumPy is slow along short rows."""
    return np.zeros((count, rows), np.int64).T


def sizes_of(column: Column) -> Indices:
    """Each row's width and height. No image is decoded for this."""
    if isinstance(column, DeviceImages):
        return column.sizes
    if isinstance(column, np.ndarray):
        sizes = zero_columns(len(column), 2)
        sizes[:] = column.shape[-2], column.shape[-3]
        return sizes
    return np.array([image.size for image in column], np.int64)


def is_scaled(size: tuple[int, int], other: tuple[int, int]) -> bool:
    """Whether one size is the other times a whole number, which may be 1."""
    small, large = sorted((size, other))
    factor = large[0] // max(small[0], 1)
    return large == (small[0] * factor, small[1] * factor)


def images_of(column: Column) -> Sequence[Image]:
    if isinstance(column, DeviceImages):
        raise NeedsHost
    return [ArrayImage(row) for row in column] if isinstance(column, np.ndarray) else column


def whole_pixels(image: Image, clock: DecodeTimer) -> Array:
    """All of an image's pixels. A file is decoded now, and again at each call."""
    began = time.perf_counter()
    pixels = image.pixels(Box(0, 0, *image.size))
    clock.decode_s += time.perf_counter() - began
    return pixels
