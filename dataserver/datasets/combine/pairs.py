"""Finds which records of two datasets belong together, from their keys."""

import re
from collections import Counter
from itertools import pairwise

import numpy as np

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.combine.parts import Part
from dataserver.sources.base import Progress
from dataserver_client.common.paths import title_of
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError

_BLOCK = 1 << 16
_MOST_KINDS = 12
_MEDIA_SUFFIX = re.compile(r"\.\d?[A-Za-z]\w{0,3}$")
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
    ours, theirs = map(_stems, (primary, other), keys)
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
        f"{', and '.join(problems) or 'some keys repeat, and their order differs'}. "
        'To pair the records in their stored order, set pair_by = "order"'
    )


def unpaired_example(primary: Part, other: Part, progress: Progress) -> str:
    """Name a record that only the longer dataset has, if the keys show one."""
    shorter, longer = sorted((primary, other), key=lambda part: part.dataset.length)
    if not has_names(shorter) or not has_names(longer):
        return ""
    keys = _keys(longer, progress)
    few, many = _stems(shorter, _keys(shorter, progress)), _stems(longer, keys)
    for known, names in ((set(few), many), (set(_without_affixes(few)), _without_affixes(many))):
        if known < set(names):
            lone = next(key for key, name in zip(keys, names, strict=True) if name not in known)
            return f"; {lone!r} has no partner"
    return ""


def kinds_of_file(part: Part, path: str | None, wanted: int, progress: Progress) -> str:
    """Return advice for a folder that has several files per record, with a pattern to pick one."""
    if part.dataset.format != "folder" or not path:
        return ""
    keys = _keys(part, progress)
    groupings = [Counter(pattern_of(key) for key in keys) for pattern_of in _PATTERNS]
    groupings = [
        x for x in groupings if 1 < len(x) <= _MOST_KINDS and max(x.values()) >= wanted / 2
    ]
    exact = [kinds for kinds in groupings if wanted in kinds.values()]
    kinds = next(iter(exact or [x for x in groupings if min(x.values()) > 1]), None)
    if not kinds:
        return ""
    names = sorted(kinds)
    example = min(names, key=lambda x: (abs(kinds[x] - wanted), not re.search("label|mask", x)))
    listed = ", ".join(f"{name.removeprefix('**/')} ({kinds[name]:,})" for name in names)
    folder = title_of(re.split(r"/[^/]*[*?{]", path)[0].rstrip("/"))
    return (
        f". {part.name} holds {len(kinds)} kinds of file: {listed}. Choose one with a pattern as "
        f'its path, such as "{folder}/{example}"'
    )


def _by_ending(key: str) -> str:
    ending = re.split(r"\d(?=.*\.)|/", key)[-1]
    return f"**/*[0-9]{ending}" if ending.startswith(".") else f"**/*{ending}"


def _by_last_word(key: str) -> str:
    match = re.search(r"(?:[-_.][^\W\d_]+)?\.\w+$", key)
    return f"**/*{match[0] if match else ''}"


def _by_beginning(key: str) -> str:
    return "**/" + re.split(r"\d", key.rpartition("/")[2])[0] + "*"


def _by_folder(key: str) -> str:
    return key.partition("/")[0] + "/**"


# Each gives the pattern that matches the files whose names are like this one.
_PATTERNS = _by_ending, _by_last_word, _by_beginning, _by_folder


def _keys(part: Part, progress: Progress) -> list[str]:
    keys: list[str] = []
    while len(keys) < (length := part.dataset.length):
        progress("pairing records", len(keys), length)
        keys += part.dataset.keys(np.arange(len(keys), min(len(keys) + _BLOCK, length)))
    return keys


def _stems(part: Part, keys: list[str]) -> list[str]:
    if any(field.role in ("audio", "video") for field in part.dataset.schema):
        return [_MEDIA_SUFFIX.sub("", key) for key in keys]
    return [key.rpartition(".")[0] if has_image_suffix(key) else key for key in keys]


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
