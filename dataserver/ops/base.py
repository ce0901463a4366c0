"""The interface of every op, and the random draws that an op is given."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataserver import native
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.ops.rows import (
    ColumnAllocator,
    OutputRows,
    RowBatch,
    images_of,
    scratch,
    sizes_of,
    whole_pixels,
    zero_columns,
)
from dataserver.usercode.call import seeds_for
from dataserver_client.common.hashing import DRAWS
from dataserver_client.common.schema import SPATIAL_KINDS, Array, Field, Indices
from dataserver_client.errors import UsageError
from dataserver_client.transforms import Transform
from dataserver_client.usercode.nesting import BFLOAT16
from dataserver_client.usercode.provenance import source_of

# This is a transform's index in its list, preceded by the indices of any enclosing lists.
Path: TypeAlias = tuple[int, ...]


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
