"""Tells the kernel to fetch what will be read soon. The read itself reports any error."""

import os
from contextlib import suppress

import numpy as np

from dataserver.sources.changes import opened
from dataserver_client.common.schema import Indices

_WIDEST_GAP = 4096 + 128  # neighbouring values are at most a page and its header apart
_STEP = 128 << 10  # the kernel cuts longer advice down to its read-ahead size


def will_need_ranges(fd: int, offsets: Indices, sizes: Indices) -> None:
    """Neighbouring ranges are merged, and all are announced in the order of the file."""
    if not len(offsets):
        return
    order = np.argsort(offsets)
    starts, ends = offsets[order], np.maximum.accumulate((offsets + sizes)[order])
    breaks = np.flatnonzero(starts[1:] - ends[:-1] > _WIDEST_GAP)
    firsts, lasts = np.append(0, breaks + 1), np.append(breaks, -1)
    with suppress(OSError):
        for start, end in zip(starts[firsts].tolist(), ends[lasts].tolist(), strict=True):
            _will_need(fd, start, end)


def will_need_file(path: bytes, size: int) -> None:
    with suppress(OSError), opened(path) as fd:
        _will_need(fd, 0, size)


def _will_need(fd: int, start: int, end: int) -> None:
    if hasattr(os, "posix_fadvise"):
        for at in range(start, end, _STEP):
            os.posix_fadvise(fd, at, min(end - at, _STEP), os.POSIX_FADV_WILLNEED)
