"""Old MMOCR's annotations: a line under each of the keys `0`, `1`..., and `total_number`."""

from functools import partial

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import KeyValueDataset, database_of, every_entry
from dataserver.datasets.kv.numbered_keys import counted, declared_count
from dataserver.datasets.kv.texts import (
    json_annotation,
    line_annotation,
    mostly,
    text_part,
    whole,
)

NAME = "mmocr"
_COUNT = b"total_number"


def recognises(target: OpenContext) -> bool:
    if declared_count(target, _COUNT) is None:
        return False
    database = database_of(target)
    first = database.find(b"0")
    return first is not None and mostly(
        partial(whole, "annotation"), database, every_entry, len(database)
    )


def open_mmocr(target: OpenContext) -> KeyValueDataset:
    database = database_of(target)
    length, entries, warnings = counted(target, NAME, _COUNT, [b""])
    part = text_part(database, entries[b""], partial(whole, "annotation"), "annotation")
    for parse in (json_annotation, line_annotation):
        if mostly(parse, database, entries[b""], length):
            part = text_part(database, entries[b""], parse, "filename", "label")
    return KeyValueDataset(NAME, target, length, [part], warnings)
