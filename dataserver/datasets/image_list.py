"""A table of paths as a dataset: a list, or a CSV, TSV, JSON Lines or Parquet file."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dataserver.datasets.base import Dataset
from dataserver.datasets.context import USUAL_SETTINGS, Format, OpenContext
from dataserver.datasets.lists.dataset import ListDataset
from dataserver.datasets.lists.layout import PathTable, layout_of_text
from dataserver.datasets.notes import notes_of
from dataserver.sources.files import FilesSource, Listing
from dataserver_client.errors import DatasetError

log = logging.getLogger("dataserver")

_INDEX_VERSION = 2


def recognises(context: OpenContext) -> bool:
    return context.path.is_file() and context.database is None and _table(context) is not None


def _open(context: OpenContext) -> Dataset:
    if not context.path.is_file() or (table := _table(context)) is None:
        raise DatasetError(
            f"{context.path} is not a list of files, since its first rows name none. Set `root` to "
            "the folder where its paths start, or leave out `format`"
        )
    return open_list(context, table)


def open_list(context: OpenContext, table: PathTable) -> Dataset:
    format, progress = "text-list" if table.as_text else "list", context.opener.progress
    base = table.layout.base
    title = context.path if len(table.files) > 1 else table.files[0]
    # `select` can decide which column names the files, but only where the suffixes are left out.
    chosen = _selected_files(context) if table.layout.paths[0].suffixes else ()
    variant = format, table.encoding, table.stays_inside, _INDEX_VERSION, chosen, *table.files[1:]

    def fill(listing: Listing) -> None:
        from dataserver.datasets.lists.indexing import TableIndexer

        TableIndexer(table, progress).fill(listing)

    def build() -> FilesSource:
        return FilesSource(table.files[0], base, fill, progress, variant)

    dataset = ListDataset(
        format, context.opener.open(table.files[0], build, base, *variant), context
    )
    if context.spec.root is None and base not in _own_folders(context, table.files):
        dataset.facts["warnings"] = [
            f"the paths in {title} are not found beside it, so they start at the working "
            f"directory, {base}; set `root` to be independent of where the daemon is started",
            *dataset.facts.get("warnings", ()),
        ]
    for warning in notes_of(dataset, [x.name for x in dataset.schema if not x.on_request]):
        log.info("%s", warning)  # Each loader gives its own user the warning.
    return dataset


FORMATS = {
    "list": Format(recognises, _open, settings=(*USUAL_SETTINGS, "select")),
    "text-list": Format(None, _open, settings=(*USUAL_SETTINGS, "select")),
}


def _table(context: OpenContext) -> PathTable | None:
    with context.path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet and context.spec.format:  # Without `format`, the Parquet format decides.
        return parquet_table(context, [context.path])
    bases, spec = _bases(context, [context.path]), context.spec
    layout = layout_of_text(context.path, bases, spec.encoding, _selected_files(context))
    if layout is None:
        return None
    stays_inside = layout.splitter is None and _is_metadata(context)
    as_text = spec.format == "text-list"
    return PathTable([context.path], layout, bases, False, as_text, spec.encoding, stays_inside)


def parquet_table(context: OpenContext, files: Sequence[Path]) -> PathTable | None:
    """Return these local Parquet files as a table of paths, if a column looks like paths."""
    from dataserver.datasets.lists.readers import parquet_layout

    bases = _bases(context, files)
    # Hugging Face stores a picture's path beside its bytes, and downloads are not trusted.
    asked = context.spec.root is not None or context.spec.format in FORMATS
    layout = parquet_layout(files, bases, asked, _selected_files(context))
    if layout is None:
        return None
    return PathTable(list(files), layout, bases, True, False, None, _is_metadata(context))


def _selected_files(context: OpenContext) -> tuple[str, ...]:
    select = context.spec.select
    if not isinstance(select, Mapping):
        return ()
    return tuple(select[role] for role in ("image", "audio", "video") if role in select)


def _is_metadata(context: OpenContext) -> bool:
    """Whether it is Hugging Face's table of a folder, whose paths must stay in that folder."""
    return context.path.stem == "metadata" and context.spec.root is None


def _own_folders(context: OpenContext, files: Sequence[Path]) -> list[Path]:
    folders = [files[0].parent.resolve(), files[0].resolve().parent]
    if context.path.is_dir():  # Spark writes a table as a folder, and its paths start beside that.
        folders += [context.path.resolve(), context.path.resolve().parent]
    return folders


def _bases(context: OpenContext, files: Sequence[Path]) -> list[Path]:
    if context.spec.root is None:
        bases = _own_folders(context, files)
        with suppress(FileNotFoundError):  # a daemon can outlive its working directory
            bases.append(Path.cwd())
    else:
        bases = [Path(os.path.expanduser(context.spec.root))]
        if not bases[0].is_dir():
            raise DatasetError(f"the root {bases[0]} is not a folder; check the `root` setting")
    return list(dict.fromkeys(base.resolve() for base in bases))
