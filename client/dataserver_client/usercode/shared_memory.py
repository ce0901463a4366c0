"""Pickles a view of shared memory as a way to map the same memory, since a copy would go stale."""

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.schema import Array, Bytes
from dataserver_client.common.shm import map_shared
from dataserver_client.usercode.open_files import FileLocation, locate, locate_path

_C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union)
_ANONYMOUS = (
    "it is anonymous shared memory, which only a forked process can see; use "
    "multiprocessing.shared_memory or a tensor's share_memory_()"
)


class SharedError(ValueError):
    """The object is shared with other processes, so a copy cannot replace it."""


class MemoryMapping(NamedTuple):
    start: int
    end: int
    offset: int
    inode: int
    path: str
    writable: bool


class SharedMemoryReducer:
    """Pickles arrays, tensors and proxies that are shared, or raises a SharedError."""

    def __init__(self) -> None:
        self.held: list[object] = []  # the trainer must keep these, or their memory is reused
        self._torch = sys.modules.get("torch")
        self._locate = functools.cache(self._locate_uncached)

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if issubclass(kind, np.ndarray):
            return self._reduce_array(item)
        if kind is memoryview and item.nbytes:
            array = np.asarray(item)
            return (memoryview, (array,)) if self._find(array.ctypes.data) else NotImplemented
        if kind is mmap.mmap and not item.closed:
            if self._find(np.frombuffer(item, np.uint8).ctypes.data):
                raise SharedError("it is a shared mmap; keep a NumPy view of a named one instead")
        elif issubclass(kind, _C_DATA) and self._find(ctypes.addressof(item)):
            self.held.append(item)
            return _c_data, (_c_type(kind), np.frombuffer(item, np.uint8))
        elif self._torch and issubclass(kind, self._torch.Tensor):
            return self._reduce_pinned(item)
        elif self._torch and kind in (self._torch.TypedStorage, self._torch.UntypedStorage):
            return self._reduce_storage(item)
        elif "multiprocessing" in sys.modules:
            self._check_multiprocessing(item)
        return NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        if array.base is None or not array.size:
            return NotImplemented
        plain = type(array) in (np.ndarray, np.memmap)
        read_only = plain and not array.flags.writeable
        if not (mapping := self._find(address := array.ctypes.data, read_only)):
            return NotImplemented
        if not plain:
            raise SharedError(f"it is a {type(array).__name__} in shared memory; use a plain array")
        if not (location := self._locate(mapping)):
            if mapping.writable:
                raise SharedError(_ANONYMOUS)
            return NotImplemented
        self.held.append(array)
        layout = array.shape, array.dtype, mapping.offset + address - mapping.start, array.strides
        return _array, (location, *layout, array.flags.writeable)

    def _reduce_pinned(self, tensor: Any) -> Any:
        """CUDA's pinned memory is listed as shared, though no other process has it."""
        if self._torch and self._torch.cuda.is_initialized() and tensor.is_pinned():
            return tensor.clone().__reduce_ex__(5)
        if not self._mappings and tensor.device.type == "cpu" and tensor.is_shared():
            raise SharedError("it is shared memory, which this system gives no way to find")
        return NotImplemented

    def _reduce_storage(self, storage: Any) -> Any:
        """Pickle the shared storage of a tensor that NumPy cannot convert."""
        untyped = getattr(storage, "_untyped_storage", storage)
        if not self._torch or untyped.device.type != "cpu" or not self._find(untyped.data_ptr()):
            return NotImplemented
        content = self._torch.empty(0, dtype=self._torch.uint8).set_(untyped).numpy()
        return _storage, (content, None if untyped is storage else storage.dtype)

    def _check_multiprocessing(self, item: Any) -> None:
        bases = {kind.__name__ for kind in type(item).__mro__ if _is_multiprocessing(kind)}
        if "SynchronizedBase" in bases:
            raise SharedError(
                "it is a multiprocessing Value or Array, whose lock only a forked process can "
                "share; make it with lock=False"
            )
        if bases & {"_ConnectionBase", "Queue", "SimpleQueue", "Event"}:
            raise SharedError(
                f"it is a multiprocessing {type(item).__name__}, which only a forked process can "
                "share; use one from a multiprocessing.Manager()"
            )
        if "BaseProxy" in bases and item._authkey != authentication_key():
            raise SharedError("it is a proxy of a manager that has an authkey of its own")
        if bases & {"BaseProxy", "SharedMemory", "ShareableList"}:  # these are pickled by name
            self.held.append(item)

    def _find(self, address: int, read_only_too: bool = False) -> MemoryMapping | None:
        at = bisect.bisect_right(self._mappings, address, key=lambda mapping: mapping.start)
        found = self._mappings[at - 1] if at and address < self._mappings[at - 1].end else None
        return found if found and (found.writable or read_only_too) else None

    @functools.cached_property
    def _mappings(self) -> list[MemoryMapping]:
        """The slots of loaders are left out, since a batch never changes and may be copied."""
        return [x for x in shared_mappings() if "memfd:dataserver-" not in x.path]

    @functools.cached_property
    def _descriptors(self) -> dict[tuple[str, int], int]:
        found = {}
        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                found[os.readlink(f"/proc/self/fd/{number}"), os.fstat(number).st_ino] = number
        return found

    def _locate_uncached(self, mapping: MemoryMapping) -> FileLocation | None:
        if (descriptor := self._descriptors.get((mapping.path, mapping.inode))) is not None:
            return locate(descriptor, mapping.path)
        if os.path.isfile(mapping.path):
            return locate_path(mapping.path)
        return None


def shared_mappings() -> Iterator[MemoryMapping]:
    """List this process's shared mappings by address. Without /proc there are none."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in (line for line in maps if "-s " in line):
            span, access, offset, _, inode, *path = line.rstrip("\n").split(None, 5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            if access in ("r--s", "rw-s"):
                writable = access == "rw-s"
                yield MemoryMapping(
                    start, end, int(offset, 16), int(inode), "".join(path), writable
                )


def authentication_key() -> bytes | None:
    """Return the key that another process needs to connect to this one's managers."""
    processes = sys.modules.get("multiprocessing")
    return bytes(processes.current_process().authkey) if processes else None


def _is_multiprocessing(kind: type) -> bool:
    return str(kind.__module__).startswith("multiprocessing.")


@functools.cache
def _mapped(location: FileLocation, writable: bool) -> Bytes:
    if not writable:
        return np.memmap(location.find(), np.uint8, "r")
    descriptor = location.open(os.O_RDWR)
    try:
        return map_shared(descriptor, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)


def _array(
    location: FileLocation, shape: Any, dtype: Any, offset: int, strides: Any, writable: bool
) -> Array:
    array: Array = np.ndarray(shape, dtype, _mapped(location, writable), offset, strides)
    array.flags.writeable = writable
    return array


def _storage(content: Bytes, dtype: Any) -> Any:
    import torch

    untyped = torch.from_numpy(content).untyped_storage()
    if dtype is None:
        return untyped
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _c_type(kind: Any) -> Any:
    """The type of a ctypes array has no name by which to import it."""
    return (_c_type(kind._type_), kind._length_) if issubclass(kind, ctypes.Array) else kind


def _c_data(described: Any, content: Bytes) -> Any:
    def build(part: Any) -> Any:
        return build(part[0]) * part[1] if isinstance(part, tuple) else part

    return build(described).from_buffer(content)
