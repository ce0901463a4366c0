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


def open_raw(target: OpenContext) -> KeyValueDataset:
    database = database_of(target)
    sources = {"key": open_keys(database, target.opener), "value": database}
    parts = [
        KeyGroup(source, every_entry, (Field(name, "text", "bytes"),), partial(_as_bytes, name))
        for name, source in sources.items()
    ]
    return KeyValueDataset("raw", target, len(database), parts)


def _as_bytes(name: str, packed: RecordBytes) -> Columns:
    return {name: [value.tobytes() for value in values_of(packed)]}
