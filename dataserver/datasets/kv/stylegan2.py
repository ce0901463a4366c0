"""StyleGAN2's layout: each image at several sizes, under keys like `256-00042`, and `length`."""

import re

import numpy as np

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    KeyValueDataset,
    database_of,
    every_entry,
    image_group,
    mostly_images,
    title_of,
)
from dataserver.datasets.kv.numbered_keys import declared_count, numbered_records
from dataserver.sources.key_value import KeyValueSource
from dataserver_client.errors import DatasetError, UsageError

NAME = "stylegan2"
_COUNT = b"length"
_KEY = re.compile(rb"([1-9]\d{0,4})-\d{5,}")
_MAX_SIZES = 32


def recognises(context: OpenContext) -> bool:
    if declared_count(context, _COUNT) is None:
        return False
    database = database_of(context)
    pictures = sum(len(database.prefixed(b"%d-" % size)) for size in _sizes(database))
    # `length` is the last key.
    return pictures == len(database) - 1 > 0 and mostly_images(database, every_entry, pictures)


def open_stylegan2(context: OpenContext) -> KeyValueDataset:
    database, size = database_of(context), context.spec.size
    sizes = _sizes(database)
    if not sizes:
        raise DatasetError(f"{title_of(database)} has no keys like '256-00000'; leave out `format`")
    held = f"{title_of(database)} holds StyleGAN2 images of size {', '.join(map(str, sizes))}"
    if size is None and len(sizes) > 1:
        raise DatasetError(
            f"{held}; choose one with the `size` setting, such as size = {sizes[-1]}"
        )
    if size is not None and (not isinstance(size, int) or size not in sizes):
        raise UsageError(f"{held}, but not {size!r}; set `size` to one of those sizes")
    size = size or sizes[0]
    prefix = b"%d-" % size
    length, entries, warnings = numbered_records(context, NAME, _COUNT, [prefix])
    return KeyValueDataset(
        NAME, context, length, [image_group(context, entries[prefix])], warnings, size=size
    )


def _sizes(database: KeyValueSource) -> list[int]:
    sizes: list[int] = []
    entry = 0
    while entry < len(database) and len(sizes) < _MAX_SIZES:
        match = _KEY.fullmatch(database.keys(np.array([entry]))[0])
        if match is None:
            break
        sizes.append(int(match[1]))
        entry = database.prefixed(match[1] + b"-").stop
    return sorted(sizes)
