"""Parquet and Arrow files, and Hugging Face's folders of them. Only opening one imports pyarrow."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from dataserver.datasets import image_list
from dataserver.datasets.base import Dataset
from dataserver.datasets.context import Format, OpenContext
from dataserver.datasets.lists.layout import PathTable
from dataserver.datasets.shards.dataset import SHARD_SETTINGS
from dataserver.datasets.tables import hugging_face
from dataserver.sources.file_set import FileSet
from dataserver.sources.store import StoredObject
from dataserver_client.errors import DatasetError

_SUFFIXES = {"parquet": (".parquet", ".pq"), "arrow": (".arrow", ".arrows", ".feather")}
# Beside the data lie what `datasets.map` has made, and the summaries that Spark and Dask write.
_NO_DATA = "cache-", "_metadata", "_common_metadata", "_SUCCESS", "_started_", "_committed_"


def _is_arrow(head: bytes) -> bool:
    """A stream begins with a marker, its first message's padded size, and a small offset."""
    size, root = (int.from_bytes(head[n : n + 4], "little") for n in (4, 8))
    is_stream = head.startswith(b"\xff\xff\xff\xff") and size % 8 == 0 and 4 <= root < min(size, 64)
    return is_stream or head.startswith(b"ARROW1")


def _test(format: str, files: FileSet) -> Callable[[StoredObject], bool]:
    def passes(stored: StoredObject) -> bool:
        head = files.head(stored)
        if head.startswith(b"version https://git-lfs"):
            return stored.name.endswith(_SUFFIXES[format])
        return head.startswith(b"PAR1") if format == "parquet" else _is_arrow(head)

    return passes


def _recognises(format: str, context: OpenContext) -> bool:
    if hugging_face.is_saved(context.files):
        return format == "arrow"
    return context.holds_shards(_test(format, context.files), _SUFFIXES[format])


def _open(format: str, context: OpenContext) -> Dataset:
    files, split = context.files, context.spec.split
    from dataserver.datasets.tables.dataset import TableDataset

    if hugging_face.is_saved(files):
        return TableDataset(format, context, hugging_face.saved_files(files, split))
    tables = files.shards(_test(format, files), _SUFFIXES[format])
    if files.folder is not None:
        tables = [x for x in tables if not x.name.rpartition("/")[2].startswith(_NO_DATA)]
    tables = list(hugging_face.repository_files(files, tables, split))
    table = _table_of_paths(format, context, tables)
    if table and (table.layout.found or context.spec.root is not None):
        return image_list.open_list(context, table)
    dataset = TableDataset(format, context, tables)
    if table:
        column = table.layout.names[table.layout.paths[0].number]
        dataset.facts.setdefault("warnings", []).append(
            f"the files that the column {column!r} of {files.title} names are not found, so it is "
            "served as text. To serve the files, set `root` to the folder where the paths start"
        )
    return dataset


def _table_of_paths(
    format: str, context: OpenContext, tables: Sequence[StoredObject]
) -> PathTable | None:
    """With format="parquet" and no `root`, paths stay text."""
    spec = context.spec
    if format != "parquet" or context.remote or not tables or (spec.format and spec.root is None):
        return None
    try:
        return image_list.parquet_table(context, [Path(stored.name) for stored in tables])
    except DatasetError:
        if spec.root is not None:
            raise
        return None  # The damage is reported to whoever reads that column.


FORMATS = {
    format: Format(
        functools.partial(_recognises, format),
        functools.partial(_open, format),
        settings=(*SHARD_SETTINGS, "split", "root"),
        any_path=True,
    )
    for format in _SUFFIXES
}
