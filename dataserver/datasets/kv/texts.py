"""Entries that are text: labels, and the annotations of OCR datasets."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.kv.base import Entries, KeyGroup, sample, values_of
from dataserver.sources.base import RecordBytes
from dataserver.sources.key_value import KeyValueSource
from dataserver_client.common.schema import Bytes, Columns, Field
from dataserver_client.errors import BadRecordError

# Returns the fields in one entry's text. Raises BadRecordError if the text has another form.
Parser: TypeAlias = Callable[[str], dict[str, str]]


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
    raise BadRecordError("it is not JSON with a filename and a text, as the other records are")


def line_annotation(text: str) -> dict[str, str]:
    filename, space, label = text.rstrip("\r\n").partition(" ")
    if not space or not has_image_suffix(filename):
        raise BadRecordError("it is not an image's name and a text, as the other records are")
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
