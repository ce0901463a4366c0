"""Reads one column of a record batch of an Arrow file or stream.

pyarrow would read a stream's batches whole, so this finds the messages and their buffers itself.
"""

import contextlib
import mmap
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import ipc, types

from dataserver.datasets.tables.columns import CellBytes, TableColumn, cells_of
from dataserver.datasets.tables.files import TableFile
from dataserver.sources.store import Store, StoredObject
from dataserver_client.common.schema import Indices

_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_PADDED_MAGIC_SIZES = 8, 16, 32, 64
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_MOST_METADATA_BYTES = 256 << 20
_BLOCK = np.dtype([("offset", "<i8"), ("metadata", "<i4"), ("", "<i4"), ("body", "<i8")])


class _FlatTable(NamedTuple):
    """A FlatBuffers table, in which Arrow keeps its metadata."""

    content: bytes
    start: int

    @classmethod
    def root(cls, content: bytes) -> "_FlatTable":
        return cls(content, cls(content, 0)._at("<I", 0))

    def number(self, field: int, form: str) -> int:
        return self._at(form, place) if (place := self._place(field)) else 0

    def table(self, field: int) -> "_FlatTable | None":
        place = self._place(field)
        return _FlatTable(self.content, place + self._at("<I", place)) if place else None

    def vector(self, field: int, dtype: Any) -> Any:
        if (found := self.table(field)) is None:
            return np.empty(0, dtype)
        return np.frombuffer(self.content, dtype, self._at("<I", found.start), found.start + 4)

    def _place(self, field: int) -> int:
        fields = self.start - self._at("<i", self.start)
        is_listed = 4 + 2 * field < self._at("<H", fields)
        offset = self._at("<H", fields + 4 + 2 * field) if is_listed else 0
        return offset and self.start + offset

    def _at(self, form: str, place: int) -> int:
        if not 0 <= place <= len(self.content) - struct.calcsize(form):
            raise ValueError("its metadata makes no sense")
        return int(struct.unpack_from(form, self.content, place)[0])


class _IpcMessage(NamedTuple):
    offset: int
    metadata: bytes  # with its prefix
    body_size: int
    kind: int
    rows: int
    buffers: Indices  # each one's offset in the body, and its size
    is_compressed: bool

    @property
    def body(self) -> int:
        return self.offset + len(self.metadata)


