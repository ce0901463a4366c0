"""The layouts in which every entry is one record: BasicSR's, LSUN's, and raw bytes."""

import re
from functools import partial

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    KeyGroup,
    KeyValueDataset,
    database_of,
    every_entry,
    image_group,
    mostly_images,
    values_of,
)
from dataserver.sources.base import RecordBytes
from dataserver.sources.key_value import open_keys
from dataserver_client.common.schema import Columns, Field

_LSUN_KEY = re.compile(rb"[0-9a-f]{40}")


def is_basicsr(context: OpenContext) -> bool:
    """BasicSR stores a PNG under each image's name, and `meta_info.txt` beside the data."""
    database = context.database
    if database is None or not (database.path / "meta_info.txt").is_file():
        return False
    return mostly_images(database, every_entry, len(database))


def is_lsun(context: OpenContext) -> bool:
    """LSUN stores each image under its hash, with one database for each class."""
    database = context.database
    if database is None or not all(map(_LSUN_KEY.fullmatch, database.keys(database.sample(64)))):
        return False
    return mostly_images(database, every_entry, len(database))


def open_images(format: str, context: OpenContext) -> KeyValueDataset:
    images = image_group(context, every_entry)
    return KeyValueDataset(format, context, len(images.source), [images])


def open_raw(context: OpenContext) -> KeyValueDataset:
    """Serve any database as it is stored: every entry in key order, metadata too."""
    database = database_of(context)
    sources = {"key": open_keys(database, context.opener), "value": database}
    groups = [
        KeyGroup(source, every_entry, (Field(name, "text", "bytes"),), partial(_as_bytes, name))
        for name, source in sources.items()
    ]
    return KeyValueDataset("raw", context, len(database), groups)


def _as_bytes(name: str, raw: RecordBytes) -> Columns:
    return {name: [value.tobytes() for value in values_of(raw)]}
