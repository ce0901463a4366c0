"""Puts the suite's own files into the kernel's page cache, or takes them out."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np


def load(path):
    with open(os.devnull, "wb") as nowhere:
        for file in filter(Path.is_file, [Path(path), *Path(path).rglob("*")]):
            with file.open("rb") as content:
                while os.sendfile(nowhere.fileno(), content.fileno(), None, 1 << 30):
                    pass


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
