"""Parses many Datums of one shape at once, with no Python for each record.

Such Datums differ only in their values and labels. So one Datum of each length is parsed, and the
others are checked to have the same bytes everywhere else.
"""

import numpy as np

from dataserver.codecs.datum import FLOAT, Datum, PixelSpan, parse_datum
from dataserver.sources.base import RecordBytes
from dataserver_client.common.schema import Array, Bytes, Indices

_MAX_FRAMING_BYTES = 64
_MAX_LENGTH_SPREAD = 16  # the longest label and an optional flag
_MAX_TEMPLATES = 64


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
    """Parses rows of Datums, and caches a template for each length. It is not thread-safe."""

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
