"""Any database as it is stored: every entry in key order, metadata too."""

from functools import partial

from dataserver.datasets.layouts.base import Layout, Part, database_of, every_entry, values_of
from dataserver.datasets.target import Target
from dataserver.sources.base import Packed
from dataserver.sources.keys import open_keys
from dataserver_client.schema import Columns, Field


def open_raw(target: Target) -> Layout:
    database = database_of(target)
    sources = {"key": open_keys(database, target.opener), "value": database}
    parts = [
        Part(source, every_entry, (Field(name, "text", "bytes"),), partial(_as_bytes, name))
        for name, source in sources.items()
    ]
    return Layout("raw", target, len(database), parts)


def _as_bytes(name: str, packed: Packed) -> Columns:
    return {name: [value.tobytes() for value in values_of(packed)]}
