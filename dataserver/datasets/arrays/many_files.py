"""Several HDF5 or NumPy files as one dataset. Each is one record, or they are joined end to end."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from dataserver.datasets.arrays.detector import choose_scan
from dataserver.datasets.arrays.field_selection import FieldSelection, listed, selected
from dataserver.datasets.arrays.field_table import FieldTable
from dataserver.datasets.arrays.file_records import (
    SAMPLED_MEMBERS,
    has_patterns,
    records_of,
    whole_file,
)
from dataserver.datasets.arrays.hdf5 import hdf5_file, is_hdf5
from dataserver.datasets.arrays.numpy_files import kind_of, numpy_file
from dataserver.datasets.arrays.record_axis import (
    LABEL_NAMES,
    MANY,
    AxisGuess,
    Member,
    guess_axis,
    is_picture,
    largest,
    main_array,
)
from dataserver.datasets.arrays.series import find_series, natural_order
from dataserver.datasets.arrays.stored import ArrayFile, MemoryArray
from dataserver.datasets.context import OpenContext
from dataserver.datasets.splits import archives_of_split
from dataserver.sources.base import evenly_spaced
from dataserver.sources.changes import FileStamp
from dataserver.sources.patterns import is_glob
from dataserver.sources.remote.array_file import RemotePath, is_remote
from dataserver.sources.store import StoredObject
from dataserver_client.common.paths import split_paths
from dataserver_client.errors import DatasetError

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".mat")
NUMPY_SUFFIXES = (".npy", ".npz")
_WATCHED_FILES = 256
_TWICE = "so records may come twice"
_DETECTOR_PART = re.compile(r"(.*)_data_\d{6}\.h5")


def recognises(context: OpenContext) -> bool:
    """Whether a folder or a pattern holds mostly array files. A folder of pictures stays one."""
    spec = context.spec
    if os.path.isfile(context.path) or spec.dtype or spec.window or context.pictures:
        return False
    files = context.files.objects
    own = [stored for stored in files if _is_array_file(stored)]
    most_bytes = 2 * sum(x.size for x in own) > sum(x.size for x in files)
    return most_bytes and 2 * len(own) >= len(files) - MANY


def _is_array_file(stored: StoredObject) -> bool:
    return stored.name.lower().endswith((*HDF5_SUFFIXES, *NUMPY_SUFFIXES))


def named_files(context: OpenContext) -> list[StoredObject]:
    """Return the files of a folder or a pattern in natural order, and those of a list as given."""
    files, paths = context.files, split_paths(context.spec.path or "")
    found = files.objects
    if files.folder is not None or any(map(is_glob, paths)):
        found = list(filter(_is_array_file, found)) or (found if files.folder is None else [])
        if len(paths) == 1:
            found.sort(key=lambda stored: natural_order(stored.name))
    # A master file serves its parts already.
    names = {stored.name for stored in found}
    found = [
        stored
        for stored in found
        if not ((part := _DETECTOR_PART.fullmatch(stored.name)) and f"{part[1]}_master.h5" in names)
    ]
    if not found:
        raise DatasetError(f"{files.title} holds no HDF5 or NumPy files; leave out `format`")
    return archives_of_split(files, found, context.spec.split)


def paths_of(context: OpenContext, files: Sequence[StoredObject]) -> list[Path]:
    store = context.files.store
    return [RemotePath(store, x).as_path() if store.remote else Path(x.name) for x in files]


@contextmanager
def array_file(path: Path, context: OpenContext, count: int = 1) -> Iterator[ArrayFile]:
    """Open one of `count` files, of either kind."""
    stamp = None if is_remote(path) else FileStamp(path, watch_maps=count <= _WATCHED_FILES)
    progress = context.opener.progress
    if kind_of(path):
        with numpy_file(path, progress, stamp) as numpy:
            yield numpy
    elif is_hdf5(path):
        with hdf5_file(path, progress, stamp, context.spec.encoding) as hdf5:
            yield hdf5
    else:
        raise DatasetError(
            f"{path} is neither an HDF5 nor a NumPy file. If MATLAB wrote it, save it with -v7.3. "
            "Otherwise move it away, or name the other files by a pattern"
        )


def gather_files(
    context: OpenContext, paths: Sequence[Path], title: str, is_hdf5_list: bool = False
) -> FieldTable:
    """Find the records of all the files. An HDF5 list is joined unless it surely holds samples."""
    spec, table = context.spec, FieldTable(len(paths))
    names = _relative_names(paths)
    classes = _class_folders(context, paths, names)
    are_samples = bool(classes) and names[0].endswith(".npy")
    axis, is_inside = _record_axis(context, paths, title, is_hdf5_list, are_samples, table)
    if not is_hdf5_list:
        _check_alike(names, title, table)
    labels = {name: number for number, name in enumerate(classes if axis == "new" else ())}
    users: dict[Path, Path] = {}
    for number, (path, name) in enumerate(zip(paths, names, strict=True)):
        context.opener.progress("opening files", number, len(paths))
        with array_file(path, context, len(paths)) as file:
            if axis != "new" or is_inside:
                known = len(table.stamps)
                for choice in records_of(file, replace(spec, axis=axis), str(path)):
                    choice.key = choice.key and f"{name}/{choice.key}"
                    table.add(choice, str(path), file)
                _check_served_once(path, table.stamps[known:], users, table)
                continue
            choice = whole_file(file, spec, str(path), number)
            choice.key = name
            if labels and not spec.select:
                _add_label(choice, labels, name)
            table.add(choice, str(path), file)
    return table


def _check_served_once(
    path: Path, stamps: Sequence[FileStamp], users: dict[Path, Path], table: FieldTable
) -> None:
    """Warn if links lead two files to one. `users` has the first file that led to each."""
    for holder in {stamp.path for stamp in stamps}:
        if (other := users.setdefault(holder, path)) != path and not any(
            _TWICE in warning for warning in table.warnings
        ):
            table.warnings.append(
                f"{other} and {path} both serve arrays of {holder}, {_TWICE}. Name only one master "
                "file for each scan, by its path or by a pattern"
            )


def _add_label(choice: FieldSelection, labels: dict[str, int], name: str) -> None:
    if "label" not in choice.fields:  # An attribute may give it.
        choice.fields["label"] = MemoryArray(np.array([labels[name.partition("/")[0]]])), 0
        choice.classes = list(labels)


def _relative_names(paths: Sequence[Path]) -> list[str]:
    """Name each file from the deepest folder that holds them all."""
    parts = [str(path).split("/") for path in paths]
    low, high, shared = min(parts), max(parts), 0
    while shared < min(len(low), len(high)) - 1 and low[shared] == high[shared]:
        shared += 1
    return ["/".join(own[shared:]) for own in parts]


def _class_folders(context: OpenContext, paths: Sequence[Path], names: Sequence[str]) -> list[str]:
    """A file of one array holds no label, so its sub-folder is its class, as a picture's is."""
    if not context.path.is_dir() or not all("/" in name for name in names):
        return []
    with array_file(paths[0], context, len(paths)) as file:
        if len(file.names) != 1 or file.names[0] in LABEL_NAMES:
            return []
    return sorted({name.partition("/")[0] for name in names})


