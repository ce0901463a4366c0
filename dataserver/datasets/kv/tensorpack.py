"""The layouts of tensorpack and folder2lmdb: a serialised list per record, and `__keys__`.

`__keys__` only lists the other keys. It is never read, since that makes an object for each key.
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
    sampled_entries,
    title_of,
    values_of,
)
from dataserver.datasets.kv.components import ComponentsDecoder
from dataserver.sources.base import fetch
from dataserver.sources.key_numbers import Numbering
from dataserver_client.common.schema import Indices
from dataserver_client.errors import BadRecordError, DatasetError

_KEYS, _LENGTH = b"__keys__", b"__len__"


def is_tensorpack(context: OpenContext) -> bool:
    """Old folder2lmdb has no `__len__` either, but does not pad its numbers."""
    return has_key(context, _KEYS) and not is_folder2lmdb(context)


def is_folder2lmdb(context: OpenContext) -> bool:
    return has_key(context, _KEYS) and (has_key(context, _LENGTH) or has_key(context, b"0"))


def open_lists(format: str, context: OpenContext) -> KeyValueDataset:
    database, spec = database_of(context), context.spec
    metadata = [entry for key in (_KEYS, _LENGTH) if (entry := database.find(key)) is not None]
    length = len(database) - len(metadata)
    if not length:
        raise DatasetError(f"{title_of(database)} has metadata but 0 records; write it again")
    entries = _records(context, metadata)
    # The smallest and the largest record show whether shapes vary.
    chosen = {*sampled_entries(database, entries, length).tolist(), *_extremes(context, metadata)}
    values = values_of(fetch(database, sorted(chosen)))
    if 2 * sum(is_old_pyarrow(value.tobytes()) for value in values) > len(values):
        raise DatasetError(
            f"{title_of(database)} has the {format} layout in {OLD_PYARROW}. Write it again with "
            f"pickle or msgpack, or set {OTHER_WAYS}"
        )
    # tensorpack reads images with OpenCV, and folder2lmdb with Pillow.
    color = spec.stored_color if format == "tensorpack" else "rgb"
    try:
        decoder = ComponentsDecoder(values, color, spec.exif_orientation)
    except BadRecordError as error:
        raise DatasetError(
            f"{title_of(database)} has the {format} layout, but its records cannot be served. "
            f"One record fails because {error}. Set {OTHER_WAYS}"
        ) from None
    warnings = [
        f"the pixel arrays of {name!r} do not say their channel order, and are taken as "
        f"{color.upper()}"
        + ("; set `stored_color` to change that" if format == "tensorpack" else "")
        for name in decoder.assumed_colors
    ]
    group = KeyGroup(database, entries, decoder.fields, decoder, decoder.compressed)
    return KeyValueDataset(format, context, length, [group], warnings)


def _extremes(context: OpenContext, metadata: list[int]) -> list[int]:
    """Return the entries of the smallest and the largest record, ignoring `__keys__`."""
    sizes = database_of(context).index.whole("sizes")
    bounds = zip([-1, *metadata], [*metadata, len(sizes)], strict=True)
    runs = [(before + 1, sizes[before + 1 : after]) for before, after in bounds]
    found = [
        first + int(at) for first, run in runs if len(run) for at in (run.argmin(), run.argmax())
    ]
    return [min(found, key=sizes.item), max(found, key=sizes.item)]


def _records(context: OpenContext, metadata: list[int]) -> Entries:
    """Map records to the other entries, in numeric order if all keys are numbers."""
    database = database_of(context)
    numbering = Numbering(database, b"", context.opener.progress)
    if len(numbering) == len(database) - len(metadata):
        return numbering.entries
    skips = np.array(metadata, np.int64) - np.arange(len(metadata))

    def entries(records: Indices) -> Indices:
        return records + skips.searchsorted(records, "right")

    return entries
