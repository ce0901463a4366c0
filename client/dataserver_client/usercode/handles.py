"""Pickles files, databases, locks and generators as calls that reopen them in a worker."""

import importlib
import io
import mmap
import os
import random
import sys
import threading
from typing import Any

import numpy as np

from dataserver_client.usercode import lmdb_handles, shared_memory
from dataserver_client.usercode.modules import attributes_of
from dataserver_client.usercode.open_files import (
    CheckedPath,
    reduce_file,
    refuse_descriptors,
)

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedRandom, io.FileIO)


class Reducers:
    """Chooses how to pickle each handle, or returns NotImplemented for an ordinary object.

    It imports no library, since a library is already loaded if one of its objects exists.
    """

    def __init__(self) -> None:
        self.shared = shared_memory.SharedMemoryReducer()
        self._lmdb = lmdb_handles.LmdbReducer()
        self._torch = sys.modules.get("torch")
        self._h5py = sys.modules.get("h5py")

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if (reduced := self.shared(item)) is not NotImplemented:
            return reduced
        if item is vars(random)["_inst"]:  # `from random import choice` binds this generator
            return getattr, (random, "_inst")
        if kind.__name__ == "RandomState" and item is vars(np.random.mtrand)["_rand"]:
            return getattr, (np.random.mtrand, "_rand")
        if self._torch and item is self._torch.default_generator:
            return getattr, (self._torch, "default_generator")
        if kind is np.memmap:
            return _reduce_memmap(item)
        if kind in _LOCKS:
            return _LOCKS[kind], ()
        if kind in _FILES:
            return reduce_file(item)
        if self._torch and kind is self._torch.Tensor:
            return _reduce_tensor(item)
        if self._h5py and issubclass(kind, self._h5py.Group | self._h5py.Dataset):
            return self._reduce_hdf5(item)
        if hasattr(kind, "__getitem__"):
            refuse_descriptors(attributes_of(item))
        return self._lmdb(item)

    def _reduce_hdf5(self, item: Any) -> Any:
        if not item:
            return _CLOSED
        file = item.file
        has_descriptor = file.driver == "sec2"
        if not (has_descriptor or os.path.isfile(file.filename)) or item.name is None:
            raise ValueError(f"{item!r} is not in a file that can be opened again")
        if file.mode != "r":
            file.flush()
        name = None if isinstance(item, type(file)) else item.name
        path = CheckedPath(file.filename, file.id.get_vfd_handle() if has_descriptor else None)
        return _hdf5, (path, name, "hdf5plugin" in sys.modules)


def _nothing() -> None:
    return None


_CLOSED = (_nothing, ())


def _hdf5(path: str, name: str | None, plugins: bool) -> Any:
    import h5py

    if plugins:
        importlib.import_module("hdf5plugin")
    try:
        file = h5py.File(path, "r")
    except OSError:  # the trainer has it open for writing
        file = h5py.File(path, "r", locking=False)
    return file if name is None else file[name]


def _reduce_tensor(tensor: Any) -> Any:
    """Pickle a tensor as an array that workers share. torch would copy a view's whole storage."""
    if tensor.requires_grad or vars(tensor):
        return NotImplemented
    try:
        return _tensor, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # it is on a device, sparse, or of a dtype NumPy lacks
        return NotImplemented


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _reduce_memmap(array: Any) -> Any:
    """Pickle a memmap by its path if /proc cannot find it. NumPy would copy the whole file."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole.base, mmap.mmap) or whole.mode == "c" or not array.size:
        return NotImplemented
    if not whole.filename or not os.path.isfile(whole.filename):
        return NotImplemented
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    mode = "r" if whole.mode == "r" else "c"
    return _mapped, (
        CheckedPath(whole.filename),
        mode,
        array.shape,
        array.dtype,
        offset,
        array.strides,
    )


def _mapped(path: str, mode: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode), offset, strides)
