"""Puts the entries whose keys are a prefix and a decimal number in the order of the numbers."""

from collections.abc import Iterator

import numpy as np

from dataserver.sources.base import Progress
from dataserver.sources.index import Chunk, build_index, load_index
from dataserver.sources.key_value import KeyValueSource
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError

_CHUNK_KEYS = 1 << 18
_MAX_DIGITS = 18


class Numbering:
    """An index of one prefix's numbered keys. It is built once and kept in the cache folder.

    A place counts the numbered entries from 0, whatever gaps their numbers have.
    """

    def __init__(self, database: KeyValueSource, prefix: bytes, progress: Progress) -> None:
        name, stamp = ("numbering", database.path, prefix), database.fingerprint
        self._index = load_index(name, stamp) or build_index(
            name, stamp, lambda: [_sorted(database, prefix, progress)], lambda index: {}
        )

    def __len__(self) -> int:
        return self._index.count("entries")

    def entries(self, places: Indices) -> Indices:
        return self._index.take("entries", places)

    def number(self, place: int) -> int:
        return int(self._index.take("numbers", np.array([place]))[0])

    def numbers(self) -> Indices:
        """Return all the numbers in ascending order. This reads the whole column."""
        return self._index.whole("numbers")


def _sorted(database: KeyValueSource, prefix: bytes, progress: Progress) -> Chunk:
    numbers = np.concatenate([np.empty(0, np.int64), *_numbers(database, prefix, progress)])
    order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
    numbers, entries = numbers[order], order + database.prefixed(prefix).start
    for place in np.flatnonzero(numbers[1:] == numbers[:-1])[:1]:
        one, other = database.keys(entries[place : place + 2])
        raise DatasetError(
            f"the keys {one!r} and {other!r} of {database.path} have the same number; write the "
            'database again in an empty folder, or set format = "raw"'
        )
    return {"entries": entries, "numbers": numbers}


def _numbers(database: KeyValueSource, prefix: bytes, progress: Progress) -> Iterator[Indices]:
    """The number in each key that has this prefix, or -1 if anything else follows it."""
    entries = database.prefixed(prefix)
    for done in range(0, len(entries), _CHUNK_KEYS):
        progress("numbering records", done, len(entries))
        some = entries[done : done + _CHUNK_KEYS]
        text, starts, stops = database.index.locate("keys", np.arange(some.start, some.stop))
        starts = starts + len(prefix)
        widths = stops - starts
        valid = (widths > 0) & (widths <= _MAX_DIGITS)
        numbers = np.zeros(len(some), np.int64)
        for column in range(int(widths[valid].max(initial=0))):
            digits = text.take(starts + column, mode="clip") - np.uint8(ord("0"))
            within = column < widths
            valid &= ~within | (digits < 10)
            numbers = np.where(within, numbers * 10 + digits, numbers)
        yield np.where(valid, numbers, -1)
