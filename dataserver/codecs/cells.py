"""The bytes of one cell of a table, as the daemon hands them to a worker, which needs no pyarrow.

| Form    | A cell holds                                          |
|---------|-------------------------------------------------------|
| numbers | the values; if several axes vary, their lengths first |
| str     | UTF-8                                                 |
| bytes   | the bytes                                             |
| image   | an image file                                         |
| lists   | lists of text, as msgpack                             |

A cell that has no value, such as a null, is a marker and the reason.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import msgpack
import numpy as np

from dataserver.codecs.images import open_image
from dataserver.sources.base import RecordBytes
from dataserver_client.common.schema import Bytes, Column, Field
from dataserver_client.errors import BadRecordError

VARIES = -1
_MARKER = b"\xf7\x00no value\x00\xc1\x9d\x5e\x02\xfe"


def flawed_cell(reason: str) -> bytes:
    return _MARKER + reason.encode()


@dataclass(frozen=True)
class CellType:
    form: Literal["numbers", "str", "bytes", "image", "lists"]
    dtype: str = ""  # of numbers, or "str" or "bytes" for lists
    shape: tuple[int, ...] = ()  # an axis may be VARIES

    @property
    def has_lengths(self) -> bool:
        """One varying axis follows from the cell's size, so that a plain list needs no copy."""
        return self.shape.count(VARIES) > 1 or (VARIES in self.shape and 0 in self.shape)

    def __str__(self) -> str:
        shape = ", ".join("varies" if side == VARIES else str(side) for side in self.shape)
        return f"{self.dtype or self.form}{shape and f' ({shape})'}"

    def stored(self) -> "CellType":
        return CellType("bytes", "bytes") if self.form == "image" else self

    def field(self, name: str) -> Field:
        if self.form == "image":
            return Field(name, "image", "uint8", None, "rgb")
        shape = None if VARIES in self.shape else self.shape
        return Field(name, "array" if self.form == "numbers" else "text", self.dtype, shape)

    def decode(self, raw: RecordBytes, exif_orientation: bool = False) -> Column:
        _refuse_flawed(raw)
        if self.form == "numbers":
            return self.numbers(raw)
        cells = map(raw.__getitem__, range(len(raw)))
        if self.form == "image":
            return [open_image(cell, exif_orientation) for cell in cells]
        if self.form == "lists":
            return [msgpack.unpackb(cell.data) for cell in cells]
        try:
            return [str(x.data, "utf-8") if self.form == "str" else x.tobytes() for x in cells]
        except UnicodeDecodeError as error:
            raise BadRecordError(f"the text is not UTF-8 ({error.reason})") from None

    def numbers(self, raw: RecordBytes) -> Column:
        """A single number may come with more bytes than it needs, as an index keeps it."""
        if VARIES in self.shape:
            return [self._array(raw[row]) for row in range(len(raw))]
        size = np.dtype(self.dtype).itemsize * math.prod(self.shape)
        if not size or not len(raw):
            return np.empty((len(raw), *self.shape), self.dtype)
        rows = raw.matrix()
        if rows is None:
            rows = raw.buffer[raw.starts[:, None] + np.arange(size)]
        return rows[:, :size].view(self.dtype).reshape(len(raw), *self.shape)

    def _array(self, cell: Bytes) -> Any:
        if not self.has_lengths:
            return cell.view(self.dtype).reshape(self.shape)
        header = 8 * len(self.shape)
        return cell[header:].view(self.dtype).reshape(cell[:header].view("<i8").tolist())


def _refuse_flawed(raw: RecordBytes) -> None:
    rows = np.flatnonzero(raw.sizes > len(_MARKER))
    for row in rows[raw.buffer[raw.starts[rows]] == _MARKER[0]].tolist():
        if raw[row][: len(_MARKER)].tobytes() == _MARKER:
            raise BadRecordError(raw[row][len(_MARKER) :].tobytes().decode(errors="replace"))
