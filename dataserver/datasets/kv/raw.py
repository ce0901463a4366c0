"""Any database as it is stored: every entry in key order, metadata too."""

from functools import partial

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    KeyGroup,
    KeyValueDataset,
    database_of,
    every_entry,
    values_of,
)
from dataserver.sources.base import RecordBytes
from dataserver.sources.key_value import open_keys
from dataserver_client.common.schema import Columns, Field


def open_raw(context: OpenContext) -> KeyValueDataset:
    database = database_of(context)
    sources = {"key": open_keys(database, context.opener), "value": database}
    groups = [
        KeyGroup(source, every_entry, (Field(name, "text", "bytes"),), partial(_as_bytes, name))
        for name, source in sources.items()
    ]
    return KeyValueDataset("raw", context, len(database), groups)


def _as_bytes(name: str, raw: RecordBytes) -> Columns:
    return {name: [value.tobytes() for value in values_of(raw)]}
