"""Lists the regular files of a tar. It is much faster than `tarfile`, and notices truncation."""

import os
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from dataserver.sources.base import evenly_spaced
from dataserver.sources.scanner import Shard
from dataserver.sources.store import Ranges
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DatasetError

BLOCK = 512
_EMPTY = bytes(BLOCK)
_FILES = frozenset(b"0\x007")
_WITHOUT_DATA = frozenset(b"123456")
_PAX, _LONG_NAME, _SPARSE, _HARD_LINK, _LINK, _FOLDER = b"xLS125"
_MOST_EXTENSION_BYTES = 1 << 20
# Among small members it is quicker to read everything than to seek to each header.
_SMALL_MEMBER, _SHORT_READ, _LONG_READ = 16 << 10, 8 << 10, 1 << 20
_CHECKED_AT_ONCE = 4096
_CHECKED_SIDE_ENTRIES = 16


class TarMembers(NamedTuple):
    names: list[bytes]
    offsets: Indices  # of their data
    sizes: Indices
    links: int = 0  # Links are only counted, since they may lead anywhere.
    folders: Sequence[bytes] = ()


def is_tar(head: bytes) -> bool:
    return len(head) >= BLOCK and _are_sound(np.frombuffer(head, np.uint8, BLOCK)[None])


def _are_sound(headers: Bytes) -> bool:
    """Whether every header's checksum is right. Some old writers sum signed bytes."""
    stated = np.zeros(len(headers), np.int64)
    for digit in headers[:, 148:156].T - np.uint8(ord("0")):
        stated = np.where(digit < 8, stated * 8 + digit, stated)

    def sums(values: Bytes) -> Indices:
        others: Indices = values.sum(1, np.int32) - values[:, 148:156].sum(1, np.int32)
        return others + 8 * ord(" ")

    sound = sums(headers) == stated
    return bool(sound.all() or (sound | (sums(headers.view(np.int8)) == stated)).all())