class ArrowTable(TableFile):
    def __init__(self, store: Store, stored: StoredObject) -> None:
        super().__init__(store, stored)
        with store.open(stored) as file:
            self._is_stream = file.read(len(_MAGIC)) != _MAGIC
            if self._is_stream:
                messages = list(self._walk(file))
                self._opening = messages[0].metadata
                self.schema = ipc.open_stream(self._opening).schema
            else:
                self.schema = ipc.open_file(file).schema
                messages, self._opening = self._listed(file), self._schema_message(file)
        self._dictionaries = [x for x in messages if x.kind == _DICTIONARY]
        self._batches = [x for x in messages if x.kind == _BATCH]
        self.group_lengths = [batch.rows for batch in self._batches]

    def _walk(self, file: BinaryIO) -> Iterator[_IpcMessage]:
        offset = 0
        while message := self._message(file, offset):
            yield message
            offset = message.body + message.body_size

    def _schema_message(self, file: BinaryIO) -> bytes:
        """The file's own, since that numbers its dictionaries. Some writers leave it out."""
        for offset in _PADDED_MAGIC_SIZES:
            with contextlib.suppress(ValueError):
                if (message := self._message(file, offset)) and message.kind == _SCHEMA:
                    return message.metadata
        return bytes(self.schema.serialize())

    def _listed(self, file: BinaryIO) -> list[_IpcMessage]:
        end = self.stored.size - len(_MAGIC) - 4
        size = int.from_bytes(_read(file, end, 4), "little")
        footer = _FlatTable.root(_read(file, end - size, size))
        offsets = [x for field in (2, 3) for x in footer.vector(field, _BLOCK)["offset"].tolist()]
        messages = [self._message(file, offset) for offset in offsets]
        if None in messages:
            raise ValueError("its footer names a batch that is not there")
        return [message for message in messages if message]

    def _message(self, file: BinaryIO, offset: int) -> _IpcMessage | None:
        """None stands for the end marker, without which a stream may have been cut."""
        prefix = _read(file, offset, 4)
        prefix += _read(file, offset + 4, 4) if prefix == _CONTINUATION else b""
        if not (size := int.from_bytes(prefix[-4:], "little")):
            return None
        if size > _MOST_METADATA_BYTES:
            raise ValueError("its metadata makes no sense")
        content = _read(file, offset + len(prefix), size)
        root = _FlatTable.root(content)
        kind, batch, body_size = root.number(1, "B"), root.table(2), root.number(3, "<q")
        batch = batch.table(1) if batch and kind == _DICTIONARY else batch
        batch = batch if kind in (_DICTIONARY, _BATCH) else None
        buffers = batch.vector(2, np.dtype(("<i8", 2))) if batch else np.empty((0, 2), np.int64)
        rows = batch.number(0, "<q") if batch else 0
        if offset + len(prefix) + size + body_size > self.stored.size:
            raise ValueError("it ends within a batch")
        if (
            min(rows, body_size, buffers.min(initial=0)) < 0
            or (buffers[:, 1] > body_size - buffers[:, 0]).any()
        ):
            raise ValueError("its metadata makes no sense")
        is_compressed = bool(batch and batch.table(3))
        return _IpcMessage(offset, prefix + content, body_size, kind, rows, buffers, is_compressed)

    def is_packed(self) -> bool:
        return any(batch.is_compressed for batch in self._batches)

    def cells(self, file: BinaryIO, group: int, column: TableColumn) -> Iterator[CellBytes]:
        yield self._load(file, group, column, True)[0]

    def located(
        self, file: BinaryIO, group: int, column: TableColumn
    ) -> Iterator[tuple[CellBytes, Indices | None]]:
        is_text = column.cell and column.cell.form in ("str", "bytes", "image")
        reads_text = not is_text or self._batches[group].is_compressed
        cells, offsets = self._load(file, group, column, reads_text)
        if offsets is None and not reads_text:
            cells = self._load(file, group, column, True)[0]
        yield cells, offsets

    def _load(
        self, file: BinaryIO, group: int, column: TableColumn, reads_text: bool
    ) -> tuple[CellBytes, Indices | None]:
        """Make a stream of just this batch, in which the buffers that are not needed are zeros."""
        batch, field = self._batches[group], self.schema.get_field_index(column.path[0])
        opening = self._opening
        for message in self._dictionaries:  # pyarrow wants those of other columns too.
            if message.offset < batch.offset or not self._is_stream:
                self._check_sizes(file, message, message.buffers, column)
                opening += message.metadata + _read(file, message.body, message.body_size)
        options = ipc.IpcReadOptions(included_fields=[field], use_threads=False)
        body = len(opening) + len(batch.metadata)
        stream = np.frombuffer(mmap.mmap(-1, body + batch.body_size, mmap.MAP_PRIVATE), np.uint8)
        stream.data[:body] = opening + batch.metadata
        buffers = self._buffers(batch, field, reads_text)
        self._check_sizes(file, batch, buffers, column)
        for start, size in buffers.tolist():
            stream.data[body + start : body + start + size] = _read(file, batch.body + start, size)
        array = ipc.open_stream(pa.py_buffer(stream), options=options).read_next_batch().column(0)
        array.validate(full=True)
        cells = cells_of(column, array)
        start = cells.content.ctypes.data - stream.ctypes.data - body
        lies_whole = 0 <= start <= batch.body_size - len(cells.content) and not batch.is_compressed
        if not np.diff(cells.bounds).any():
            return cells, np.zeros(len(array), np.int64)
        return cells, batch.body + start + cells.bounds[:-1] if lies_whole else None

    def _buffers(self, batch: _IpcMessage, field: int, reads_text: bool) -> Indices:
        """The field's buffers, or all of them if it is not certain which those are."""
        each = [_text_buffers(member.type) for member in self.schema]
        is_certain = not any(x in str(self.schema.types) for x in ("view", "union", "run_end"))
        if not is_certain or sum(map(len, each)) != len(batch.buffers):
            return batch.buffers
        first = sum(map(len, each[:field]))
        own = batch.buffers[first : first + len(each[field])]
        return own if reads_text else own[~np.array(each[field], bool)]

    def _check_sizes(
        self, file: BinaryIO, message: _IpcMessage, buffers: Indices, column: TableColumn
    ) -> None:
        """A compressed buffer begins with its unpacked size, which pyarrow would allocate."""
        starts = buffers[buffers[:, 1] >= 8, 0].tolist() if message.is_compressed else []
        stated = (struct.unpack("<q", _read(file, message.body + x, 8))[0] for x in starts)
        self.check_size(sum(max(size, 0) for size in stated), column)


def _text_buffers(kind: Any) -> list[bool]:
    """For each of a type's buffers, whether it holds the bytes of text or of files."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    if types.is_null(kind):
        return []
    own = [number == 2 for number in range(kind.num_buffers)]
    return own + [x for n in range(kind.num_fields) for x in _text_buffers(kind.field(n).type)]


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(max(offset, 0))
    if offset < 0 or len(content := file.read(size)) < size:
        raise ValueError("it ends too early")
    return content
