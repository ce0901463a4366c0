"""Lets a library read a record's bytes as a file."""

import io
from typing import Any


class BufferFile(io.RawIOBase):
    """Reads a buffer in place, where BytesIO would copy the whole of it first."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._place = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Returns -1 for a place before the start, which is how FFmpeg wants to be told."""
        place = offset
        if whence in (io.SEEK_CUR, io.SEEK_END):
            place += self._place if whence == io.SEEK_CUR else len(self._data)
        if place < 0:
            return -1
        self._place = place
        return place

    def tell(self) -> int:
        return self._place

    def read(self, size: int = -1) -> bytes:
        part = self._data[self._place : None if size < 0 else self._place + size].tobytes()
        self._place += len(part)
        return part

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        part = self._data[self._place : self._place + len(target)]
        target[: len(part)] = part
        self._place += len(part)
        return len(part)
