"""The interface of every op, and the rows that ops work on."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataserver import native
from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.usercode.call import seeds_for
from dataserver.usercode.traits import PLAIN, Traits
from dataserver_client.common.hashing import DRAWS
from dataserver_client.common.schema import (
    SPATIAL_KINDS,
    Array,
    Column,
    Columns,
    Field,
    Indices,
    Kind,
)
from dataserver_client.errors import UsageError
from dataserver_client.transforms import Transform
from dataserver_client.usercode.nesting import ALONE, BFLOAT16, LIST, VIEWS, place_of
from dataserver_client.usercode.provenance import source_of

# This is a transform's index in its list, preceded by the indices of any enclosing lists.
Path: TypeAlias = tuple[int, ...]
# Both return an array of the given shape and dtype, with any strides. The shape is (rows, height,
# width, channels), and for clips it has an axis of frames after the rows.
Allocator: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
ColumnAllocator: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Array]

FRAMES = LIST + "frames"  # This prefix marks a clip whose frames have a column each.
BFLOAT16_LAST = "no transform can read bfloat16 images. Put the transform that makes them last"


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


class Draws(NamedTuple):
    """Random numbers that depend only on the seed, each row's position and one op's path."""

    positions: Indices
    seed: int
    path: Path | None = None

    def of(self, op: "Op") -> "Draws":
        # The result of an op that is not marked as random may be cached, so its draws must fail.
        return Draws(self.positions, self.seed, op.path if op.is_random else None)

    def uniform(self, count: int) -> NDArray[np.float64]:
        """`count` numbers in [0, 1) for each row."""
        assert self.path is not None, "an op that draws must set is_random"
        return native.uniforms(self.positions, count, self.seed, DRAWS, *self.path)

    def seeds(self, *keys: int) -> list[int]:
        """Return one seed per row for a user's Python. Different keys give unrelated seeds."""
        assert self.path is not None, "an op that draws must set is_random"
        return seeds_for(self.positions, self.seed, *self.path, *keys)


class Step(Protocol):
    """A unit of a worker's work: one op, several fused ops, or a check."""

    def run(self, rows: RowBatch, draws: Draws) -> None: ...


def run_steps(
    steps: Sequence[Step], rows: RowBatch, draws: Draws, allocate: ColumnAllocator = scratch
) -> None:
    """Only the last step writes to the memory that `allocate` gives."""
    for step in steps:
        rows.allocate = allocate if step is steps[-1] else scratch
        step.run(rows, draws)


class Op(ABC):
    """Runs one transform. To register an op, write `class BlurOp(PixelOp, runs=T.Blur)`.

    `sample_params` makes all random choices and sees no pixels. `apply` is deterministic. A row's
    result never depends on the other rows. Other code may rely only on the attributes below. The
    daemon builds ops to read those attributes, so a constructor must never load a user's code.
    """

    _by_transform: ClassVar[dict[type[Transform], type["Op"]]] = {}

    is_random = True
    is_geometric = False
    gives_instructions = False  # whether it is an InstructionOp that can fuse with others
    only_erases = False  # whether it only overwrites pixels, so that it can follow any dtype
    has_kernel = False  # whether it can record itself on DeviceImages, for decode="gpu"
    runs_on_device = False  # whether the client can run it after the CPU route, on uint8 images
    needs_images = True  # whether arrays from a user's Python must first be turned into images
    keeps_columns = True  # whether `output_field` describes all columns that it makes
    reads_tags = False  # whether images must carry their files' EXIF tags
    reads_all_fields = False  # whether it reads fields that the batch leaves out
    may_resize_masks = False  # whether it may bring a mask to the size of its image
    drops_objects = False  # whether it may remove boxes or keypoints, with their labels
    must_be_last = ""  # if no op can follow this one, the error message that says so

    def __init_subclass__(cls, runs: type[Transform] | None = None) -> None:
        if runs:
            Op._by_transform[runs] = cls

    def __init__(self, transform: Any, path: Path) -> None:
        self.transform = transform
        self.path = path  # It seeds the op's draws, so saved states rely on it.
        self.name = type(transform).__name__
        self.source = source_of(transform)  # The torchvision steps that it was translated from.

    @staticmethod
    def of(transform: Transform, path: Path) -> "Op":
        kind = Op._by_transform.get(type(transform))
        if kind is None:
            raise UsageError(f"{type(transform).__name__} is not a transform that the daemon knows")
        return kind(transform, path)

    @property
    def runs_python(self) -> bool:
        return bool(self.transform._runs_python)

    @property
    def host_reason(self) -> str:
        """Why the op cannot run on DeviceImages. It is empty if the op can."""
        if self.runs_python:
            return f"{self.label} runs Python"
        return "" if self.has_kernel else f"{self.name} has no kernel for a GPU"

    @property
    def label(self) -> str:
        code = self.transform._code
        return f"the transform {code.label}" if code else self.name

    @property
    def is_cacheable(self) -> bool:
        """Whether the pixel cache may keep its result."""
        return not self.is_random and not self.runs_python

    def output_field(self, field: Field) -> Field:
        """Return a field of the schema as it is after this op."""
        return replace(field, shape=None) if field.kind in SPATIAL_KINDS else field

    def sample_params(self, draws: Draws, sizes: Indices) -> Any:
        """Choose each row's parameters. `sizes` holds the width and height of its first image."""
        return None

    @abstractmethod
    def apply(self, params: Any, data: Any) -> None:
        """Change `data`, which is a RowBatch, or a Geometry if the op is geometric."""

    def run(self, rows: RowBatch, draws: Draws) -> None:
        if type(self).sample_params is Op.sample_params:  # This op has no parameters.
            self.apply(None, rows)
            return
        names = rows.named(*SPATIAL_KINDS)
        sizes = sizes_of(rows.columns[names[0]]) if names else zero_columns(len(rows.records), 2)
        self.apply(self.sample_params(draws.of(self), sizes), rows)


