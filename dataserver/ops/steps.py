"""What every step of a chain of transforms offers, and the steps that the extension runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from dataserver import native
from dataserver.ops.coordinates import (
    cannot_move,
    canvas_sizes,
    find_coordinates,
    moved,
    refuse_plain,
    values_of,
)
from dataserver.ops.geometric import PLACERS
from dataserver.ops.geometry import Geometry, Stage, common_grid, for_partner
from dataserver.ops.renderer import OutputRows, images_of, render, sizes_of, whole_pixels
from dataserver.ops.rows import RowBatch as RowBatch
from dataserver.ops.rows import title_of
from dataserver.ops.torchvision_modes import converted
from dataserver.usercode.columns import column_of
from dataserver_client import transforms as T
from dataserver_client.common import normalize
from dataserver_client.common.hashing import DRAWS, uniforms
from dataserver_client.common.schema import Array
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import place_of
from dataserver_client.usercode.provenance import is_from_v2, source_of

# Room for a named column of (rows, height, width, channels), with any strides.
Room: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Array]
# A transform's place in the list, and in any list around it. It keys the transform's draws.
Path: TypeAlias = tuple[int, ...]


def scratch(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Room that lasts for one task. Planar, since that is what most batches end up as."""
    rows, height, width, channels = shape
    return np.empty((rows, channels, height, width), dtype).transpose(0, 2, 3, 1)


class Step(Protocol):
    def __call__(self, rows: RowBatch, room: Room) -> None: ...


@functools.singledispatch
def step_for(transform: T.Transform, path: Path) -> Step:
    """The step that runs a transform which is no crop, resize or flip."""
    raise UsageError(f"{type(transform).__name__} is not a transform that the daemon knows")


@dataclass(frozen=True)
class Move:
    """A run of crops, resizes and flips. One Geometry serves all of a record's images and masks."""

    transforms: Sequence[tuple[Path, T.Transform]] = ()

    def __call__(self, rows: RowBatch, room: Room) -> None:
        for name, stages in self.stages(rows, self._followers(rows)).items():
            column = rows.columns[name]
            if rows.kinds[name] == "array":
                values = moved(values_of(column), stages)
                rows.columns[name] = column_of(place_of(name).links, values)[1]
                continue
            is_mask, traits = rows.kinds[name] == "mask", rows.traits.get(name, ())
            allocate = functools.partial(room, name)
            rows.columns[name] = render(column, stages, allocate, rows.clock, is_mask, traits)
            if traits and any(stage.interpolation and not stage.source for stage in stages):
                # A built-in resize makes grey of black and white.
                rows.traits[name] = [x._replace(form="L") if x.mode == "1" else x for x in traits]

    def _followers(self, rows: RowBatch) -> list[str]:
        """The columns of boxes and keypoints. Only what was translated from v2 moves them."""
        found = find_coordinates(rows)
        typed = list(filter(rows.keeps, found.typed))
        for _, transform in self.transforms if typed or found.plain else ():
            name, source = type(transform).__name__, source_of(transform)
            refuse_plain(found, name)
            if not is_from_v2(source):
                owner = "torchvision's v1" if source else "the built-in"
                raise cannot_move(f"{owner} {name}", title_of(typed[0]))
            if isinstance(transform, T.RandomCrop) and transform.padding_mode != "constant":
                raise UsageError(
                    f"RandomCrop cannot move {title_of(typed[0])} with padding_mode="
                    f'"{transform.padding_mode}", which repeats objects. Use "constant"'
                )
        return typed

    def stages(self, rows: RowBatch, followers: Sequence[str] = ()) -> Mapping[str, list[Stage]]:
        sizes = {name: sizes_of(rows.columns[name]) for name in rows.named("image", "mask")}
        if not sizes:
            return {}
        sizes |= {name: canvas_sizes(values_of(rows.columns[name])) for name in followers}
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


_table = functools.lru_cache(16)(normalize.table)


@dataclass(frozen=True)
class Level:
    """Normalize, or a table that stands for it."""

    normalize: T.Normalize | normalize.NormalizeTable

    def __call__(self, rows: RowBatch, room: Room) -> None:
        dtype = np.dtype(np.uint16 if self.normalize.dtype == "bfloat16" else self.normalize.dtype)
        source = source_of(self.normalize)
        for name in rows.named("image"):
            column, traits = rows.columns[name], rows.traits.pop(name, None)
            if isinstance(column, np.ndarray) and (column.dtype == np.uint8 or not source):
                rows.columns[name] = target = room(name, column.shape, dtype)
                self._write(column, target)
                continue
            canvas = OutputRows(len(column), functools.partial(room, name))
            for row, image in enumerate(images_of(column)):
                pixels = whole_pixels(image, rows.clock)
                if source and pixels.dtype != np.uint8 and isinstance(self.normalize, T.Normalize):
                    mode = traits[row].mode if traits else ""
                    pixels = converted(pixels, self.normalize, source, mode)
                    canvas.next_row(pixels.shape, pixels.dtype)[...] = pixels
                else:
                    self._write(pixels[None], canvas.next_row(pixels.shape, dtype)[None])
            rows.columns[name] = canvas.column()

    def _write(self, source: Array, target: Array) -> None:
        if source.dtype == np.uint8:
            native.lookup(source, _table(self.normalize, source.shape[3]), target)
        elif isinstance(self.normalize, T.Normalize):
            target[...] = normalize.normalized(source, self.normalize)
        else:
            raise UsageError(f"Lookup needs images of uint8, not of {source.dtype}")


@step_for.register
def _level(transform: T.Normalize | normalize.NormalizeTable, path: Path) -> Step:
    return Level(transform)
