"""HDF5, CXI, NumPy files and arrays in memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from dataserver.datasets.arrays import hdf5_list
from dataserver.datasets.arrays.cxi import choose_cxi, is_cxi
from dataserver.datasets.arrays.dataset import ArrayDataset, ArraySource, Table
from dataserver.datasets.arrays.field_selection import choose, selected
from dataserver.datasets.arrays.hdf5 import hdf5_file, is_hdf5
from dataserver.datasets.arrays.numpy_files import kind_of, numpy_arrays
from dataserver.datasets.arrays.stored import InMemory
from dataserver.datasets.base import Dataset
from dataserver.datasets.context import Format, OpenContext
from dataserver.sources.changes import FileStamp
from dataserver_client.errors import DatasetError, UsageError

_SETTINGS = ("readers", "select", "axis")
_FILE_SETTINGS = (*_SETTINGS, "path")


def _open(format: str, gather: Callable[[OpenContext], Table], target: OpenContext) -> Dataset:
    spec = target.spec
    source = target.opener.open(
        target.path,
        lambda: ArraySource(target.path, gather(target), target.opener.progress),
        format,
        tuple(selected(spec).items()),
        spec.axis,
        tuple(hdf5_list.listed_files(target)) if format == "hdf5-list" else (),
    )
    return ArrayDataset(format, source)


def _is_numpy(kind: str, target: OpenContext) -> bool:
    return target.path.is_file() and kind_of(target.path) == kind


def _numpy(target: OpenContext) -> Table:
    if not target.path.is_file() or not kind_of(target.path):
        raise DatasetError(f"{target.path} is not a .npy or .npz file; leave out `format`")
    table = Table()
    with numpy_arrays(target.path, target.opener.progress) as arrays:
        table.add(choose(arrays, target.spec, str(target.path)), str(target.path))
    return table


def _is_cxi(target: OpenContext) -> bool:
    if not is_hdf5(target.path):
        return False
    with hdf5_file(target.path, target.opener.progress) as file:
        return is_cxi(file)


def _hdf5(target: OpenContext, as_cxi: bool = False) -> Table:
    if not is_hdf5(target.path):
        raise DatasetError(f"{target.path} is not an HDF5 file; leave out `format`")
    table, spec, where = Table(), target.spec, str(target.path)
    with hdf5_file(target.path, target.opener.progress) as file:
        if as_cxi:
            table.add(choose_cxi(file, spec), where)
        else:
            arrays = file.arrays(selected(spec).values(), strict=not spec.select)
            table.add(choose(arrays, spec, where), where)
    return table


def _hdf5_list(target: OpenContext) -> Table:
    watch, paths = FileStamp(target.path), hdf5_list.listed_files(target)
    table, spec = Table(len(paths)), replace(target.spec, axis=target.spec.axis or 0)
    table.watches.append(watch)
    for number, path in enumerate(paths):
        target.opener.progress("opening listed files", number, len(paths))
        with hdf5_file(path, target.opener.progress) as file:
            arrays = file.arrays(selected(spec).values(), strict=not spec.select)
            table.add(choose(arrays, spec, str(path)), str(path))
    return table


def _open_list(target: OpenContext) -> Dataset:
    if not target.path.is_file() or is_hdf5(target.path):
        raise DatasetError(f"{target.path} is not a text file that lists HDF5 files, one a line")
    return _open("hdf5-list", _hdf5_list, target)


def _open_memory(target: OpenContext) -> Dataset:
    spec, table, where = target.spec, Table(), "the dict of arrays"
    if spec.arrays is None:
        raise UsageError('format = "arrays" takes `arrays` in place of a path')
    arrays = {name: InMemory(values) for name, values in spec.arrays.items()}
    for name, array in arrays.items():
        if array.flaw and not spec.select:
            raise DatasetError(f"{name} in {where} {array.flaw}")
    table.add(choose(arrays, spec, where), where)
    built = ArraySource(Path("arrays in memory"), table, target.opener.progress)
    # There is no inode to know them by, so ranks that bring equal arrays share the first's.
    return ArrayDataset("arrays", target.opener.open(Path("/"), lambda: built, built.fingerprint))


def _file_format(
    name: str, recognises: Callable[[OpenContext], bool], gather: Callable[[OpenContext], Table]
) -> dict[str, Format]:
    return {name: Format(recognises, partial(_open, name, gather), settings=_FILE_SETTINGS)}


FORMATS = {
    "arrays": Format(None, _open_memory, "arrays", (*_SETTINGS, "arrays")),
    **_file_format("npy", partial(_is_numpy, "npy"), _numpy),
    **_file_format("npz", partial(_is_numpy, "npz"), _numpy),
    **_file_format("cxi", _is_cxi, partial(_hdf5, as_cxi=True)),
    **_file_format("hdf5", lambda target: is_hdf5(target.path), _hdf5),
    "hdf5-list": Format(hdf5_list.recognises, _open_list, settings=(*_FILE_SETTINGS, "root")),
}
