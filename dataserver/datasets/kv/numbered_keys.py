"""Records whose keys are numbered, in a database that also says how many it has."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from dataserver.datasets.context import OpenContext, key_text
from dataserver.datasets.kv.base import OTHER_WAYS, Entries, database_of, title_of
from dataserver.sources.key_numbers import Numbering
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError


class NumberedRecords(NamedTuple):
    length: int
    entries: dict[bytes, Entries]  # by prefix
    warnings: list[str]


def declared_count(context: OpenContext, key: bytes) -> int | None:
    """The value of `key`, if the path is a database and that is a decimal number."""
    database = context.database
    entry = None if database is None else database.find(key)
    if database is None or entry is None or database.sizes(np.array([entry]))[0] > 32:
        return None
    text = (database.get(key) or b"").strip()
    return int(text) if text.isdigit() else None


def numbered_records(
    context: OpenContext, format: str, count_key: bytes, prefixes: list[bytes]
) -> NumberedRecords:
    """The records that have a key with each prefix, paired by number and never by position.

    If fewer than the declared count do, they are served only when `format` is asked for by name.
    """
    database, declared = database_of(context), declared_count(context, count_key)
    numberings = {p: Numbering(database, p, context.opener.progress) for p in prefixes}
    fewest, most = min(map(len, numberings.values())), max(map(len, numberings.values()))
    says = f"its key {key_text(count_key)!r} says {declared or 0:,} records"
    if declared == 0:
        raise DatasetError(
            f"{title_of(database)} is empty: {says}. Write it again, or set {OTHER_WAYS}"
        )
    if not fewest:
        raise _no_records(context, format)
    first = numberings[prefixes[0]].number(0)
    length = min(fewest, declared or fewest)
    ends = {(each.number(0), each.number(length - 1)) for each in numberings.values()}
    entries: dict[bytes, Entries] = {p: each.entries for p, each in numberings.items()}
    if first > 1 or ends != {(first, first + length - 1)}:
        complete = _shared_numbers(list(numberings.values()), declared)
        length = len(complete)
        entries = {p: _entries_of(each, complete) for p, each in numberings.items()}
    if not length:
        raise _no_records(context, format)
    warnings = []
    if declared is not None and length < declared:
        warnings.append(f"{says}, but only {length:,} are complete")
        if context.spec.format is None:
            raise DatasetError(
                f"{title_of(database)} has the {format} layout, and {warnings[0]}. Write it again, "
                f'or set format = "{format}" to serve the complete records'
            )
    elif length < most:
        warnings.append(f"up to {most - length:,} numbered keys are left out")
        warnings[0] += ", as their records are incomplete" if declared is None else f", as {says}"
    return NumberedRecords(length, entries, warnings)


def _no_records(context: OpenContext, format: str) -> DatasetError:
    return DatasetError(
        f"{title_of(database_of(context))} has no complete {format} record; set {OTHER_WAYS}"
    )


def _shared_numbers(numberings: list[Numbering], declared: int | None) -> Indices:
    numbers = [each.numbers() for each in numberings]
    shared = reduce(lambda one, other: np.intersect1d(one, other, assume_unique=True), numbers)
    if declared is None:
        return shared
    # Overwriting a longer database leaves keys with higher numbers, which must not fill a gap.
    first = min(1, *(int(each[0]) for each in numbers))
    return shared[shared < first + declared]


def _entries_of(numbering: Numbering, numbers: Indices) -> Entries:
    places = numbering.numbers().searchsorted(numbers)
    return lambda records: numbering.entries(places[records])
