"""Has a busy worker keep the memory that one batch frees, for the next.

glibc gives a batch's memory back to the system, and getting the pages again takes longer than
native transforms do.
"""

import ctypes
import threading

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_IDLE_S = 0.1


class WarmHeap:
    """Changes malloc's settings for the whole process, so it is only for workers."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._is_glibc = hasattr(self._libc, "malloc_trim")
        self._timer: threading.Timer | None = None
        self._batches = 0
        if self._is_glibc:
            self._libc.mallopt(_M_TRIM_THRESHOLD, -1)
            self._libc.mallopt(_M_MMAP_MAX, 0)

    def begin_batch(self) -> None:
        if self._timer:
            self._timer.cancel()

    def end_batch(self) -> None:
        """A worker that has to wait has time to spare, and so gives the memory back."""
        self._batches += 1
        if self._is_glibc and self._batches == 1:  # Later samples may be made in place.
            self._libc.malloc_trim(0)
        elif self._is_glibc:
            self._timer = threading.Timer(_IDLE_S, self._libc.malloc_trim, [0])
            self._timer.daemon = True
            self._timer.start()
