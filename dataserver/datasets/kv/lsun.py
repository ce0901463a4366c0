"""LSUN's layout: an image file under each hash, and one class a database."""

import re

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    KeyValueDataset,
    database_of,
    every_entry,
    image_part,
    mostly_images,
    sample,
)

NAME = "lsun"
_KEY = re.compile(rb"[0-9a-f]{40}")


def recognises(target: OpenContext) -> bool:
    database = target.database
    if database is None or not all(map(_KEY.fullmatch, database.keys(database.sample(64)))):
        return False
    return mostly_images(sample(database, every_entry, len(database)))


def open_lsun(target: OpenContext) -> KeyValueDataset:
    return KeyValueDataset(
        NAME, target, len(database_of(target)), [image_part(target, every_entry)]
    )
