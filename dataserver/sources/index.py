"""Columns that describe a database's entries, kept in the cache folder between runs.

A file holds the columns, a CRC of each block of them, a JSON description, and a footer with the
description's length and CRC. No byte is used before its CRC is checked: a small file is read and
checked whole, and a large one is mapped and checked block by block as it comes into use.
"""

import hashlib
import io
import json
import logging
import mmap
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from dataserver.sources.base import LARGEST_FETCH, Progress, Source, evenly_spaced
from dataserver.sources.scratch import Scratch
from dataserver_client.common.folders import cache_folder
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.errors import DataChangedError

log = logging.getLogger("dataserver")

READ_WHOLE_BYTES = 8 << 20
_HASHED_BYTES = 32 << 20
_HASHED_ENTRIES = 1024
_VERSION = 1
_BLOCK_BITS = 14
_BLOCK = 1 << _BLOCK_BITS
_FOOTER = struct.Struct("<QI")


class Strings:
    """Byte strings end to end in `text`, each followed by a NUL that `lengths` counts."""

    def __init__(self, text: Bytes, lengths: Indices) -> None:
        self.text = text
        self.lengths = lengths

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> "Strings":
        lengths = np.fromiter(map(len, strings), np.int64, len(strings)) + 1
        return cls(np.frombuffer(b"\0".join([*strings, b""]), np.uint8), lengths)


# Some rows of some columns. Each column's rows are joined in the order that they come.
Chunk: TypeAlias = Mapping[str, Array | Strings]
Metadata: TypeAlias = dict[str, Any]


