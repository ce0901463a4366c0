"""The layouts of OCR datasets, whose labels are text: CRNN's and old MMOCR's."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.context import OpenContext
from dataserver.datasets.kv.base import (
    Entries,
    KeyGroup,
    KeyValueDataset,
    database_of,
    every_entry,
    image_group,
    mostly_images,
    sample,
    values_of,
)
from dataserver.datasets.kv.numbered_keys import declared_count, numbered_records
from dataserver.sources.base import RecordBytes
from dataserver.sources.key_value import KeyValueSource
from dataserver_client.common.schema import Bytes, Columns, Field
from dataserver_client.errors import BadRecordError

SCENE_TEXT = "scene-text"
_COUNT, _IMAGE, _LABEL, _LEXICON = b"num-samples", b"image-", b"label-", b"lexicon-"
MMOCR = "mmocr"
_MMOCR_COUNT = b"total_number"
# A parser returns the fields in an entry's text. It raises BadRecordError for any other form.
Parser: TypeAlias = Callable[[str], dict[str, str]]


def is_scene_text(context: OpenContext) -> bool:
    """CRNN has `image-000000001`, `label-000000001`, perhaps a lexicon, and `num-samples`."""
    if declared_count(context, _COUNT) is None:
        return False
    database = database_of(context)
    images = database.prefixed(_IMAGE)
    if not database.prefixed(_LABEL):
        return False
    if not images:  # a variant of the layout may keep its images under other keys
        return not _other_keys(context)
    return mostly_images(database, lambda rows: rows + images.start, len(images))


def open_scene_text(context: OpenContext) -> KeyValueDataset:
    database = database_of(context)
    prefixes = [_IMAGE, _LABEL] if database.prefixed(_IMAGE) else [_LABEL]
    lexicons = len(database.prefixed(_LEXICON))
    if 0 < lexicons >= len(database.prefixed(_LABEL)):
        prefixes.append(_LEXICON)
    length, entries, warnings = numbered_records(context, SCENE_TEXT, _COUNT, prefixes)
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
    return KeyValueDataset(SCENE_TEXT, context, length, groups, warnings)


def _other_keys(context: OpenContext) -> int:
    database = database_of(context)
    known = (_COUNT, _IMAGE, _LABEL, _LEXICON)
    return len(database) - sum(len(database.prefixed(prefix)) for prefix in known)


def is_mmocr(context: OpenContext) -> bool:
    """Old MMOCR has a line under each of the keys `0`, `1` and so on, and `total_number`."""
    if declared_count(context, _MMOCR_COUNT) is None:
        return False
    database = database_of(context)
    first = database.find(b"0")
    return first is not None and mostly_parses(
        partial(plain_text, "annotation"), database, every_entry, len(database)
    )


def open_mmocr(context: OpenContext) -> KeyValueDataset:
    database = database_of(context)
    length, entries, warnings = numbered_records(context, MMOCR, _MMOCR_COUNT, [b""])
    group = text_group(database, entries[b""], partial(plain_text, "annotation"), "annotation")
    for parse in (json_annotation, line_annotation):
        if mostly_parses(parse, database, entries[b""], length):
            group = text_group(database, entries[b""], parse, "filename", "label")
    return KeyValueDataset(MMOCR, context, length, [group], warnings)


def text_group(database: KeyValueSource, entries: Entries, parse: Parser, *names: str) -> KeyGroup:
    fields = tuple(Field(name, "text", "str") for name in names)
    return KeyGroup(database, entries, fields, partial(_columns, parse, names))


def mostly_parses(parse: Parser, database: KeyValueSource, entries: Entries, length: int) -> bool:
    """Whether most of a sample of the entries have this form."""
    values, parsed = sample(database, entries, length), 0
    for value in values:
        with suppress(BadRecordError):
            parsed += bool(parse(_text(value)))
    return 2 * parsed > len(values)


def plain_text(name: str, text: str) -> dict[str, str]:
    return {name: text}


def json_annotation(text: str) -> dict[str, str]:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"filename": str(filename), "text": str(label)}:
                return {"filename": filename, "label": label}
    raise BadRecordError("it is not JSON with a filename and a text, unlike the other records")


def line_annotation(text: str) -> dict[str, str]:
    filename, space, label = text.rstrip("\r\n").partition(" ")
    if not space or not has_image_suffix(filename):
        raise BadRecordError("it is not an image's name and a text, unlike the other records")
    return {"filename": filename, "label": label}


def _text(value: Bytes) -> str:
    try:
        return str(value.data, "utf-8")
    except UnicodeDecodeError:
        raise BadRecordError(
            f"its text is not UTF-8: {value[:32].tobytes()!r}; set `decoder` to read it"
        ) from None


def _columns(parse: Parser, names: Sequence[str], raw: RecordBytes) -> Columns:
    rows = [parse(_text(value)) for value in values_of(raw)]
    return {name: [row[name] for row in rows] for name in names}
