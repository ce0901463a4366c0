"""The layouts in which every entry is an image file, with no label: BasicSR's and LSUN's."""

import re

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    KeyValueDataset,
    every_entry,
    image_group,
    mostly_images,
    sample,
)

_LSUN_KEY = re.compile(rb"[0-9a-f]{40}")


def is_basicsr(context: OpenContext) -> bool:
    """BasicSR stores a PNG under each picture's name, and `meta_info.txt` beside the data."""
    database = context.database
    if database is None or not (database.path / "meta_info.txt").is_file():
        return False
    return mostly_images(sample(database, every_entry, len(database)))


def is_lsun(context: OpenContext) -> bool:
    """LSUN stores each image under its hash, with one database for each class."""
    database = context.database
    if database is None or not all(map(_LSUN_KEY.fullmatch, database.keys(database.sample(64)))):
        return False
    return mostly_images(sample(database, every_entry, len(database)))


def open_images(format: str, context: OpenContext) -> KeyValueDataset:
    images = image_group(context, every_entry)
    return KeyValueDataset(format, context, len(images.source), [images])
