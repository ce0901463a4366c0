"""HDF5, CXI, NumPy files and arrays in memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from dataserver.datasets.arrays import hdf5_list
from dataserver.datasets.arrays.cxi import choose_cxi, is_cxi
from dataserver.datasets.arrays.dataset import ArrayDataset, ArraySource, FieldTable
from dataserver.datasets.arrays.field_selection import choose, selected
from dataserver.datasets.arrays.hdf5 import hdf5_file, is_hdf5
from dataserver.datasets.arrays.numpy_files import kind_of, numpy_arrays
from dataserver.datasets.arrays.stored import MemoryArray
from dataserver.datasets.base import Dataset
from dataserver.datasets.context import Format, OpenContext
from dataserver.sources.changes import FileStamp
from dataserver.sources.remote.array_file import RemotePath
from dataserver_client.errors import DatasetError

_SETTINGS = ("readers", "select", "axis")
_FILE_SETTINGS = (*_SETTINGS, "path")


def _open(
    format: str, gather: Callable[[OpenContext], FieldTable], context: OpenContext
) -> Dataset:
    spec = context.spec
    if context.remote:
        return ArrayDataset(format, _remote_source(format, gather, context))
    source = context.opener.open(
        context.path,
        lambda: ArraySource(context.path, gather(context), context.opener.progress),
        format,
        tuple(selected(spec).items()),
        spec.axis,
        tuple(hdf5_list.listed_files(context)) if format == "hdf5-list" else (),
    )
    return ArrayDataset(format, source)


def _remote_source(
    format: str, gather: Callable[[OpenContext], FieldTable], context: OpenContext
) -> ArraySource:
    files, remote = context.files, _at_url(context)
    if remote is None:
        raise DatasetError(f"{files.title} is not one file; give several as `sources`")

    def build() -> ArraySource:
        source = ArraySource(files.title, gather(remote), context.opener.progress)
        source.remote, source.readers = True, files.store.readers
        return source

    settings = format, tuple(selected(context.spec).items()), context.spec.axis
    return context.opener.open_keyed((files.objects[0], files.store.identity, settings), build)


def _at_url(context: OpenContext) -> OpenContext | None:
    """If the URL names one file, return a context whose path stands for that file."""
    files = context.files
    if files.folder is not None or len(files.objects) != 1:
        return None
    return replace(context, path=RemotePath(files.store, files.objects[0]).as_path())


def _is_numpy(kind: str, context: OpenContext) -> bool:
    return context.path.is_file() and kind_of(context.path) == kind


def _numpy(context: OpenContext) -> FieldTable:
    if not context.path.is_file() or not kind_of(context.path):
        raise DatasetError(f"{context.path} is not a .npy or .npz file; leave out `format`")
    table = FieldTable()
    with numpy_arrays(context.path, context.opener.progress) as arrays:
        table.add(choose(arrays, context.spec, str(context.path)), str(context.path))
    return table


def _is_cxi(context: OpenContext) -> bool:
    if not is_hdf5(context.path):
        return False
    with hdf5_file(context.path, context.opener.progress) as file:
        return is_cxi(file)


def _hdf5(context: OpenContext, as_cxi: bool = False) -> FieldTable:
    if not is_hdf5(context.path):
        raise DatasetError(f"{context.path} is not an HDF5 file; leave out `format`")
    table, spec, where = FieldTable(), context.spec, str(context.path)
    with hdf5_file(context.path, context.opener.progress) as file:
        if as_cxi:
            table.add(choose_cxi(file, spec), where)
        else:
            arrays = file.arrays(selected(spec).values(), strict=not spec.select)
            table.add(choose(arrays, spec, where), where)
    return table


def _hdf5_list(context: OpenContext) -> FieldTable:
    stamp, paths = FileStamp(context.path), hdf5_list.listed_files(context)
    table, spec = FieldTable(len(paths)), replace(context.spec, axis=context.spec.axis or 0)
    table.stamps.append(stamp)
    for number, path in enumerate(paths):
        context.opener.progress("opening listed files", number, len(paths))
        with hdf5_file(path, context.opener.progress) as file:
            arrays = file.arrays(selected(spec).values(), strict=not spec.select)
            table.add(choose(arrays, spec, str(path)), str(path))
    return table


def _open_list(context: OpenContext) -> Dataset:
    if not context.path.is_file() or is_hdf5(context.path):
        raise DatasetError(f"{context.path} is not a text file that lists HDF5 files, one a line")
    return _open("hdf5-list", _hdf5_list, context)


def _open_memory(context: OpenContext) -> Dataset:
    spec, table, where = context.spec, FieldTable(), "the dict of arrays"
    assert spec.arrays is not None
    arrays = {name: MemoryArray(values) for name, values in spec.arrays.items()}
    for name, array in arrays.items():
        if array.flaw and not spec.select:
            raise DatasetError(f"{name} in {where} {array.flaw}")
    table.add(choose(arrays, spec, where), where)
    built = ArraySource(Path("arrays in memory"), table, context.opener.progress)
    # Arrays in memory have no inode, so key them by fingerprint: equal arrays share one source.
    return ArrayDataset("arrays", context.opener.open(Path("/"), lambda: built, built.fingerprint))


def _file_format(
    name: str,
    recognises: Callable[[OpenContext], bool],
    gather: Callable[[OpenContext], FieldTable],
) -> dict[str, Format]:
    def anywhere(context: OpenContext) -> bool:
        located = _at_url(context) if context.remote else context
        return located is not None and recognises(located)

    opener = partial(_open, name, gather)
    return {name: Format(anywhere, opener, settings=_FILE_SETTINGS, remote=True)}


FORMATS = {
    "arrays": Format(None, _open_memory, "arrays", (*_SETTINGS, "arrays")),
    **_file_format("npy", partial(_is_numpy, "npy"), _numpy),
    **_file_format("npz", partial(_is_numpy, "npz"), _numpy),
    **_file_format("cxi", _is_cxi, partial(_hdf5, as_cxi=True)),
    **_file_format("hdf5", lambda context: is_hdf5(context.path), _hdf5),
    "hdf5-list": Format(hdf5_list.recognises, _open_list, settings=(*_FILE_SETTINGS, "root")),
}
