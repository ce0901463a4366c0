"""Files that are compressed as a whole."""

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from dataserver_client.errors import DatasetError

_PIECE_BYTES = 1 << 20
_DAMAGE = (zlib.error, lzma.LZMAError, OSError, EOFError)


def _decompressor(head: bytes) -> Callable[[], Any] | None:
    is_zlib = head[:1] == b"\x78" and int.from_bytes(head[:2]) % 31 == 0
    if head.startswith(b"\x1f\x8b\x08") or is_zlib:
        return lambda: zlib.decompressobj(32 + zlib.MAX_WBITS)
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.BZ2Decompressor
    return lzma.LZMADecompressor if head.startswith(b"\xfd7zXZ\0") else None


def is_compressed(head: bytes) -> bool:
    """Whether a file starts as gzip, zlib, bzip2 or xz does."""
    return _decompressor(head) is not None


def decompressed(file: BinaryIO, name: str) -> Iterator[bytes]:
    """Yield a file's content in pieces of a bounded size. It may hold several streams."""
    file.seek(0)
    pending = file.read(_PIECE_BYTES)
    new = _decompressor(pending)
    if new is None:
        raise DatasetError(f"{name} is not compressed with gzip, zlib, bzip2 or xz")
    while pending:
        stream = new()
        while not stream.eof:
            try:
                piece = stream.decompress(pending, _PIECE_BYTES)
            except _DAMAGE as error:
                raise DatasetError(f"{name} is damaged ({error}); fetch it again") from None
            yield piece
            pending = getattr(stream, "unconsumed_tail", b"")
            starved = not (piece or pending or stream.eof)
            if starved and not (pending := file.read(_PIECE_BYTES)):
                raise DatasetError(f"{name} is cut short; fetch it again")
        pending = stream.unused_data.lstrip(b"\0")  # Tape archives are padded with zeros.
        while not pending and (more := file.read(_PIECE_BYTES)):
            pending = more.lstrip(b"\0")


def decompressed_head(file: BinaryIO, size: int) -> bytes:
    """The first bytes of a compressed file's content, or as many as come before any damage."""
    head = b""
    try:
        for piece in decompressed(file, ""):
            if len(head := head + piece) >= size:
                break
    except DatasetError:
        pass
    return head[:size]
