"""CRNN's layout: `image-000000001`, `label-000000001`, perhaps a lexicon, and `num-samples`."""

from functools import partial

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    KeyValueDataset,
    database_of,
    image_part,
    mostly_images,
    sample,
)
from dataserver.datasets.kv.numbered_keys import counted, declared_count
from dataserver.datasets.kv.texts import json_annotation, mostly, text_part, whole

NAME = "scene-text"
_COUNT, _IMAGE, _LABEL, _LEXICON = b"num-samples", b"image-", b"label-", b"lexicon-"


def recognises(target: OpenContext) -> bool:
    if declared_count(target, _COUNT) is None:
        return False
    database = database_of(target)
    images = database.prefixed(_IMAGE)
    if not database.prefixed(_LABEL):
        return False
    if not images:  # a fork may keep its pictures under other keys
        return not _other_keys(target)
    return mostly_images(sample(database, lambda rows: rows + images.start, len(images)))


def open_scene_text(target: OpenContext) -> KeyValueDataset:
    database = database_of(target)
    prefixes = [_IMAGE, _LABEL] if database.prefixed(_IMAGE) else [_LABEL]
    lexicons = len(database.prefixed(_LEXICON))
    if 0 < lexicons >= len(database.prefixed(_LABEL)):
        prefixes.append(_LEXICON)
    length, entries, warnings = counted(target, NAME, _COUNT, prefixes)
    parts = [image_part(target, entries[_IMAGE])] if _IMAGE in entries else []
    if mostly(json_annotation, database, entries[_LABEL], length):
        names = ["label"] if parts else ["filename", "label"]
        parts.append(text_part(database, entries[_LABEL], json_annotation, *names))
    else:
        parts.append(text_part(database, entries[_LABEL], partial(whole, "label"), "label"))
    if _LEXICON in entries:
        parts.append(text_part(database, entries[_LEXICON], partial(whole, "lexicon"), "lexicon"))
    elif lexicons:
        warnings.append(f"only {lexicons:,} records have a lexicon, so that field is left out")
    if others := _other_keys(target):
        warnings.append(f"{others:,} keys of other kinds are left out")
    return KeyValueDataset(NAME, target, length, parts, warnings)


def _other_keys(target: OpenContext) -> int:
    database = database_of(target)
    known = (_COUNT, _IMAGE, _LABEL, _LEXICON)
    return len(database) - sum(len(database.prefixed(prefix)) for prefix in known)
