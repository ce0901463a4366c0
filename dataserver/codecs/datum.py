"""Caffe's Datum record. It is parsed by hand, so that its pixels are never copied."""

import math
from typing import Literal, NamedTuple

import numpy as np

from dataserver.sources.base import RecordBytes
from dataserver.sources.varint import read_varint, write_varint
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.errors import BadRecordError

# A tag is a field's number times 8, plus its wire type.
CHANNELS, HEIGHT, WIDTH, DATA, LABEL, FLOATS, FLOAT, ENCODED = 8, 16, 24, 34, 40, 50, 53, 56
_TAGS = {CHANNELS, HEIGHT, WIDTH, DATA, LABEL, FLOATS, FLOAT, ENCODED}
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_FRAMING_BYTES = 64
_MAX_LENGTH_SPREAD = 16  # the longest label and an optional flag
_MAX_TEMPLATES = 64


class PixelSpan(NamedTuple):
    """Where values lie in a record: `step` is 1 for bytes, 4 for floats, 5 for tagged floats."""

    start: int
    stop: int
    step: int


class Datum(NamedTuple):
    form: Literal["raw", "float", "encoded"]
    values: Array  # (height, width, channels), or the bytes of an image file
    label: int
    span: PixelSpan | None  # None if the values are scattered over the record
    label_at: range  # the bytes of the label's number


def parse_datum(record: Bytes) -> Datum:
    """Parse a Datum, as views of the record where possible. Raises BadRecordError if invalid."""
    try:
        numbers, data, floats, label_at = _fields(record)
    except ValueError as error:
        raise BadRecordError(f"it is not a Caffe Datum: {error}") from None
    label = _int32(numbers.get(LABEL, 0))
    if numbers.get(ENCODED):
        if data is None:
            raise BadRecordError("the Datum is marked as encoded, but holds no image")
        return Datum("encoded", _values(record, data), label, data, label_at)
    spans = floats if data is None else [data]
    if not spans:
        raise BadRecordError("it is not a Caffe Datum: it holds no pixels")
    parts = [_values(record, span) for span in spans]
    values, span = (parts[0], spans[0]) if len(spans) == 1 else (np.concatenate(parts), None)
    shape = [_int32(numbers.get(tag, 0)) for tag in (CHANNELS, HEIGHT, WIDTH)]
    if min(shape) <= 0 or math.prod(shape) != len(values):
        raise BadRecordError(
            f"the Datum says it is {'x'.join(map(str, shape))}, but holds {len(values):,} values"
        )
    pixels = values.reshape(shape).transpose(1, 2, 0)
    return Datum("float" if data is None else "raw", pixels, label, span, label_at)


def raw_datum(pixels: Array, label: int) -> bytes:
    """The Datum of a (height, width, channels) uint8 array, as Caffe's own tools write it."""
    height, width, channels = pixels.shape
    head = _number(CHANNELS, channels) + _number(HEIGHT, height) + _number(WIDTH, width)
    return _record(head, pixels.transpose(2, 0, 1).tobytes(), label, encoded=False)


def encoded_datum(file: bytes, label: int) -> bytes:
    """The Datum of an image file, as Caffe's own tools write it."""
    return _record(b"", file, label, encoded=True)


def _record(head: bytes, data: bytes, label: int, encoded: bool) -> bytes:
    tail = _number(LABEL, label) + _number(ENCODED, encoded)
    return b"".join([head, _number(DATA, len(data)), data, tail])


def _number(tag: int, number: int) -> bytes:
    return bytes([tag]) + write_varint(number)


def _int32(number: int) -> int:
    return ((number + (1 << 31)) & 0xFFFFFFFF) - (1 << 31)


