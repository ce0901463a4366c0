"""Puts the suite's own files into the kernel's page cache, or takes them out."""

import contextlib
import ctypes
import heapq
import mmap
import os
from pathlib import Path

import numpy as np

_MOST_FILES = 30_000  # Linux lets a process have about 65,000 mappings.


@contextlib.contextmanager
def held(paths):
    """Locked in memory where that is allowed: some virtual machines drop idle pages in seconds."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
    libc.mlock.argtypes = libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    files = [file for path in map(Path, paths) for file in (path, *path.rglob("*"))]
    with contextlib.ExitStack() as stack:
        for file in heapq.nlargest(_MOST_FILES, filter(Path.is_file, files), os.path.getsize):
            with file.open("rb") as opened:
                size, flags = file.stat().st_size, mmap.MAP_SHARED | mmap.MAP_POPULATE
                address = libc.mmap(None, size, mmap.PROT_READ, flags, opened.fileno(), 0)
            if address != -1:
                stack.callback(libc.munmap, address, size)
                libc.mlock(address, size)
                # There the first touch of a page is slow too, for whichever contender comes first.
                content = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
                content[:: mmap.PAGESIZE].max()
        yield


def evict(file):
    with open(file, "rb") as content:
        os.fsync(content.fileno())
        os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if (share := _resident_share(file)) > 0.01:
        raise OSError(f"{share:.0%} of {file} stays in memory; put --cache on a disk")


def _resident_share(file):
    mapped = np.memmap(file, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    if mincore(mapped.ctypes.data, len(mapped), pages.ctypes.data):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return (pages & 1).mean()
