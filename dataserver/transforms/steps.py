"""What every step of a chain of transforms offers, and the steps that the extension runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from dataserver import native
from dataserver.transforms.geometry import Geometry, Stage, common_grid, for_partner
from dataserver.transforms.placing import PLACERS
from dataserver.transforms.rendering import Canvas, Clock, render, sizes_of, whole_pixels
from dataserver_client import levels
from dataserver_client import transforms as T
from dataserver_client.errors import UsageError
from dataserver_client.hashing import DRAWS, uniforms
from dataserver_client.schema import Array, Columns, Indices, Kind

# Room for a named column of (rows, height, width, channels), with any strides.
Room: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Array]
# A transform's place in the list, and in any list around it. It keys the transform's draws.
Path: TypeAlias = tuple[int, ...]


def scratch(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Room that lasts for one task. Planar, since that is what most batches end up as."""
    rows, height, width, channels = shape
    return np.empty((rows, channels, height, width), dtype).transpose(0, 2, 3, 1)


@dataclass
class Rows:
    """The records on their way through a chain. Steps replace columns, never write into them."""

    columns: Columns
    kinds: dict[str, Kind]
    positions: Indices
    seed: int
    clock: Clock
    records: Indices
    epoch: int = 0
    # Why rows were left out of a collated batch. Any other step raises BadRecordError instead.
    bad: dict[int, str] = field(default_factory=dict)
    like_pillow: bool = False

    def named(self, *kinds: Kind) -> list[str]:
        return [name for kind in kinds for name in self.columns if self.kinds[name] == kind]


class Step(Protocol):
    def __call__(self, rows: Rows, room: Room) -> None: ...


@functools.singledispatch
def step_for(transform: T.Transform, path: Path) -> Step:
    """The step that runs a transform which is no crop, resize or flip."""
    raise UsageError(f"{type(transform).__name__} is not a transform that the daemon knows")


@dataclass(frozen=True)
class Move:
    """A run of crops, resizes and flips. One Geometry serves all of a record's images and masks."""

    transforms: Sequence[tuple[Path, T.Transform]] = ()

    def __call__(self, rows: Rows, room: Room) -> None:
        for name, stages in self.stages(rows).items():
            rows.columns[name] = render(
                rows.columns[name],
                stages,
                functools.partial(room, name),
                rows.clock,
                rows.kinds[name] == "mask",
            )

    def stages(self, rows: Rows) -> Mapping[str, list[Stage]]:
        sizes = {name: sizes_of(rows.columns[name]) for name in rows.named("image", "mask")}
        if not sizes:
            return {}
        first, *partners = sizes.values()
        geometry = Geometry(first, common_grid(first, partners) if partners else None)
        for path, transform in self.transforms:

            def draw(count: int, path: Path = path) -> Array:
                return uniforms(rows.positions, count, rows.seed, DRAWS, *path)

            PLACERS[type(transform)](transform, geometry, draw)
        for stage in geometry.stages:
            stage.like_pillow = rows.like_pillow
        return {
            name: geometry.stages if own is first else for_partner(geometry.stages, first, own)
            for name, own in sizes.items()
        }


_table = functools.lru_cache(16)(levels.table)


@dataclass(frozen=True)
class Level:
    """Normalize, or a table that stands for it."""

    normalize: T.Normalize | levels.Lookup

    def __call__(self, rows: Rows, room: Room) -> None:
        dtype = np.dtype(np.uint16 if self.normalize.dtype == "bfloat16" else self.normalize.dtype)
        for name in rows.named("image"):
            column = rows.columns[name]
            if isinstance(column, np.ndarray):
                rows.columns[name] = target = room(name, column.shape, dtype)
                self._write(column, target)
                continue
            canvas = Canvas(len(column), functools.partial(room, name))
            for image in column:
                pixels = whole_pixels(image, rows.clock)
                self._write(pixels[None], canvas.next_row(pixels.shape, dtype)[None])
            rows.columns[name] = canvas.column()

    def _write(self, source: Array, target: Array) -> None:
        if source.dtype == np.uint8:
            native.lookup(source, _table(self.normalize, source.shape[3]), target)
        elif isinstance(self.normalize, T.Normalize):
            target[...] = levels.normalized(source, self.normalize)
        else:
            raise UsageError(f"Lookup needs images of uint8, not of {source.dtype}")


@step_for.register
def _level(transform: T.Normalize | levels.Lookup, path: Path) -> Step:
    return Level(transform)
