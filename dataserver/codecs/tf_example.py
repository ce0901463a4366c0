"""TensorFlow's Example and SequenceExample, read in place so that a picture is not copied."""

from collections.abc import Container, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from dataserver.sources.varint import read_varint
from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError

FeatureKind: TypeAlias = Literal["bytes", "float32", "int64"]
_KINDS: dict[int, FeatureKind] = {1: "bytes", 2: "float32", 3: "int64"}
_VARINT, _NESTED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_CONTEXT, _SEQUENCES = 1, 2
_FEW_BYTES = 32


class Feature(NamedTuple):
    kind: FeatureKind | None  # None if it holds no list at all
    values: list[memoryview] | Array  # A sequence of numbers has a row for each step.


def features_of(example: memoryview, wanted: Container[str] | None = None) -> dict[str, Feature]:
    features = {}
    try:
        for number, table in _fields(example):
            for _, entry in _fields(table) if number in (_CONTEXT, _SEQUENCES) else ():
                pair = dict(_fields(entry))
                name, value = str(pair.get(1, b""), "utf-8"), pair.get(2, entry[:0])
                if wanted is None or name in wanted:
                    features[name] = _feature(value) if number == _CONTEXT else _sequence(value)
    except ValueError as error:
        raise BadRecordError(f"it is not a sound Example: {error}") from None
    return features


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and bytes. A number's bytes are as they would be in a packed list."""
    at, end = 0, len(message)
    while at < end:
        tag, at = (message[at], at + 1) if message[at] < 0x80 else read_varint(message, at)
        if tag & 7 == _NESTED:
            size, at = read_varint(message, at)
        elif tag & 7 == _VARINT:
            size = read_varint(message, at)[1] - at
        elif (size := _FIXED_BYTES.get(tag & 7, 0)) == 0:
            raise ValueError("a field has an unknown type")
        if at + size > end:
            raise ValueError("a field goes past the end")
        yield tag >> 3, message[at : at + size]
        at += size


def _feature(message: memoryview) -> Feature:
    for number, content in _fields(message):
        pieces = [piece for own, piece in _fields(content) if own == 1]
        if (kind := _KINDS.get(number)) == "bytes":
            return Feature(kind, pieces)
        if kind == "float32":
            return Feature(kind, np.frombuffer(b"".join(pieces), "<f4"))
        if kind == "int64":
            return Feature(kind, _integers(b"".join(pieces)))
    return Feature(None, [])


def _sequence(message: memoryview) -> Feature:
    steps = [_feature(step) for _, step in _fields(message)]
    kinds = {step.kind for step in steps} or {None}
    if len(kinds) > 1:
        raise ValueError("the steps of a sequence differ in type")
    if (kind := kinds.pop()) in ("bytes", None):
        return Feature(kind, [value for step in steps for value in step.values])
    if len({len(step.values) for step in steps}) > 1:
        raise ValueError("the steps of a sequence differ in length")
    return Feature(kind, np.array([step.values for step in steps]))


def _integers(packed: bytes) -> Array:
    if len(packed) <= _FEW_BYTES:
        numbers, at = [], 0
        while at < len(packed):
            number, at = read_varint(packed, at)
            numbers.append(number & (1 << 64) - 1)
        return np.array(numbers, np.uint64).view(np.int64)
    content = np.frombuffer(packed, np.uint8)
    ends = np.flatnonzero(content < 0x80) + 1
    lengths = np.diff(ends, prepend=0)
    if content[-1] >= 0x80 or lengths.max() > 10:
        raise ValueError("a number does not end")
    shifts = 7 * (np.arange(len(content)) - np.repeat(ends - lengths, lengths))
    values: Array = np.add.reduceat((content & 0x7F).astype(np.int64) << shifts, ends - lengths)
    return values