class Index:
    """Read-only columns, and `metadata` of plain data. Thread-safe.

    Damage found in use discards the file and raises DataChangedError.
    """

    def __init__(
        self, content: Bytes, columns: Mapping[str, Sequence[Any]], metadata: Metadata
    ) -> None:
        self.metadata = metadata
        self.discarded = False
        self.file: Path | None = None
        self._content = content
        self._first = {name: first for name, (first, _, _) in columns.items()}
        self._columns = {
            name: np.frombuffer(content, dtype, count, first)
            for name, (first, count, dtype) in columns.items()
        }
        self._crcs = self._columns.pop("crcs")
        self._unchecked = np.ones(len(self._crcs), bool)
        self._all_checked = False

    def count(self, column: str) -> int:
        return len(self._columns[column])

    def take(self, column: str, rows: Indices) -> Array:
        values = self._columns[column]
        taken = values.take(rows)
        if not self._all_checked:
            self._check((self._first[column] + rows * values.itemsize) >> _BLOCK_BITS)
        return taken

    def whole(self, column: str) -> Array:
        values, first = self._columns[column], self._first[column]
        self._check(np.arange(first >> _BLOCK_BITS, -(-(first + values.nbytes) // _BLOCK)))
        return values

    def blocks(self, column: str) -> Iterator[Array]:
        """Yield a whole column in parts, without keeping a mapped file's pages in memory."""
        values = self.whole(column)
        mapping = getattr(self._content.base, "obj", None)
        step = READ_WHOLE_BYTES // values.itemsize
        for first in range(0, len(values), step):
            yield values[first : first + step]
            if isinstance(mapping, mmap.mmap):
                mapping.madvise(mmap.MADV_DONTNEED)

    def locate(self, column: str, rows: Indices) -> tuple[Bytes, Indices, Indices]:
        """Return a string column's text, and the offsets of these rows' starts and NULs in it."""
        starts = self.take(column + ".bounds", rows)
        stops = self.take(column + ".bounds", rows + 1) - 1
        self._check_spans(column, starts, stops)
        return self._columns[column], starts, stops

    def strings(self, column: str, rows: Indices) -> list[bytes]:
        return self.slices(column, *self.locate(column, rows)[1:])

    def words(self, column: str, starts: Indices) -> Indices:
        """Return the int64 at each of these offsets in a column of bytes."""
        content = self._columns[column]
        self._check_spans(column, starts, starts + 7)
        words: Indices = np.ndarray((len(content) - 7,), "<i8", content, 0, (1,))[starts]
        return words

    def slices(self, column: str, starts: Indices, stops: Indices) -> list[bytes]:
        self._check_spans(column, starts, stops)
        view = self._columns[column].data
        return [bytes(view[a:b]) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]

    def discard(self) -> None:
        """Remove the file, so that the next opening builds a new index."""
        self.discarded = True
        if self.file is not None:
            with suppress(OSError):
                self.file.unlink()
            self.file = None

    def check_all(self) -> None:
        self._check(np.arange(len(self._crcs)))

    def trust(self) -> None:
        """Skip the checks, for content that has only just been written."""
        self._all_checked = True

    def _check_spans(self, column: str, starts: Indices, lasts: Indices) -> None:
        if not self._all_checked:
            for step in range(0, int((lasts - starts).max(initial=0)) + _BLOCK, _BLOCK):
                self._check((self._first[column] + np.minimum(starts + step, lasts)) >> _BLOCK_BITS)

    def _check(self, blocks: Indices) -> None:
        if self._all_checked:
            return
        pending = set(blocks[self._unchecked[blocks]].tolist())
        for block in pending:
            content = self._content[block * _BLOCK : (block + 1) * _BLOCK]
            if zlib.crc32(content.data) != self._crcs[block]:
                self.discard()
                raise DataChangedError(
                    f"an index in {cache_folder()} was damaged and has been removed; "
                    "open the dataset again to rebuild it"
                )
            self._unchecked[block] = False
        if pending:
            self._all_checked = not self._unchecked.any()


class IndexedSource(Source):
    """A source whose index has at least the columns `sizes` and `keys`."""

    path: Path
    index: Index

    def __len__(self) -> int:
        return self.index.count("sizes")

    def sizes(self, entries: Indices) -> Indices:
        return self.index.take("sizes", entries).astype(np.int64, copy=False)

    def keys(self, entries: Indices) -> list[bytes]:
        return self.index.strings("keys", entries)

    def sample(self, count: int) -> Indices:
        """Return evenly spaced entries, with the smallest and the largest."""
        chosen = {*evenly_spaced(len(self), count).tolist(), *self.index.metadata["extremes"]}
        return np.array(sorted(chosen), np.int64)

    def _adopt(self, index: Index) -> None:
        self.index = index
        self.fingerprint = index.metadata["fingerprint"]

    def _build(
        self,
        name: Sequence[object],
        stamp: object,
        scan: Callable[[], Iterable[Chunk]],
        progress: Progress,
    ) -> Index:
        def annotate(index: Index) -> Metadata:
            self.index = index
            return self._metadata(progress)

        return build_index(name, stamp, scan, annotate)

    def _metadata(self, progress: Progress) -> Metadata:
        sizes = self.index.whole("sizes")
        total = int(sizes.sum(dtype=np.int64))
        digest = hashlib.sha256(sizes.data)
        digest.update(self._identity())
        count = len(self)
        if total > _HASHED_BYTES:
            count = min(max(_HASHED_BYTES * count // total, 2), _HASHED_ENTRIES)
        hashed = evenly_spaced(len(self), count)
        hashed = hashed[sizes[hashed] <= LARGEST_FETCH]  # A larger one counts only by its size.
        for first in range(0, len(hashed), _HASHED_ENTRIES):
            progress("fingerprinting", first, len(hashed))
            entries = hashed[first : first + _HASHED_ENTRIES]
            lengths = self.sizes(entries)
            content = np.empty(lengths.sum(), np.uint8)
            self.read(entries, content, np.cumsum(lengths) - lengths)
            digest.update(content.data)
        return {
            "fingerprint": digest.hexdigest()[:32],
            "bytes": total,
            "extremes": [int(sizes.argmin()), int(sizes.argmax())],
        }

    def _identity(self) -> bytes:
        """What the fingerprint covers besides sizes and content."""
        return hashlib.sha256(self.index.whole("keys").data).digest()


def load_index(name: Sequence[object], stamp: object) -> Index | None:
    """Load the index that was saved under `name`, if it is valid and has an equal `stamp`."""
    path = _file_for(name)
    try:
        with path.open("rb") as file:
            modified = os.fstat(file.fileno()).st_mtime
            content = _content_of(file)
        length, crc = _FOOTER.unpack(content[-_FOOTER.size :].tobytes())
        text = content[-_FOOTER.size - length : -_FOOTER.size].data
        if zlib.crc32(text) != crc:
            return None
        saved = json.loads(bytes(text))
        # Writing to the file moves its time, which shows most damage without reading it all.
        if (saved["stamp"], saved["sealed"]) != (repr(stamp), modified):
            return None
        index = Index(content, saved["columns"], saved["notes"])
        if len(content) <= READ_WHOLE_BYTES:
            index.check_all()
    except (OSError, ValueError, struct.error, DataChangedError):
        return None
    index.file = path
    return index


def build_index(
    name: Sequence[object],
    stamp: object,
    scan: Callable[[], Iterable[Chunk]],
    annotate: Callable[[Index], Metadata],
) -> Index:
    """Index what `scan` yields, in bounded memory, and save it in one atomic step.

    `annotate` sees the finished columns and returns the notes to keep with them. If the cache
    folder cannot be written, the index is held in memory instead.
    """
    path = _file_for(name)
    try:
        with ExitStack() as stack:
            with _writing_cache():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                folder = stack.enter_context(Scratch(path.parent))

            def new_file(name: str) -> IO[bytes]:
                file = (folder / name).open("w+b")
                stack.callback(_close_quietly, file)
                return file

            index, file, columns = _assemble(scan(), new_file)
            index.metadata = annotate(index)
            mtime = int(time.time()) // 2 * 2 - 2  # in the past, and exact on any file system
            saved = {"stamp": repr(stamp), "sealed": mtime, "columns": columns}
            text = json.dumps(saved | {"notes": index.metadata}).encode()
            with _writing_cache():
                file.seek(0, os.SEEK_END)
                file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))
                file.flush()
                os.utime(file.name, (mtime, mtime))
                os.replace(file.name, path)
            index.file = path
            return index
    except _CacheError as error:
        log.warning(
            "cannot keep an index in %s (%s), so it will be built at every start; "
            "set DATASERVER_CACHE_DIR to a writable folder",
            path.parent,
            error,
        )
    index, _, _ = _assemble(scan(), lambda name: io.BytesIO())
    index.metadata = annotate(index)
    return index


class _CacheError(Exception):
    """An OSError that came from the cache folder rather than from the database."""


@contextmanager
def _writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _CacheError(error.strerror) from error


def _close_quietly(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing retries a write that has failed already
        file.close()


def _file_for(name: Sequence[object]) -> Path:
    digest = hashlib.sha256(ascii([str(part) for part in name]).encode()).hexdigest()
    return cache_folder() / f"{digest[:32]}.index{_VERSION}"


def _content_of(file: IO[bytes]) -> Bytes:
    if file.seek(0, os.SEEK_END) <= READ_WHOLE_BYTES or isinstance(file, io.BytesIO):
        file.seek(0)
        return np.frombuffer(file.read(), np.uint8)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)


def _plain_columns(chunks: Iterable[Chunk]) -> Iterator[tuple[str, Array]]:
    """Turn each column of strings into its text and the bounds between them."""
    written: dict[str, int] = {}
    for chunk in chunks:
        for name, values in chunk.items():
            if not isinstance(values, Strings):
                yield name, values
                continue
            if name not in written:
                yield name + ".bounds", np.zeros(1, np.int64)
            before = written.get(name, 0)
            yield name + ".bounds", before + np.cumsum(values.lengths, dtype=np.int64)
            yield name, values.text
            written[name] = before + len(values.text)


def _assemble(
    chunks: Iterable[Chunk], new_file: Callable[[str], IO[bytes]]
) -> tuple[Index, IO[bytes], dict[str, tuple[int, int, str]]]:
    """Spool each column to a file of its own, then join them, each starting a block."""
    spools: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}
    for name, values in _plain_columns(chunks):
        with _writing_cache():
            if name not in spools:
                spools[name] = new_file(name), values.dtype
            spool, dtype = spools[name]
            spool.write(np.ascontiguousarray(values, dtype).data)
    with _writing_cache():
        file = new_file("index")
        columns, crcs = {}, []
        for name, (spool, dtype) in spools.items():
            columns[name] = file.tell(), spool.tell() // dtype.itemsize, dtype.str
            spool.seek(0)
            while block := spool.read(_BLOCK):
                block = block.ljust(_BLOCK, b"\0")
                crcs.append(zlib.crc32(block))
                file.write(block)
            spool.truncate(0)
        columns["crcs"] = file.tell(), len(crcs), "<u4"
        file.write(np.array(crcs, "<u4").data)
        file.flush()
        index = Index(_content_of(file), columns, {})
    index.trust()
    return index, file, columns