def _record_axis(
    context: OpenContext,
    paths: Sequence[Path],
    title: str,
    is_hdf5_list: bool,
    are_samples: bool,
    table: FieldTable,
) -> tuple[int | Literal["new"] | None, bool]:
    """Return the axis, and whether the records are arrays or groups inside each file."""
    spec = context.spec
    with ExitStack() as stack:
        files = [
            stack.enter_context(array_file(paths[number], context, len(paths)))
            for number in evenly_spaced(len(paths), SAMPLED_MEMBERS).tolist()
        ]
        first, where = files[0], str(paths[0])
        if has_patterns(first, spec):
            return spec.axis, True
        if _holds_records(first, context, where):
            return "new", True
        if spec.axis is not None or (len(paths) == 1 and not is_hdf5_list):
            return spec.axis, False
        if choose_scan(first, spec, where):
            return 0, False
        members = [_member(file, context) for file in files]
        if not all(members):
            return 0, False
        guess = guess_axis(members, len(paths), PurePosixPath(where).name)
        shapes, main = listed(members[0]), members[0][main_array(members[0])]
        has_label = any(name in LABEL_NAMES for name in first.attribute_names(""))
        rests = {member[largest(member)].shape[1:] for member in members}
    if guess.axis is None and (len(rests) > 1 or (has_label and len(main.shape) < 4)):
        guess = AxisGuess("new", len(rests) > 1)
    if guess.axis is None and is_picture(main.shape):
        guess = AxisGuess("new")
    # A few unnumbered files of long arrays, such as x.npy and y.npy, are more likely fields.
    is_numbered = all(re.search(r"\d", PurePosixPath(str(path)).stem) for path in paths[:MANY])
    if not is_hdf5_list and len(paths) < MANY and not is_numbered and not is_picture(main.shape):
        guess = guess if guess.axis == 0 or len(members[0]) > 1 else AxisGuess(None)
    if are_samples and guess != AxisGuess(0, True):
        guess = AxisGuess("new", True)
    found = f"{title} names {len(paths):,} files, and the first holds {shapes}"
    joined = f'{found}. Their rows are served end to end. Set axis="new" if each file is one '
    joined += "record, or axis=0 to confirm that it holds many"
    if is_hdf5_list and not (guess.is_sure and guess.axis == "new" and main.shape[:1] != (1,)):
        looks_single = guess.axis == "new" or (guess.axis is None and len(main.shape) < 4)
        table.warnings += [joined] * (looks_single and main.shape[:1] != (1,))
        return 0, False
    if guess.axis is None:
        raise DatasetError(
            f'{found}, so it is not clear what a record is. Set axis="new" if each file is one '
            "record, or axis=0 to join their rows end to end. If each is a field, use `zip`"
        )
    if not guess.is_sure:
        single = f'{found}. Each file is served as one record. Set axis="new" to confirm that, or '
        table.warnings.append(single + "axis=0 to join their rows" if guess.axis else joined)
    return guess.axis, False


