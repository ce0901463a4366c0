"""Shared memory as NumPy arrays that keep their mapping alive."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

import numpy as np

from dataserver_client.common.schema import Bytes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MADV_POPULATE_WRITE = 23  # since Linux 5.14


class MappingOwner:
    """The base of an array. It lives exactly as long as any view of that array does."""

    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def tensor_over(array: Any) -> Any:
    """`torch.from_numpy`, for memory that is used again or unmapped once the array is dropped.

    `share_memory_` and a multiprocessing queue move a tensor and drop its array, although an
    earlier `numpy()` still points there. So the tensor's storage holds the array too.
    """
    tensor = sys.modules["torch"].from_numpy(array)
    tensor.untyped_storage().dataserver_array = array
    return tensor


def anonymous_file(name: str) -> int:
    """A descriptor for memory that no folder lists, so nothing is left behind after a crash."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(f"dataserver-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_shared(descriptor: int, size: int, populate: bool = False) -> Bytes:
    """Map a file, writable. Unlike Python's mmap, this keeps no descriptor open."""
    flags = mmap.MAP_SHARED | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    owner = MappingOwner(
        {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
    )
    weakref.finalize(owner, _libc.munmap, address, size).atexit = False
    return np.asarray(owner)


def populate(mapped: Bytes) -> bool:
    """Give part of a mapping its pages. If that fails, a write to it might raise SIGBUS."""
    address = mapped.ctypes.data
    slack = address % mmap.PAGESIZE
    return sys.platform == "linux" and not _libc.madvise(
        address - slack, len(mapped) + slack, _MADV_POPULATE_WRITE
    )
