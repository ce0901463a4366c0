"""Finds where each value of an LMDB file lies, by walking its tree many pages at a time.

Pages are read, never mapped, and every pointer in them is checked, so a damaged file is an error
rather than a signal. Pages that hold only large values are not read at all.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dataserver import native
from dataserver.sources.index import Chunk, Strings
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.errors import DatasetError

_MAGIC = b"\xde\xc0\xef\xbe"
_MAGIC_AT_32_BIT = 12
# A page header's length, and the format version that goes with it: LMDB 0.9 and 1.0.
_VERSIONS = {16: 1, 24: 3}
_META = struct.Struct("<4sI16xI44x4xHH24xQQQQ")
_BRANCH, _LEAF, _PAGE_KIND = 1, 2, 0x6F
_ON_OWN_PAGES = 1
_NODE_HEADER = 8
_CHUNK_BYTES = 2 << 20
_MAX_DEPTH = 32


class _Meta(NamedTuple):
    magic: bytes
    version: int
    page_size: int
    flags: int
    depth: int
    entries: int
    root: int
    last_page: int
    transaction: int


class _Nodes(NamedTuple):
    """The nodes of some pages, in order."""

    content: Bytes
    page: Indices  # which of the pages each node is on
    at: Indices  # where it starts in `content`
    number: Indices  # a leaf's value size, or the low bits of a branch's child
    flags: Indices  # the high bits of a branch's child
    key_size: Indices


def has_magic(head: bytes) -> bool:
    """Whether a file that starts with `head` was written by any build of LMDB."""
    places = (*_VERSIONS, _MAGIC_AT_32_BIT)
    return any(head[at : at + 4] in (_MAGIC, _MAGIC[::-1]) for at in places)


class LmdbTree:
    """The last committed state of the main database in one file."""

    def __init__(self, fd: int, path: Path) -> None:
        self._fd, self._path = fd, path
        self._size = os.fstat(fd).st_size
        head = os.pread(fd, 256, 0)
        self._header = self._header_length(head)
        self._page_size = self._meta_in(head).page_size
        if self._page_size not in [1 << bits for bits in range(8, 17)]:
            raise self._damaged("its page size is invalid")
        self.opened_state = self.state()
        self._meta = max(map(self._meta_in, self.opened_state), key=lambda meta: meta.transaction)
        self.entries = self._meta.entries
        # A valid file may lack free pages at its end, but never part of a page.
        if self._size % self._page_size and self._size // self._page_size <= self._meta.last_page:
            raise self._truncated()

    def state(self) -> tuple[bytes, bytes]:
        """The two meta pages, read afresh. Every commit changes one."""
        length = self._header + _META.size
        return os.pread(self._fd, length, 0), os.pread(self._fd, length, self._page_size)

    def scan(self) -> Iterator[tuple[int, Chunk]]:
        """The `offsets`, `sizes` and `keys` of all entries in key order, in counted chunks."""
        if self._meta.flags & 0x7E:
            raise self._unusual("repeated keys or its own key order")
        if not 0 < self._meta.depth <= _MAX_DEPTH or self._meta.root > self._meta.last_page:
            raise self._damaged("its header is invalid")
        found = 0
        for pages in self._leaves(np.array([self._meta.root]), self._meta.depth):
            nodes = self._nodes(pages, _LEAF)
            found += len(nodes.at)
            if found > self.entries:
                break
            yield len(nodes.at), self._entries(pages, nodes)
        if found != self.entries:
            raise self._damaged(f"its pages do not hold the {self.entries:,} records it declares")

    def _leaves(self, pages: Indices, depth: int) -> Iterator[Indices]:
        step = _CHUNK_BYTES // self._page_size
        for first in range(0, len(pages), step):
            some = pages[first : first + step]
            if depth == 1:
                yield some
            else:
                nodes = self._nodes(some, _BRANCH)
                yield from self._leaves(nodes.number | nodes.flags << 32, depth - 1)

    def _read(self, pages: Indices) -> Bytes:
        self._require_pages(pages)
        size = self._page_size
        runs = np.flatnonzero(np.diff(pages, prepend=-2) != 1)
        lengths = np.diff(runs, append=len(pages))
        content = np.empty(len(pages) * size, np.uint8)
        try:
            native.gather(self._fd, pages[runs] * size, lengths * size, content, runs * size)
        except EOFError:
            raise self._truncated() from None
        return content

    def _nodes(self, pages: Indices, kind: int) -> _Nodes:
        size, header = self._page_size, self._header
        content = self._read(pages)
        words = content.view("<u2")
        flags, lower = words.reshape(len(pages), -1)[:, header // 2 - 3 : header // 2 - 1].T
        origin = header if header == 24 else 0  # LMDB 1.0 counts from the end of the header
        counts = (lower.astype(np.int64) + origin - header) // 2
        self._require(content.view("<i8")[:: size // 8] == pages)
        self._require((flags & _PAGE_KIND == kind) & (counts > 0) & (header + 2 * counts <= size))
        page = np.repeat(np.arange(len(pages)), counts)
        pointers = _ranges(np.arange(len(pages)) * (size // 2) + header // 2, counts)
        within = words[pointers].astype(np.int64) + origin
        self._require((within & 1 == 0) & (within > header) & (within <= size - _NODE_HEADER))
        at = page * size + within
        low, high, node_flags, key_size = (words[at // 2 + n].astype(np.int64) for n in range(4))
        return _Nodes(content, page, at, low | high << 16, node_flags, key_size)

    def _entries(self, pages: Indices, nodes: _Nodes) -> Chunk:
        size = self._page_size
        if (nodes.flags > _ON_OWN_PAGES).any():
            raise self._unusual("named sub-databases")
        overflows = nodes.flags == _ON_OWN_PAGES
        key_room = nodes.key_size + (nodes.key_size & 1) if self._header == 24 else nodes.key_size
        value_at = nodes.at + _NODE_HEADER + key_room
        self._require(value_at + np.where(overflows, 8, nodes.number) <= (nodes.page + 1) * size)
        offsets = value_at + (pages[nodes.page] - nodes.page) * size
        if overflows.any():
            first_pages = nodes.content[value_at[overflows, None] + np.arange(8)].view("<i8")[:, 0]
            self._require_pages(first_pages)
            offsets[overflows] = first_pages * size + self._header
            self._require_pages((offsets + nodes.number - 1)[overflows] // size)
        lengths = nodes.key_size + 1
        text = nodes.content.take(_ranges(nodes.at + _NODE_HEADER, lengths), mode="clip")
        text[np.cumsum(lengths) - 1] = 0
        sizes = nodes.number.astype(np.uint32)
        return {"offsets": offsets, "sizes": sizes, "keys": Strings(text, lengths)}

    def _header_length(self, head: bytes) -> int:
        for length, version in _VERSIONS.items():
            if head[length : length + 4] == _MAGIC:
                found = int.from_bytes(head[length + 4 : length + 8], "little")
                if found != version and len(head) >= length + 8:
                    raise self._unusual(f"format version {found}")
                return length
        if has_magic(head):
            build = "32-bit" if _MAGIC in head[:32] else "big-endian"
            raise DatasetError(
                f"{self._path} was written by a {build} LMDB, whose files other builds cannot "
                f"read; run mdb_dump on a {build} system and mdb_load on this one"
            )
        if len(head) < 32:
            raise DatasetError(
                f"the LMDB {self._path} is empty or truncated: its data file has only "
                f"{len(head)} bytes. Copy or write it again"
            )
        if head.startswith(b"version https://git-lfs"):
            raise DatasetError(f"{self._path} holds only a Git LFS pointer; run `git lfs pull`")
        raise self._damaged("it does not start as an LMDB does")

    def _meta_in(self, page: bytes) -> _Meta:
        if len(page) < self._header + _META.size:
            raise self._truncated()
        meta = _Meta(*_META.unpack_from(page, self._header))
        if meta.magic != _MAGIC or meta.last_page >> 44:
            raise self._damaged("its header is invalid")
        return meta

    def _require_pages(self, pages: Indices) -> None:
        self._require((pages >= 2) & (pages <= self._meta.last_page))
        if pages.max() >= self._size // self._page_size:
            raise self._truncated()

    def _require(self, valid: Array) -> None:
        if not valid.all():
            raise self._damaged("a page of its tree is invalid")

    def _truncated(self) -> DatasetError:
        return DatasetError(
            f"the LMDB {self._path} is truncated: its data goes on past the file's "
            f"{self._size:,} bytes. Copy or download it again"
        )

    def _damaged(self, how: str) -> DatasetError:
        return DatasetError(f"the LMDB {self._path} is damaged: {how}. Copy or write it again")

    def _unusual(self, feature: str) -> DatasetError:
        return DatasetError(
            f"the LMDB {self._path} uses {feature}, which cannot be served; "
            "copy its records to a plain LMDB"
        )


def _ranges(starts: Indices, lengths: Indices) -> Indices:
    """Return range(start, start + length) for each start and length, joined end to end."""
    ends = np.cumsum(lengths)
    ranges: Indices = np.repeat(starts - ends + lengths, lengths)
    ranges += np.arange(ends[-1])
    return ranges
