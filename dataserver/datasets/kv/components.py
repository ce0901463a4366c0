"""Turns the items of serialised lists and dicts into fields, which are learnt from a sample."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.codecs.images import open_image
from dataserver.codecs.plain import as_text, nested_array
from dataserver.codecs.serialized import deserialize
from dataserver.codecs.signatures import image_format
from dataserver.datasets.kv.base import values_of
from dataserver.sources.base import RecordBytes
from dataserver_client.common.schema import Array, Bytes, Color, Column, Columns, Field
from dataserver_client.errors import BadRecordError

_MAX_ITEMS = 64
_MAX_CHANNELS = 4
_EXPANSION = 32  # A one-byte number in a list of its own becomes about 16 bytes.

_Form: TypeAlias = Literal["file", "pixels", "numbers", "text"]
_Items: TypeAlias = dict[int | str, Any]  # each an array, a str or bytes


class _Component(NamedTuple):
    key: int | str
    form: _Form
    field: Field


class ComponentsDecoder:
    """Learns the fields from `sample`. Raises BadRecordError if most records do not agree."""

    def __init__(self, sample: Sequence[Bytes], color: Color, exif_orientation: bool) -> None:
        rows = _usual_rows(sample)
        forms = {key: _form([row[key] for row in rows]) for key in rows[0]}
        self._components = [
            _Component(key, form, _field(name, form, [row[key] for row in rows], color))
            for (key, form), name in zip(forms.items(), _names(forms), strict=True)
        ]
        self._exif_orientation = exif_orientation
        self.fields = tuple(component.field for component in self._components)
        self.compressed = "file" in forms.values()
        self.assumed_colors = [
            field.name
            for _, form, field in self._components
            if form == "pixels" and field.color != "gray"
        ]

    def __call__(self, raw: RecordBytes) -> Columns:
        rows = [_items(value) for value in values_of(raw)]
        keys = {component.key for component in self._components}
        for row in rows:
            if row.keys() != keys:
                raise BadRecordError(
                    f"it has the items {list(row)}, but the other records have "
                    f"{sorted(keys, key=str)}"
                )
        return {
            field.name: self._column(form, field, [row[key] for row in rows])
            for key, form, field in self._components
        }

    def _column(self, form: _Form, field: Field, items: list[Any]) -> Column:
        if form == "file":
            return [open_image(_file(item), self._exif_orientation) for item in items]
        if form == "text":
            return [_text(item, field) for item in items]
        arrays = [_array(item, field) for item in items]
        if field.shape is not None:
            return np.stack(arrays)
        if form == "numbers":
            return arrays
        channels = 1 if field.color == "gray" else 3
        if any(array.shape[2:] != (channels,) or not array.size for array in arrays):
            raise BadRecordError(f"its {field.name} is not an image of {channels} channels")
        return [ArrayImage(array) for array in arrays]


def _items(value: Bytes) -> _Items:
    record = deserialize(value.tobytes())
    if not isinstance(record, dict | list | tuple):
        record = [record]
    if not 0 < len(record) <= _MAX_ITEMS:
        raise BadRecordError(f"it has {len(record):,} items, and the limit is 1 to {_MAX_ITEMS}")
    pairs = record.items() if isinstance(record, dict) else enumerate(record)
    items: _Items = {}
    budget = _EXPANSION * len(value)  # All items share it, as a pickle can repeat an item.
    for key, item in pairs:
        if not isinstance(item, str | bytes):
            item = nested_array(item, budget)
            budget -= item.nbytes
        items[key if isinstance(key, int) else as_text(key)] = item
    return items


def _usual_rows(sample: Sequence[Bytes]) -> list[_Items]:
    """Return the records that have the most common items. The others are bad records."""
    rows, reason = [], "its items differ from those of most other records"
    for value in sample:
        try:
            rows.append(_items(value))
        except BadRecordError as error:
            reason = str(error)
    structures = [frozenset((k, isinstance(v, np.ndarray)) for k, v in row.items()) for row in rows]
    for usual, count in Counter(structures).most_common(1):
        if 2 * count > len(sample):
            return [
                row for row, structure in zip(rows, structures, strict=True) if structure == usual
            ]
    raise BadRecordError(reason)


def _form(items: list[Any]) -> _Form:
    files = 0
    for item in items:
        with suppress(BadRecordError):
            # Requiring over 32 bytes rules out most short rows of numbers that start like an image.
            files += len(file := _file(item)) > 32 and bool(image_format(file[:32].tobytes()))
    if 2 * files > len(items):
        return "file"
    if not isinstance(items[0], np.ndarray):
        return "text"
    channels = {item.shape[2:] for item in items}
    pictures = channels in ({(1,)}, {(3,)}) and all(
        item.dtype == np.uint8 and min(item.shape[:2]) > _MAX_CHANNELS for item in items
    )
    return "pixels" if pictures else "numbers"


def _names(forms: dict[int | str, _Form]) -> list[str]:
    if not all(isinstance(key, int) for key in forms):
        return [str(key) for key in forms]
    names, images = [], 0
    for place, (key, form) in enumerate(forms.items()):
        if form in ("file", "pixels"):
            images += 1
            names.append("image" if images == 1 else f"image{images}")
        else:
            names.append(("data", "label")[place] if len(forms) <= 2 else f"item{key}")
    return names


def _field(name: str, form: _Form, items: list[Any], color: Color) -> Field:
    if form == "file":
        return Field(name, "image", "uint8", None, "rgb")
    if form == "text":
        return Field(name, "text", "str" if all(isinstance(i, str) for i in items) else "bytes")
    shapes = {item.shape for item in items}
    shape = items[0].shape if len(shapes) == 1 else None
    if form == "pixels":
        return Field(name, "image", "uint8", shape, "gray" if items[0].shape[2] == 1 else color)
    filled = [item for item in items if item.size] or items  # an empty list has no type
    return Field(name, "array", np.result_type(*{item.dtype for item in filled}).name, shape)


def _file(item: Any) -> Bytes:
    if isinstance(item, bytes):
        return np.frombuffer(item, np.uint8)
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.size in item.shape:
        return item.ravel()
    raise BadRecordError("one of its items is not an image file, unlike in the other records")


def _text(item: Any, field: Field) -> str | bytes:
    if isinstance(item, np.ndarray) or (field.dtype == "str" and isinstance(item, bytes)):
        raise BadRecordError(f"its {field.name} is not text, but it is text in the other records")
    if isinstance(item, str) and field.dtype == "bytes":
        return item.encode("utf-8", "surrogatepass")
    text: str | bytes = item
    return text


def _array(item: Any, field: Field) -> Array:
    if not isinstance(item, np.ndarray):
        raise BadRecordError(f"its {field.name} is text, but the other records have numbers")
    if (item.size and not np.can_cast(item.dtype, field.dtype)) or field.shape not in (
        None,
        item.shape,
    ):
        raise BadRecordError(
            f"its {field.name} is {item.dtype} {item.shape}, but the other records have "
            f"{field.dtype} {field.shape or ''}".rstrip()
        )
    return item.astype(field.dtype, copy=False)
