"""Chooses the files of one split, by the names that Hugging Face's repositories give them."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from dataserver.sources.file_set import FileSet
from dataserver.sources.store import StoredObject
from dataserver_client.errors import UsageError

T = TypeVar("T")

_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_NUMBERED = re.compile(r"(?:^|/)(?!data-|part-|shard-)(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*$")
_WORDS = re.compile(r"[-._ 0-9/=]+")
_UNNAMED = "other"


def files_of_split(
    files: FileSet, shards: Sequence[StoredObject], split: str | None
) -> list[StoredObject]:
    """Return one split's files. Without `split`, a pattern or a list keeps all that it names."""
    if not shards or (split is None and files.folder is None):
        return list(shards)
    return choose_split(_by_split(files, shards), split, files.title)


def archives_of_split(
    files: FileSet, shards: Sequence[StoredObject], split: str | None
) -> list[StoredObject]:
    """Like `files_of_split`, but names count as splits only if "train" is one of several."""
    if split is None:
        found = {_SPELLINGS.get(name) for name in _by_split(files, shards)} - {None}
        if "train" not in found or len(found) == 1:
            return list(shards)
    return files_of_split(files, shards, split)


def _by_split(files: FileSet, shards: Sequence[StoredObject]) -> dict[str, list[StoredObject]]:
    if files.folder is None:
        names = ["/".join(stored.name.split("/")[-2:]) for stored in shards]
    else:
        names = [stored.name[len(files.folder) + 1 :] for stored in shards]
    found: dict[str, list[StoredObject]] = {}
    for stored, name in zip(shards, names, strict=True):
        found.setdefault(_split_of(name), []).append(stored)
    if list(found) == [_UNNAMED]:
        own = split_in((files.folder or "").rpartition("/")[2])
        found = {own or "train": list(shards)}
    return found


def choose_split(splits: Mapping[str, T], split: str | None, where: str) -> T:
    """Return the chosen split. Joining splits by default would train on the test set."""
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split is None:
        example = "train" if "train" in splits else next(iter(splits), "train")
        raise UsageError(
            f'{where} has the splits {sorted(splits)}. Choose one, as in split="{example}"'
        )
    alike = [x for x in splits if _SPELLINGS.get(x, x) == _SPELLINGS.get(split, split)]
    if split not in splits and len(alike) != 1:
        raise UsageError(f"{where} has no split {split!r}. It has {sorted(splits)}")
    return splits[split if split in splits else alike[0]]


def _split_of(name: str) -> str:
    folder, _, file = name.rpartition("/")
    numbered = _NUMBERED.search(name)
    own = numbered and numbered[1]
    if own and (folder == "data" or not split_in(folder)):
        return own
    return split_in(folder) or split_in(file) or _UNNAMED


def split_in(name: str) -> str | None:
    """Return the split that a word in this name or path stands for, if any does."""
    return next((_SPELLINGS[x] for x in _WORDS.split(name.lower()) if x in _SPELLINGS), None)
