"""Notices a table of labels that lies beside a folder, as `train.csv` lies beside `train`."""

from contextlib import suppress
from pathlib import Path

from dataserver.datasets.annotations.layout import some_entries
from dataserver.datasets.folder.contents import printable
from dataserver.datasets.folder.survey import TABLE_SUFFIXES
from dataserver.datasets.lists.layout import layout_of_text
from dataserver_client.common.text_files import read_text
from dataserver_client.errors import DatasetError

_MOST_TRIED = 4
_HEAD_BYTES = 16 << 10


def neighbour_advice(folder: Path) -> str | None:
    """Return a warning that says how to serve such a table, if there is one."""
    with suppress(OSError, DatasetError):
        tables = [folder.parent / x for x in some_entries(folder.parent) if _is_akin(x, folder)]
        for table in sorted(filter(Path.is_file, tables))[:_MOST_TRIED]:
            names_folder = f"{folder.name}/" in read_text(table, size=_HEAD_BYTES).text
            layout = layout_of_text(table, [folder.parent if names_folder else folder], None, ())
            if layout and layout.found and len(layout.names) > len(layout.paths):
                setting = "" if names_folder else f', root="{folder}"'
                return printable(
                    f"the labels in the table {table.name} beside it are not served. To get them, "
                    f'name the table: Loader("{table}", ...{setting})'
                )
    return None


def _is_akin(name: str, folder: Path) -> bool:
    stem, own = name.lower().partition(".")[0], folder.name.lower()
    is_general = stem in ("labels", "metadata", "captions", "annotations")
    return name.lower().endswith(TABLE_SUFFIXES) and (
        is_general or stem.startswith(own) or own.startswith(stem or "/")
    )
