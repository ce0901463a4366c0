"""Old MMOCR's annotations: a line under each of the keys `0`, `1`..., and `total_number`."""

from functools import partial

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import KeyValueDataset, database_of, every_entry
from dataserver.datasets.kv.numbered_keys import declared_count, numbered_records
from dataserver.datasets.kv.texts import (
    json_annotation,
    line_annotation,
    mostly_parses,
    plain_text,
    text_group,
)

NAME = "mmocr"
_COUNT = b"total_number"


def recognises(context: OpenContext) -> bool:
    if declared_count(context, _COUNT) is None:
        return False
    database = database_of(context)
    first = database.find(b"0")
    return first is not None and mostly_parses(
        partial(plain_text, "annotation"), database, every_entry, len(database)
    )


def open_mmocr(context: OpenContext) -> KeyValueDataset:
    database = database_of(context)
    length, entries, warnings = numbered_records(context, NAME, _COUNT, [b""])
    group = text_group(database, entries[b""], partial(plain_text, "annotation"), "annotation")
    for parse in (json_annotation, line_annotation):
        if mostly_parses(parse, database, entries[b""], length):
            group = text_group(database, entries[b""], parse, "filename", "label")
    return KeyValueDataset(NAME, context, length, [group], warnings)
