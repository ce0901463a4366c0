"""Old MMOCR's annotations: a line under each of the keys `0`, `1`..., and `total_number`."""

from functools import partial

from dataserver.datasets.layouts.base import Layout, database_of, every_entry
from dataserver.datasets.layouts.counted import counted, declared_count
from dataserver.datasets.layouts.texts import (
    json_annotation,
    line_annotation,
    mostly,
    text_part,
    whole,
)
from dataserver.datasets.target import Target

NAME = "mmocr"
_COUNT = b"total_number"


def recognises(target: Target) -> bool:
    if declared_count(target, _COUNT) is None:
        return False
    database = database_of(target)
    first = database.find(b"0")
    return first is not None and mostly(
        partial(whole, "annotation"), database, every_entry, len(database)
    )


def open_mmocr(target: Target) -> Layout:
    database = database_of(target)
    length, entries, warnings = counted(target, NAME, _COUNT, [b""])
    part = text_part(database, entries[b""], partial(whole, "annotation"), "annotation")
    for parse in (json_annotation, line_annotation):
        if mostly(parse, database, entries[b""], length):
            part = text_part(database, entries[b""], parse, "filename", "label")
    return Layout(NAME, target, length, [part], warnings)
