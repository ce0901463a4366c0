"""HDF5's virtual arrays, which are made of parts of others."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dataserver.datasets.arrays.stored import Piece
from dataserver_client.errors import DatasetError

if TYPE_CHECKING:
    from dataserver.datasets.arrays.hdf5 import Hdf5Array, Hdf5File


def sources_of(stored: "Hdf5Array") -> Iterator[tuple[Any, "Hdf5File", Any]]:
    """Each mapping with its file and array, looked for where HDF5 looks."""
    files: dict[Path, Hdf5File] = {}
    for mapping in stored.array.virtual_sources() if stored.array.is_virtual else ():
        name, folder = Path(mapping.file_name), stored.home.parent
        places = [folder / name, folder / name.name, name.absolute()]
        path = stored.home if name == Path() else next(filter(Path.is_file, places), None)
        if path is not None and path not in files:
            files[path] = stored.file.beside(path)
        source = files[path].find(mapping.dset_name) if path else None
        if path is None or source is None:
            raise DatasetError(
                f"{stored.label} is a virtual array, and its part {mapping.file_name}:"
                f"{mapping.dset_name} cannot be found, so it would read as zeros. "
                f"Put that file in {folder}"
            )
        box = _box(mapping.src_space, source.shape)
        wanted = mapping.vspace.get_select_npoints() if _box(mapping.vspace, stored.shape) else 0
        if box and (
            len(box) != len(source.shape)
            or any(span.stop > side for span, side in zip(box, source.shape, strict=False))
            or math.prod(map(len, box)) < wanted
        ):
            raise DatasetError(
                f"{stored.label} is a virtual array that takes more from {source.label} than its "
                f"{source.shape}. Check that that file was written to its end"
            )
        yield mapping, files[path], source.array


def _box(space: Any, shape: tuple[int, ...]) -> list[range] | None:
    """What a selection spans along each axis, if it is one solid box."""
    import h5py

    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return [range(side) for side in shape]
    try:
        box = [range(low, high + 1) for low, high in zip(*space.get_select_bounds(), strict=True)]
        return box if math.prod(map(len, box)) == space.get_select_npoints() else None
    except (RuntimeError, ValueError, TypeError, OverflowError):  # empty, or without an end
        return None


def stacked(stored: "Hdf5Array", axis: int) -> list[Piece]:
    """The parts' own pieces, if they are runs of whole records that leave no gap. Else none."""
    runs = []
    for mapping, source in stored.sources():
        target, origin = _box(mapping.vspace, stored.shape), _box(mapping.src_space, source.shape)
        if not target or not origin or list(map(len, target)) != list(map(len, origin)):
            return []
        shape = tuple(len(span) for number, span in enumerate(target) if number != axis)
        if not shape == stored.record_shape(axis) == source.record_shape(axis):
            return []
        if source.dtype != stored.dtype or source.sources():
            return []
        runs.append((target[axis], origin[axis].start, source))
    runs.sort(key=lambda run: run[0].start)
    edges = [0, *(edge for span, _, _ in runs for edge in (span.start, span.stop))]
    if edges[::2] != [*edges[1::2], stored.shape[axis]]:
        return []
    wholes: dict[str, Piece] = {}
    for _, _, source in runs:
        if source.label not in wholes:
            source.watches = [*source.watches, stored.watches[0]]
            (wholes[source.label],) = source.pieces(axis)
    return [replace(wholes[x.label], first=first, count=len(span)) for span, first, x in runs]