def _holds_records(file: ArrayFile, context: OpenContext, where: str) -> bool:
    """Whether a file holds many arrays or groups that are records, and not the parts of one."""
    spec, series = context.spec, find_series(file.names)
    least = 4 * MANY if spec.axis == "new" else MANY
    if series is None or len(series.keys) < least or isinstance(spec.axis, int):
        return False
    try:
        return next(records_of(file, spec, where)).key is not None
    except DatasetError:
        return False


def _member(file: ArrayFile, context: OpenContext) -> Member:
    """Return the arrays to judge a file by: those that are selected, and any labels of rows."""
    wanted = list(selected(context.spec).values())
    arrays = {x: array for x, array in file.arrays(wanted, strict=False).items() if not array.flaw}
    chosen = {name: arrays[name] for name in wanted if name in arrays}
    if not chosen:
        return arrays
    main = chosen[largest(chosen)]
    labels = {
        name: array
        for name, array in arrays.items()
        if array.shape and array.shape[:1] == main.shape[:1] and array.nbytes < main.nbytes
    }
    return labels | chosen


def _check_alike(names: Sequence[str], title: str, table: FieldTable) -> None:
    """Warn if the files look like the fields of fewer records, as `0_rgb` and `0_depth` do."""
    series = find_series(names)
    if series is None or not series.is_numbered or series.rivals:
        return
    if len({pattern.rpartition("/")[2] for pattern in series.patterns.values()}) > 1:
        table.warnings.append(
            f"{title} holds files of several kinds: {', '.join(series.patterns.values())[:200]}. "
            "All are served as the same field. Name one kind by a pattern, or pair them with `zip`"
        )