class PixelOp(Op):
    """Changes the values of every image and moves nothing, so other fields stay as they are.

    Its parameters are None, or an array with one row for each record. A record's images share them.
    """

    dtype: str | None = None  # the result's dtype, if it differs from the input's

    def output_field(self, field: Field) -> Field:
        field = super().output_field(field)
        return replace(field, dtype=self.dtype) if self.dtype and field.kind == "image" else field

    def output_dtype(self, source: Array, mode: str) -> np.dtype[Any]:
        # NumPy has no bfloat16, so such an image is held as its bits.
        return np.dtype("uint16" if self.dtype == BFLOAT16 else self.dtype or source.dtype)

    @abstractmethod
    def apply_pixels(self, params: Any, source: Array, target: Array, mode: str) -> None:
        """Fill `target` from `source`. Both are (rows, height, width, channels).

        `mode` is Pillow's mode of images that came from a user's Python, and otherwise empty.
        """

    def record(self, params: Any, images: DeviceImages) -> Any:
        """Return the images with instructions added that give what `apply_pixels` gives."""
        raise NeedsHost

    def apply(self, params: Any, rows: RowBatch) -> None:
        for name in rows.named("image"):
            column = rows.columns[name]
            if isinstance(column, DeviceImages):
                rows.columns[name] = self.record(params, column)
                continue
            modes = [traits.mode for traits in rows.traits.get(name, ())]
            if isinstance(column, np.ndarray) and len(set(modes)) <= 1:
                mode = modes[0] if modes else ""
                target = rows.allocate(name, column.shape, self.output_dtype(column, mode))
                self.apply_pixels(params, column, target, mode)
                rows.columns[name] = target
                continue
            output = OutputRows(len(column), functools.partial(rows.allocate, name))
            for row, image in enumerate(images_of(column)):
                source, mode = whole_pixels(image, rows.clock)[None], modes[row] if modes else ""
                target = output.next_row(source.shape[1:], self.output_dtype(source, mode))
                own = None if params is None else params[row : row + 1]
                self.apply_pixels(own, source, target[None], mode)
            rows.columns[name] = output.column()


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


def refuse_bfloat16(name: str) -> None:
    if place_of(name).mark == BFLOAT16:
        raise UsageError(BFLOAT16_LAST)


def views_of(name: str) -> tuple[int, ...]:
    return tuple(link.number for link in place_of(name).links if link.form.startswith(VIEWS))


@functools.lru_cache(1024)
def spellings_of(name: str) -> tuple[str, ...]:
    """Return the names that a setting may use for a column: a path like "1.boxes", or a key."""
    keys = [link.key for link in place_of(name).links if not link.form.startswith((VIEWS, FRAMES))]
    last = [key for key in keys if isinstance(key, str)][-1:]
    return ".".join(map(str, keys)), *last


def title_of(name: str) -> str:
    """Return a column's name for messages, such as 'mask' or sample[1]['boxes']."""
    links = [
        link for link in place_of(name).links if not link.form.startswith((ALONE, VIEWS, FRAMES))
    ]
    if len(links) == 1 and isinstance(links[0].key, str):
        return repr(links[0].key)
    return "sample" + "".join(f"[{link.key!r}]" for link in links)