def _values(record: Bytes, span: PixelSpan) -> Array:
    if span.step == 1:
        return record[span.start : span.stop]
    count = -(-(span.stop - span.start) // span.step)
    return np.ndarray(count, "<f4", record, span.start, span.step)


def _fields(record: Bytes) -> tuple[dict[int, int], PixelSpan | None, list[PixelSpan], range]:
    view, at = record.data, 0
    numbers: dict[int, int] = {}
    data, floats, label_at = None, [], range(0)
    while at < len(view):
        tag, start = read_varint(view, at)
        wire = tag & 7
        if tag not in _TAGS and tag <= ENCODED | 7:
            raise ValueError(f"field {tag >> 3} has the wrong type")
        if wire == _VARINT:
            numbers[tag], at = read_varint(view, start)
            if tag == LABEL:
                label_at = range(start, at)
        elif wire == _DELIMITED:
            length, start = read_varint(view, start)
            at = start + length
            if tag == DATA:
                data = PixelSpan(start, at, 1) if length else None
            elif tag == FLOATS and length:
                if length % 4:
                    raise ValueError("its floats are cut off")
                floats.append(PixelSpan(start, at, 4))
        elif tag == FLOAT:
            others = record[start + 4 :: 5] != FLOAT
            at = start + 4 + 5 * (int(others.argmax()) if others.any() else len(others))
            floats.append(PixelSpan(start, at, 5))
        elif wire in _FIXED_WIDTHS:
            at = start + _FIXED_WIDTHS[wire]
        else:
            raise ValueError(f"field {tag >> 3} has the wrong type")
    if at > len(view):
        raise ValueError("it is cut off")
    return numbers, data, floats, label_at


class _DatumTemplate:
    """All that a Datum shares with others of its shape and length."""

    def __init__(self, record: Bytes, datum: Datum, span: PixelSpan) -> None:
        self.span = span
        self.form = datum.values.shape, datum.values.dtype
        self._strides = datum.values.strides
        label = datum.label_at
        others = [
            at for at in (*range(span.start), *range(span.stop, len(record))) if at not in label
        ]
        self._columns = np.array([*label, *others])
        # Of a label's bytes, only the bits that say where it ends must match.
        self._mask = np.array([0x80] * len(label) + [0xFF] * len(others), np.uint8)[:, None]
        self._expected = record[self._columns, None] & self._mask
        self._label_bytes = min(len(label), 5)  # the rest only extend the sign

    def labels(self, matrix: Bytes, rows: Indices | None) -> Indices | None:
        """The labels of these rows (None for all), or None unless they all match."""
        framing = matrix.T[self._columns]
        if rows is not None:
            framing = framing.take(rows, axis=1)
        if np.count_nonzero((framing & self._mask) != self._expected):
            return None
        if self.span.step == 5:
            tags = matrix[:, self.span.start + 4 : self.span.stop : 5]
            if np.count_nonzero((tags if rows is None else tags[rows]) != FLOAT):
                return None
        if self._label_bytes == 1:
            return np.array(framing[0], np.int64)
        digits = (framing[: self._label_bytes] & 0x7F).astype(np.int64)
        labels: Indices = (128 ** np.arange(self._label_bytes)) @ digits
        return labels.astype(np.int32).astype(np.int64)

    def view(self, raw: RecordBytes, matrix: Bytes) -> Array:
        shape, dtype = self.form
        first = int(raw.starts[0]) + self.span.start
        strides = matrix.strides[0], *self._strides
        return np.ndarray((len(matrix), *shape), dtype, raw.buffer, first, strides)


class DatumRows:
    """Parses many Datums of one shape at once, with no Python for each. It is not thread-safe.

    Such Datums differ only in their values and labels. So one Datum of each length is parsed into a
    template, and the others are checked to have the same bytes everywhere else.
    """

    def __init__(self) -> None:
        self._templates: dict[int, _DatumTemplate] = {}

    def parse(self, raw: RecordBytes) -> tuple[Array, Indices] | None:
        """(rows, height, width, channels) and labels, or None to parse the records one by one.

        The pixels are a view of `raw`, unless labels of different lengths come before them.
        """
        matrix = raw.matrix()
        if matrix is None:
            return None
        shortest, longest = int(raw.sizes.min()), matrix.shape[1]
        if longest - shortest > _MAX_LENGTH_SPREAD:
            return None
        labels = np.empty(len(raw), np.int64)
        groups: list[tuple[_DatumTemplate, Indices]] = []
        for size in range(shortest, longest + 1):
            rows = (raw.sizes == size).nonzero()[0]
            if not len(rows):
                continue
            template = self._templates.get(size) or self._learn(raw[int(rows[0])])
            if template is None or (groups and template.form != groups[0][0].form):
                return None
            found = template.labels(matrix, None if shortest == longest else rows)
            if found is None:
                self._templates.pop(size, None)
                return None
            labels[rows] = found
            groups.append((template, rows))
        first = groups[0][0]
        pixels = first.view(raw, matrix)
        if any(template.span != first.span for template, _ in groups):
            pixels = pixels.copy("K")
            for template, rows in groups[1:]:
                pixels[rows] = template.view(raw, matrix)[rows]
        return pixels, labels

    def _learn(self, record: Bytes) -> _DatumTemplate | None:
        datum = parse_datum(record)
        span = datum.span
        if datum.form == "encoded" or span is None:
            return None
        if len(record) - (span.stop - span.start) > _MAX_FRAMING_BYTES:
            return None
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        template = self._templates[len(record)] = _DatumTemplate(record, datum, span)
        return template
