"""The layouts of tensorpack and folder2lmdb: a serialised list a record, and `__keys__`.

`__keys__` is never read. It lists the other keys, and would make an object of each.
"""

import numpy as np

from dataserver.codecs.serialized import OLD_PYARROW, is_old_pyarrow
from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    OTHER_WAYS,
    Entries,
    KeyGroup,
    KeyValueDataset,
    database_of,
    has_key,
    named,
    sampled,
    values_of,
)
from dataserver.datasets.kv.components import ComponentsDecoder
from dataserver.sources.base import fetch
from dataserver.sources.key_numbers import Numbering
from dataserver_client.common.schema import Indices
from dataserver_client.errors import BadRecordError, DatasetError

_KEYS, _LENGTH = b"__keys__", b"__len__"


def is_tensorpack(target: OpenContext) -> bool:
    """Old folder2lmdb has no `__len__` either, but does not pad its numbers."""
    return has_key(target, _KEYS) and not is_folder2lmdb(target)


def is_folder2lmdb(target: OpenContext) -> bool:
    return has_key(target, _KEYS) and (has_key(target, _LENGTH) or has_key(target, b"0"))


def open_lists(format: str, target: OpenContext) -> KeyValueDataset:
    database, spec = database_of(target), target.spec
    metadata = [entry for key in (_KEYS, _LENGTH) if (entry := database.find(key)) is not None]
    length = len(database) - len(metadata)
    if not length:
        raise DatasetError(f"{named(database)} has metadata but 0 records; write it again")
    entries = _records(target, metadata)
    # The smallest and the largest record show whether shapes vary.
    chosen = {*sampled(database, entries, length).tolist(), *_extremes(target, metadata)}
    values = values_of(fetch(database, sorted(chosen)))
    if 2 * sum(is_old_pyarrow(value.tobytes()) for value in values) > len(values):
        raise DatasetError(
            f"{named(database)} has the {format} layout in {OLD_PYARROW}. Write it again with "
            f"pickle or msgpack, or set {OTHER_WAYS}"
        )
    # tensorpack reads pictures with OpenCV, and folder2lmdb with Pillow.
    color = spec.stored_color if format == "tensorpack" else "rgb"
    try:
        decoder = ComponentsDecoder(values, color, spec.exif_orientation)
    except BadRecordError as error:
        raise DatasetError(
            f"{named(database)} has the {format} layout, but its records cannot be served. "
            f"Of one, {error}. Set {OTHER_WAYS}"
        ) from None
    warnings = [
        f"the pixel arrays of {name!r} do not say their channel order, and are taken as "
        f"{color.upper()}" + ("; `stored_color` decides" if format == "tensorpack" else "")
        for name in decoder.assumed_colors
    ]
    part = KeyGroup(database, entries, decoder.fields, decoder, decoder.compressed)
    return KeyValueDataset(format, target, length, [part], warnings)


def _extremes(target: OpenContext, metadata: list[int]) -> list[int]:
    """The smallest and the largest entry that is a record; `__keys__` is often larger still."""
    sizes = database_of(target).index.whole("sizes")
    bounds = zip([-1, *metadata], [*metadata, len(sizes)], strict=True)
    runs = [(before + 1, sizes[before + 1 : after]) for before, after in bounds]
    found = [
        first + int(at) for first, run in runs if len(run) for at in (run.argmin(), run.argmax())
    ]
    return [min(found, key=sizes.item), max(found, key=sizes.item)]


def _records(target: OpenContext, metadata: list[int]) -> Entries:
    """All other entries: by number if their keys are numbers, and otherwise by key."""
    database = database_of(target)
    numbering = Numbering(database, b"", target.opener.progress)
    if len(numbering) == len(database) - len(metadata):
        return numbering.entries
    skips = np.array(metadata, np.int64) - np.arange(len(metadata))

    def entries(records: Indices) -> Indices:
        return records + skips.searchsorted(records, "right")

    return entries
