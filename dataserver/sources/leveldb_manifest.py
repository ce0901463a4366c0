"""Reads which tables make up a LevelDB, without opening it."""

import struct
from collections.abc import Iterator

from dataserver.sources.varint import read_varint

_BLOCK = 32768
_FRAGMENT = struct.Struct("<4xHB")
_WHOLE, _LAST = 1, 4
_DELETED_TABLE, _NEW_TABLE = 6, 7
# What follows each tag of an edit: n is a number, s a string.
_OPERANDS = {1: "s", 2: "n", 3: "n", 4: "n", 5: "ns", 6: "nn", 7: "nnnss", 9: "n"}


def live_tables(manifest: bytes) -> dict[int, int]:
    """The size of each table in use, by its number. Raises ValueError for a damaged manifest."""
    tables: dict[tuple[int, int], int] = {}
    for edit in _edits(manifest):
        at = 0
        while at < len(edit):
            tag, at = read_varint(edit, at)
            if tag not in _OPERANDS:
                raise ValueError(f"unknown tag {tag}")
            numbers = []
            for operand in _OPERANDS[tag]:
                number, at = read_varint(edit, at)
                numbers.append(number)
                at += number if operand == "s" else 0
            if tag == _NEW_TABLE:
                tables[numbers[0], numbers[1]] = numbers[2]
            elif tag == _DELETED_TABLE:
                tables.pop((numbers[0], numbers[1]), None)
    return {number: size for (_, number), size in tables.items()}


def _edits(manifest: bytes) -> Iterator[bytes]:
    edit = b""
    for first in range(0, len(manifest), _BLOCK):
        block, at = manifest[first : first + _BLOCK], 0
        while at + _FRAGMENT.size <= len(block):
            length, kind = _FRAGMENT.unpack_from(block, at)
            at += _FRAGMENT.size + length
            if not kind or at > len(block):  # padding, or a write that never finished
                break
            edit += block[at - length : at]
            if kind in (_WHOLE, _LAST):
                yield edit
                edit = b""
