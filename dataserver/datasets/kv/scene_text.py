"""CRNN's layout: `image-000000001`, `label-000000001`, perhaps a lexicon, and `num-samples`."""

from functools import partial

from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    KeyValueDataset,
    database_of,
    image_group,
    mostly_images,
    sample,
)
from dataserver.datasets.kv.numbered_keys import declared_count, numbered_records
from dataserver.datasets.kv.texts import json_annotation, mostly_parses, plain_text, text_group

NAME = "scene-text"
_COUNT, _IMAGE, _LABEL, _LEXICON = b"num-samples", b"image-", b"label-", b"lexicon-"


def recognises(context: OpenContext) -> bool:
    if declared_count(context, _COUNT) is None:
        return False
    database = database_of(context)
    images = database.prefixed(_IMAGE)
    if not database.prefixed(_LABEL):
        return False
    if not images:  # a variant of the layout may keep its pictures under other keys
        return not _other_keys(context)
    return mostly_images(sample(database, lambda rows: rows + images.start, len(images)))


def open_scene_text(context: OpenContext) -> KeyValueDataset:
    database = database_of(context)
    prefixes = [_IMAGE, _LABEL] if database.prefixed(_IMAGE) else [_LABEL]
    lexicons = len(database.prefixed(_LEXICON))
    if 0 < lexicons >= len(database.prefixed(_LABEL)):
        prefixes.append(_LEXICON)
    length, entries, warnings = numbered_records(context, NAME, _COUNT, prefixes)
    groups = [image_group(context, entries[_IMAGE])] if _IMAGE in entries else []
    if mostly_parses(json_annotation, database, entries[_LABEL], length):
        names = ["label"] if groups else ["filename", "label"]
        groups.append(text_group(database, entries[_LABEL], json_annotation, *names))
    else:
        groups.append(text_group(database, entries[_LABEL], partial(plain_text, "label"), "label"))
    if _LEXICON in entries:
        groups.append(
            text_group(database, entries[_LEXICON], partial(plain_text, "lexicon"), "lexicon")
        )
    elif lexicons:
        warnings.append(f"only {lexicons:,} records have a lexicon, so that field is left out")
    if others := _other_keys(context):
        warnings.append(f"{others:,} keys of other kinds are left out")
    return KeyValueDataset(NAME, context, length, groups, warnings)


def _other_keys(context: OpenContext) -> int:
    database = database_of(context)
    known = (_COUNT, _IMAGE, _LABEL, _LEXICON)
    return len(database) - sum(len(database.prefixed(prefix)) for prefix in known)
