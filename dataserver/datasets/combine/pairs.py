"""Finds which records of two datasets belong together, from their keys."""

import re
from collections import Counter
from itertools import pairwise

import numpy as np

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.combine.parts import Part
from dataserver.sources.base import Progress
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError

_BLOCK = 1 << 16
_DIGITS = "0123456789"
_ROW_NUMBER = re.compile(r"(?:.*\[)?(\d+)\]?")


def has_names(part: Part) -> bool:
    """Whether the part's keys are names, and not just row numbers as those of arrays are."""
    keys = part.dataset.keys(np.arange(min(part.dataset.length, 16)))
    rows = [_ROW_NUMBER.fullmatch(key) for key in keys]
    numbers = [row[1] for row in rows if row]
    counts_up = all(now in ("0", str(int(then) + 1)) for then, now in pairwise(numbers))
    return not (len(numbers) == len(keys) and numbers[0] == "0" and counts_up)


def matching_records(primary: Part, other: Part, progress: Progress) -> Indices | None:
    """Return the record of `other` for each of `primary`, or None if the orders are the same."""
    keys = _keys(primary, progress), _keys(other, progress)
    ours, theirs = ([_stem(key) for key in each] for each in keys)
    if set(ours) != set(theirs):
        files = [
            _without_affixes([name.rpartition("/")[2] for name in each]) for each in (ours, theirs)
        ]
        # Folders matter only if a file's name alone is not enough.
        are_enough = all(len(set(each)) == len(each) for each in files)
        ours, theirs = files if are_enough else (_without_affixes(ours), _without_affixes(theirs))
    if ours == theirs:
        return None
    places = {name: record for record, name in enumerate(theirs)}
    if len(places) == len(theirs) == len(ours) and places.keys() == set(ours):
        return np.array([places[name] for name in ours], np.int64)
    unmatched = Counter(ours) - Counter(theirs), Counter(theirs) - Counter(ours)
    problems = [
        f"{each[names.index(next(iter(lacking)))]!r} in {part.name} has no partner"
        for part, each, names, lacking in zip(
            (primary, other), keys, (ours, theirs), unmatched, strict=True
        )
        if lacking
    ]
    raise DatasetError(
        f"the keys of {primary.name} and {other.name} do not correspond: "
        f"{', and '.join(problems) or 'some repeat, and they come in different orders'}. "
        'If their records belong together in the order that they have, set pair_by = "order"'
    )


def unpaired_example(primary: Part, other: Part, progress: Progress) -> str:
    """Name a record that only the longer dataset has, if the keys show one."""
    shorter, longer = sorted((primary, other), key=lambda part: part.dataset.length)
    if not has_names(shorter) or not has_names(longer):
        return ""
    keys = _keys(longer, progress)
    few, many = ([_stem(key) for key in each] for each in (_keys(shorter, progress), keys))
    for known, names in ((set(few), many), (set(_without_affixes(few)), _without_affixes(many))):
        if known < set(names):
            lone = next(key for key, name in zip(keys, names, strict=True) if name not in known)
            return f"; {lone!r} has no partner"
    return ""


def _keys(part: Part, progress: Progress) -> list[str]:
    keys: list[str] = []
    while len(keys) < (length := part.dataset.length):
        progress("pairing records", len(keys), length)
        keys += part.dataset.keys(np.arange(len(keys), min(len(keys) + _BLOCK, length)))
    return keys


def _stem(key: str) -> str:
    return key.rpartition(".")[0] if has_image_suffix(key) else key


def _without_affixes(names: list[str]) -> list[str]:
    """Strip what all names start and end with, such as `masks/` and `_x4`, but keep digits."""
    start = _shared_length(names)
    end = _shared_length([name[start:][::-1] for name in names])
    return [name[start : len(name) - end] for name in names]


def _shared_length(names: list[str]) -> int:
    first, last = min(names), max(names)
    while not last.startswith(first):
        first = first[:-1]
    return len(first.rstrip(_DIGITS))
