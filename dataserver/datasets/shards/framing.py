"""Steps through a file of records that each start with their length."""

import os
from typing import BinaryIO

from dataserver_client.errors import DatasetError

# Among small records it is quicker to read everything than to seek to each header.
_SMALL_STEP, _SHORT_READ, _LONG_READ = 16 << 10, 4 << 10, 1 << 20


class HeaderReader:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self.length = file.seek(0, os.SEEK_END)
        self._file, self._name = file, name
        self._window, self._start, self._last = b"", 0, 0

    def read(self, at: int, size: int) -> bytes:
        """`at` must not go backwards."""
        if at + size > self._start + len(self._window):
            self.require(at + size)
            self._file.seek(at)
            wanted = _LONG_READ if 0 < at - self._last < _SMALL_STEP else _SHORT_READ
            self._window, self._start = self._file.read(max(wanted, size)), at
            if len(self._window) < size:
                raise self.damaged(at)
        self._last = at
        return self._window[at - self._start : at - self._start + size]

    def require(self, end: int) -> None:
        if end > self.length:
            raise DatasetError(
                f"{self._name} is cut short: it has {self.length:,} bytes, and its last record "
                f"needs {end:,}. Fetch it again"
            )

    def damaged(self, at: int) -> DatasetError:
        return DatasetError(f"{self._name} has no valid record at byte {at:,}; fetch it again")
