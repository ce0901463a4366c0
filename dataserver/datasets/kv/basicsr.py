"""BasicSR's layout: a PNG under each picture's name, and `meta_info.txt` beside the data."""

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    KeyValueDataset,
    database_of,
    every_entry,
    image_part,
    mostly_images,
    sample,
)

NAME = "basicsr"


def recognises(target: OpenContext) -> bool:
    database = target.database
    if database is None or not (database.path / "meta_info.txt").is_file():
        return False
    return mostly_images(sample(database, every_entry, len(database)))


def open_basicsr(target: OpenContext) -> KeyValueDataset:
    return KeyValueDataset(
        NAME, target, len(database_of(target)), [image_part(target, every_entry)]
    )
