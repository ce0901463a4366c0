"""HDF5, CXI, NumPy files and arrays in memory."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from dataserver.datasets.arrays import hdf5_list, many_files
from dataserver.datasets.arrays.cxi import choose_cxi, is_cxi
from dataserver.datasets.arrays.dataset import ArrayDataset, ArraySource
from dataserver.datasets.arrays.field_selection import FieldSelection, choose
from dataserver.datasets.arrays.field_table import FieldTable
from dataserver.datasets.arrays.file_records import records_of
from dataserver.datasets.arrays.hdf5 import hdf5_file, is_hdf5
from dataserver.datasets.arrays.numpy_files import kind_of, numpy_file
from dataserver.datasets.arrays.stored import ArrayFile, in_memory
from dataserver.datasets.base import Dataset
from dataserver.datasets.context import Format, OpenContext
from dataserver.sources.changes import FileStamp
from dataserver.sources.remote.array_file import RemotePath
from dataserver.sources.store import Store
from dataserver_client.errors import DatasetError, UsageError
from dataserver_client.spec import DatasetSpec

_SETTINGS = ("readers", "select", "axis")
_FILE_SETTINGS = (*_SETTINGS, "path", "encoding")


def _open(
    format: str,
    gather: Callable[[OpenContext], FieldTable],
    context: OpenContext,
    listed: tuple[Path, ...] = (),
) -> Dataset:
    if context.remote:
        return ArrayDataset(format, _remote_source(format, gather, context))
    source = context.opener.open(
        context.path,
        lambda: ArraySource(context.path, gather(context), context.opener.progress),
        _variant(format, context.spec),
        listed,
    )
    return ArrayDataset(format, source)


def _variant(format: str, spec: DatasetSpec) -> Hashable:
    """What tells apart sources that read the same files."""
    return format, repr(spec.select), spec.axis, spec.encoding


def _with_store(source: ArraySource, store: Store) -> ArraySource:
    if store.remote:
        source.remote, source.readers = True, store.readers
    return source


def _remote_source(
    format: str, gather: Callable[[OpenContext], FieldTable], context: OpenContext
) -> ArraySource:
    files, remote = context.files, _at_url(context)
    if remote is None:
        raise DatasetError(f"{files.title} is not one file; give several as `sources`")

    def build() -> ArraySource:
        source = ArraySource(files.title, gather(remote), context.opener.progress)
        return _with_store(source, files.store)

    settings = _variant(format, context.spec)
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
    with numpy_file(context.path, context.opener.progress) as file:
        return _table_of(records_of(file, context.spec, str(context.path)), context, file)


def _table_of(runs: Iterable[FieldSelection], context: OpenContext, file: ArrayFile) -> FieldTable:
    table = FieldTable()
    for number, choice in enumerate(runs):
        if number:
            context.opener.progress("indexing arrays", number, None)
        table.add(choice, str(context.path), file)
    return table


def _is_cxi(context: OpenContext) -> bool:
    if not is_hdf5(context.path):
        return False
    with hdf5_file(context.path, context.opener.progress) as file:
        return is_cxi(file) and context.spec.axis != "new"


def _hdf5(context: OpenContext, as_cxi: bool = False) -> FieldTable:
    if not is_hdf5(context.path):
        raise DatasetError(f"{context.path} is not an HDF5 file; leave out `format`")
    spec, where = context.spec, str(context.path)
    with hdf5_file(context.path, context.opener.progress, encoding=spec.encoding) as file:
        as_cxi = as_cxi and spec.axis != "new"
        runs = [choose_cxi(file, spec)] if as_cxi else records_of(file, spec, where)
        return _table_of(runs, context, file)


def _open_list(format: str, context: OpenContext) -> Dataset:
    if not context.path.is_file() or is_hdf5(context.path) or kind_of(context.path):
        raise DatasetError(f"{context.path} is not a text file that lists array files, one a line")
    stamp, (paths, warnings) = FileStamp(context.path), hdf5_list.listed_files(context)

    def gather(context: OpenContext) -> FieldTable:
        table = many_files.gather_files(context, paths, str(context.path), format == "hdf5-list")
        table.stamps.append(stamp)
        table.warnings += warnings
        return table

    return _open(format, gather, context, tuple(paths))


def _are_files(context: OpenContext) -> bool:
    return hdf5_list.names_numpy_files(context) or many_files.recognises(context)


def _open_files(context: OpenContext) -> Dataset:
    if context.path.is_file():
        return _open_list("array-files", context)
    files, found = context.files, many_files.named_files(context)

    def build() -> ArraySource:
        table = many_files.gather_files(context, many_files.paths_of(context, found), files.title)
        return _with_store(ArraySource(files.title, table, context.opener.progress), files.store)

    key = tuple(found), files.store.identity, files.folder, _variant("array-files", context.spec)
    return ArrayDataset("array-files", context.opener.open_keyed(key, build))


def _open_memory(context: OpenContext) -> Dataset:
    spec, table, where = context.spec, FieldTable(), "the dict of arrays"
    assert spec.arrays is not None
    if spec.axis == "new":
        raise UsageError('axis="new" is for files. Stack arrays in memory with numpy.stack')
    arrays = {name: in_memory(values) for name, values in spec.arrays.items()}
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
    "hdf5-list": Format(
        hdf5_list.recognises, partial(_open_list, "hdf5-list"), settings=(*_FILE_SETTINGS, "root")
    ),
    "array-files": Format(
        _are_files, _open_files, settings=(*_FILE_SETTINGS, "root", "split"), any_path=True
    ),
}
