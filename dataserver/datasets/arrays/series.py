"""Finds the arrays of one file whose names follow a pattern, such as `sample_*/rgb`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.arrays.field_selection import SPLIT_WORDS, field_names
from dataserver.datasets.arrays.matlab import is_internal

Key: TypeAlias = tuple[str, ...]  # what the stars of a pattern stand for

_DIGITS = re.compile(r"([0-9]+)")
_NUMBERED = re.compile(r"([^0-9]*)([0-9](?:.*[0-9])?)([^0-9]*)", re.DOTALL)


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key for sorting that puts `2` before `10`."""
    return [int(x) if place % 2 else x for place, x in enumerate(_DIGITS.split(name))], name


@dataclass
class Series:
    """Arrays that each key has one of, for each of some patterns."""

    patterns: dict[str, str]  # by field
    keys: list[Key]  # in natural order
    is_numbered: bool = False
    rivals: list[str] = field(default_factory=list)  # patterns of like arrays with other keys

    def names(self) -> set[str]:
        return {name_of(x, key) for x in self.patterns.values() for key in self.keys}

    def counts_up(self) -> bool:
        """Whether the keys are the numbers from 0 or 1 on, and so can be rows of another array."""
        if not all(len(key) == 1 and _DIGITS.fullmatch(key[0]) for key in self.keys):
            return False
        numbers = [int(key[0]) for key in self.keys]
        return numbers[0] < 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def name_of(pattern: str, key: Key) -> str:
    """Fill in a pattern's stars. One with fewer stars takes the first parts of the key."""
    first, *others = pattern.split("*")
    return first + "".join(part + after for part, after in zip(key, others, strict=False))


def matching_keys(pattern: str, names: Iterable[str]) -> set[Key]:
    """Return the keys of the arrays, or else of the groups, that a pattern names."""
    expression = "([^/]*)".join(map(re.escape, pattern.strip("/").split("*")))
    names = [name for name in names if not is_internal(name)]
    for whole in (re.compile(expression), re.compile(expression + "/.*", re.DOTALL)):
        if keys := {match.groups() for match in map(whole.fullmatch, names) if match}:
            return keys
    return set()


def sorted_keys(keys: Iterable[Key]) -> list[Key]:
    return sorted(keys, key=lambda key: [natural_order(part) for part in key])


def pattern_fields(patterns: Sequence[str]) -> dict[str, str]:
    """Name each pattern's field by what its arrays' names share: `images/*` gives `images`."""
    plain = {}
    # `ct/case*` and `mask/case*` are told apart by their groups.
    ends = {pattern.rpartition("/")[2] for pattern in patterns}
    by_group = len(ends) == 1 < len(patterns) and "*" in min(ends)
    for pattern in patterns:
        path = pattern.rpartition("/")[0] if by_group else pattern
        path = re.sub(r"(\*[^/]*)\.[A-Za-z0-9]{2,4}(?=$|/|@)", r"\1", path).replace("@", "/")
        parts = (re.sub(r"[-_. ]*\*[-_. ]*", "_", part).strip("_") for part in path.split("/"))
        plain[pattern] = "/".join(filter(None, parts)) or "data"
    if len(set(plain.values())) < len(plain):
        plain = {x: re.sub(r"\W+", "_", x).strip("_") or "data" for x in patterns}
    names = field_names(plain.values())
    return {names[plain[pattern]]: pattern for pattern in patterns}


def names_splits(names: Iterable[str]) -> bool:
    """Whether the names tell a training set from a test set."""
    return len({match[0].lower() for name in names if (match := SPLIT_WORDS.search(name))}) > 1


def find_series(names: Sequence[str]) -> Series | None:
    """Return the series with the most members, if any two arrays have like names."""
    names = [name for name in names if not is_internal(name) and "*" not in name]
    numbered, named = _largest(names, _numbered), _largest(names, _named)
    if numbered is None or named is None:
        return named
    numbered.is_numbered = True
    # Names such as hashes and `cat.3.jpg` have digits too, but their numbers are not the key.
    covered = len(numbered.keys) * len(numbered.patterns)
    all_named = len(named.keys) * len(named.patterns)
    if covered < all_named / 2 or (numbered.rivals and not named.rivals and _has_files(names)):
        return named
    return numbered


def _has_files(names: Sequence[str]) -> bool:
    return all("." in name.rpartition("/")[2] for name in names)


def _numbered(part: str) -> tuple[str, str] | None:
    match = _NUMBERED.fullmatch(part)
    return match and (f"{match[1]}*{match[3]}", match[2])


def _named(part: str) -> tuple[str, str]:
    return "*", part


def _largest(names: Sequence[str], split: Callable[[str], tuple[str, str] | None]) -> Series | None:
    found: defaultdict[str, set[str]] = defaultdict(set)
    for name in names:
        for pattern, key in _patterns(name, split):
            found[pattern].add(key)
    if not found:
        return None
    # Of equally many, groups come before the arrays in them.
    best = max(found, key=lambda x: (len(found[x]), -x.partition("*")[0].count("/")))
    # An array such as `labels` among `a.jpg` and `b.jpg` is not one of them.
    files = {key for key in found[best] if has_image_suffix(key)}
    if 2 * len(files) > len(found[best]):
        found[best] = files
    if len(keys := found[best]) < 2:
        return None
    patterns = [pattern for pattern, own in found.items() if own == keys]
    taken: set[str] = set()
    for pattern in list(patterns):  # `1/1` follows both `*/1` and `1/*`.
        own_names = {pattern.replace("*", key) for key in keys}
        if own_names & taken:
            patterns.remove(pattern)
        else:
            taken |= own_names
    series = Series(pattern_fields(patterns), sorted_keys((key,) for key in keys))
    for pattern, own in found.items():
        is_free = len(own) > 1 and not any(pattern.replace("*", key) in taken for key in own)
        if is_free and (len(own) > 3 or len(own) >= len(keys) / 4):
            series.rivals.append(pattern)
    return series


def _patterns(
    name: str, split: Callable[[str], tuple[str, str] | None]
) -> Iterator[tuple[str, str]]:
    parts = name.split("/")
    for place, part in enumerate(parts):
        if found := split(part):
            yield "/".join([*parts[:place], found[0], *parts[place + 1 :]]), found[1]