def _size(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def walk_tar(file: BinaryIO, name: str) -> TarMembers:
    length = file.seek(0, os.SEEK_END)
    names: list[bytes] = []
    headers: list[bytes] = []
    folders: list[bytes] = []
    offsets, sizes = array("q"), array("q")
    window, start, end, at, links, small = b"", 0, 0, 0, 0, 0
    next_name: bytes | None = None
    next_size: int | None = None

    def damaged() -> DatasetError:
        if not at and not headers:
            return DatasetError(f"{name} is not a tar file; leave it out, or fetch it again")
        return DatasetError(f"{name} has a damaged header at or before byte {at:,}; fetch it again")

    def check() -> None:
        if not _are_sound(np.frombuffer(b"".join(headers), np.uint8).reshape(-1, BLOCK)):
            raise damaged()
        headers.clear()

    while True:
        if at + BLOCK > end:
            if len(headers) > _CHECKED_AT_ONCE:
                check()
            if at + BLOCK > length:
                check()
                raise DatasetError(
                    f"{name} is cut short: it has {length:,} bytes, and no end marker after "
                    f"{len(names):,} files. Fetch it again"
                )
            file.seek(at)
            window = file.read(_LONG_READ if small > 8 else _SHORT_READ)
            start, end = at, at + len(window)
            if len(window) < BLOCK:
                raise damaged()
            if small > 8 and next_name is None and next_size is None:
                run, passed = _plain_run(window)
                names += run.names
                offsets.frombytes((run.offsets + at).tobytes())
                sizes.frombytes(run.sizes.tobytes())
                at += passed
        header = window[at - start : at - start + BLOCK]
        if header == _EMPTY:
            check()
            if (following := _after_padding(file, at)) is None:
                offsets_and_sizes = np.array(offsets, np.int64), np.array(sizes, np.int64)
                return TarMembers(names, *offsets_and_sizes, links, folders)
            # Tars may be joined end to end, but one empty block is no end marker.
            if following - at < 2 * BLOCK:
                raise damaged()
            at = following
            continue
        try:
            size = int(header[124:135], 8) if header[135] <= 32 else _size(header[124:136])
        except ValueError:
            try:
                size = _size(header[124:136])
            except ValueError:
                raise damaged() from None
        if not 0 <= size < 1 << 62:
            raise damaged()
        headers.append(header)
        kind, at = header[156], at + BLOCK
        if kind in _FILES:
            if next_size is not None:
                size = next_size
            names.append(next_name or _name(header))
            offsets.append(at)
            sizes.append(min(size, length))
            next_name = next_size = None
        elif kind in (_PAX, _LONG_NAME):
            if size > _MOST_EXTENSION_BYTES:
                raise damaged()
            if at + size <= end:
                text = window[at - start : at - start + size]
            else:
                file.seek(at)
                text = file.read(size)
            if kind == _LONG_NAME:
                next_name = text.partition(b"\0")[0]
            elif len(text) == size and (b"path=" in text or b"size=" in text):
                try:
                    values = _pax_values(text)
                    next_size = int(values[b"size"]) if b"size" in values else None
                except ValueError:
                    raise damaged() from None
                if next_size is not None and next_size < 0:
                    raise damaged()
                if any(key.startswith(b"GNU.sparse.") for key in values):
                    raise _sparse(name)
                next_name = values.get(b"path", next_name)
        elif kind == _SPARSE:
            check()
            raise _sparse(name)
        elif kind in _WITHOUT_DATA:
            if kind == _FOLDER:
                folders.append((next_name or _name(header)) + b"/")
            links += kind in (_HARD_LINK, _LINK)
            size, next_name, next_size = 0, None, None
        small = small + 1 if size < _SMALL_MEMBER else 0
        at += size + -size % BLOCK


def _plain_run(window: bytes) -> tuple[TarMembers, int]:
    """Parse the ordinary members at the start of a window all at once, and return their end.

    The run ends at a header inside the window, before any member that needs the slower parser.
    """
    blocks = np.frombuffer(window, np.uint8, len(window) // BLOCK * BLOCK).reshape(-1, BLOCK)
    places = np.flatnonzero((blocks[:, 257] == ord("u")) & (blocks[:, 258] == ord("s")))
    headers = blocks[places[:-1]]
    digits = headers[:, 124:135] - np.uint8(ord("0"))
    sizes = digits @ 8 ** np.arange(10, -1, -1)
    filled = headers[:, :100] != 0
    files = (headers[:, 156] == ord("0")) & (headers[:, 345] == 0)
    files &= (filled[:, 1:] <= filled[:, :-1]).all(1)
    # WebDataset's writer puts a pax header with only a time before every file.
    line = blocks[places[:-1] + 1, :9].astype(np.int64)
    times = (headers[:, 156] == _PAX) & (line[:, 2:] == list(b" mtime=")).all(1)
    times &= (line[:, :2] - ord("0")) @ [10, 1] == sizes
    plain = (files | times) & (digits < 8).all(1) & (headers[:, 135] <= ord(" "))
    plain &= places[:-1] + 1 - (-sizes // BLOCK) == places[1:]
    count = int(np.append(plain, False).argmin())
    if not count or places[0] or not _are_sound(headers[:count]):
        return TarMembers([], places[:0], sizes[:0]), 0
    rows = np.flatnonzero(files[:count])
    names = headers[rows, :100].view("S100")[:, 0].tolist()
    return TarMembers(names, (places[rows] + 1) * BLOCK, sizes[rows]), int(places[count]) * BLOCK


def _sparse(name: str) -> DatasetError:
    return DatasetError(f"{name} holds sparse files; make it again without `tar --sparse`")


def _after_padding(file: BinaryIO, at: int) -> int | None:
    """Where the next block that is not empty starts, if there is one."""
    file.seek(at)
    while piece := file.read(64 << 10):
        if rest := piece.lstrip(b"\0"):
            return at + (len(piece) - len(rest)) // BLOCK * BLOCK
        at += len(piece)
    return None


def _pax_values(text: bytes) -> dict[bytes, bytes]:
    values, at = {}, 0
    while at < len(text) and text[at]:
        space = text.index(b" ", at)
        end = at + int(text[at:space])
        if end <= space:
            raise ValueError("a line has no length")
        key, _, value = text[space + 1 : end - 1].partition(b"=")
        values[key], at = value, end
    return values


def listed_members(shard: Shard) -> TarMembers | None:
    """Return the members from DALI's index beside the shard, if a sample of them is correct."""
    text = shard.side_file(shard.name.removesuffix(".tar") + ".idx", shard.name + ".idx")
    if not text or not text.startswith(b"v1.2 "):
        return None
    with suppress(ValueError, OverflowError):
        title, *lines = text.splitlines()
        words = b" ".join(lines).split()
        offsets, sizes = (np.array(list(map(int, words[n::4])), np.int64) for n in (1, 2))
        members = TarMembers(words[3::4], offsets, sizes)
        if words and len(words) % 4 == 0 and int(title[5:]) == len(lines):
            return members if _agrees(shard, members) else None
    return None


def _agrees(shard: Shard, members: TarMembers) -> bool:
    names, offsets, sizes = members[:3]
    ends = offsets + sizes + -sizes % BLOCK
    # A wider gap than a header with its pax header may hide a file that the index lacks.
    gaps = offsets - np.append(0, ends[:-1])
    if sizes.min() < 0 or not np.isin(gaps, (BLOCK, 3 * BLOCK)).all():
        return False
    if ends[-1] + BLOCK > shard.stored.size:
        return False
    some = evenly_spaced(len(names), _CHECKED_SIDE_ENTRIES)
    places = np.concatenate([offsets[some] - BLOCK, offsets[some] - gaps[some], ends[-1:]])
    blocks, zeros = np.empty((len(places), BLOCK), np.uint8), np.zeros_like(places)
    ranges = Ranges([shard.stored], zeros, places, zeros + BLOCK)
    shard.store.read(ranges, blocks.reshape(-1), np.arange(len(places)) * BLOCK)
    if blocks[-1].any() or not _are_sound(blocks[:-1]):
        return False
    for row, member in enumerate(some.tolist()):
        header, first = blocks[row].tobytes(), blocks[len(some) + row]
        if _size(header[124:136]) != sizes[member] or (gaps[member] > BLOCK) != (
            first[156] == _PAX
        ):
            return False
        if _name(header) != names[member]:
            return False
    return True
