"""Sends a worker's large tensors to the trainer in shared memory that is used again.

torch makes new shared memory for each batch. Once decoding and the transforms are native, getting
and freeing those pages takes a third of all CPU time.

A buffer's last byte holds its state. The worker marks it taken, and the trainer marks it free once
no view of the tensor is left.
"""

import ctypes
import math
import mmap
import os
import secrets
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any

from torch.utils.data._utils import collate

import torch
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.common.shm import anonymous_file, map_shared, populate, tensor_over

_FREE, _TAKEN, _GIVEN_UP = 0, 1, 2
_LEAST_BYTES = 1 << 20
_MOST_BUFFERS = 128
_HELD_BY_TRAINER = 3  # If a trainer keeps more batches than this, torch sends the others itself.
_UNUSED_BATCHES = 16
_MAX_DEPTH = 4

_receivers: "weakref.WeakValueDictionary[str, BufferReceiver]" = weakref.WeakValueDictionary()
# This maps the id of each held tensor's array to the buffer that the tensor lies in.
_held: dict[int, Bytes] = {}


class BufferReceiver:
    """The trainer's mappings of one set of workers' buffers."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(8)
        self.buffers: dict[tuple[int, int], Bytes] = {}
        _receivers[self.name] = self

    def release_pages(self) -> None:
        """Call only while the workers have no request, since they might fill a free buffer."""
        for buffer in list(self.buffers.values()):
            if buffer[-1] == _FREE:
                _release_pages(buffer)


def _release_pages(buffer: Bytes) -> None:
    """Free a buffer's pages. It reads as zeros afterwards, and so is still marked free."""
    if hasattr(mmap, "MADV_REMOVE"):
        address, size = ctypes.c_void_p(buffer.ctypes.data), ctypes.c_size_t(len(buffer))
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_REMOVE)


def _receive(name: str, key: Any, file: Any, size: int, dtype: Any, shape: Sequence[int]) -> Any:
    receiver = _receivers.get(name)
    if receiver is None:  # The pass has ended, and nobody will read this batch.
        return None
    if file is not None:
        descriptor = file.detach()
        try:
            receiver.buffers[key] = map_shared(descriptor, size + 1)
        finally:
            os.close(descriptor)
    buffer = receiver.buffers[key]
    lease = buffer[:size]
    _held[id(lease)] = buffer
    weakref.finalize(lease, _hand_back, id(lease), os.getpid()).atexit = False
    return _typed(lease, dtype, shape)


def _hand_back(lease: int, process_id: int) -> None:
    """Mark a buffer free, unless this is a child that was forked just as the tensor came."""
    if (buffer := _held.pop(lease, None)) is not None and process_id == os.getpid():
        buffer[-1] = _FREE


def _before_fork() -> None:
    """Retire the held buffers, since a child may still read a tensor that its parent drops."""
    while _held:
        try:
            _held.popitem()[1][-1] = _GIVEN_UP
        except KeyError:  # Another thread has just dropped the last one.
            return


os.register_at_fork(before=_before_fork)


def _typed(memory: Bytes, dtype: Any, shape: Sequence[int]) -> Any:
    storage = tensor_over(memory).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)


class _SentTensor:
    """It is unpickled as the tensor."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments


class _WorkerBuffer:
    def __init__(self, number: int, size: int) -> None:
        self.number, self.size = number, size
        self.last_batch = 0  # This is the number of the last batch that used the buffer.
        self.descriptor: int | None = anonymous_file("batch")  # None once it is sent
        self.close = weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size + 1)
        self.memory = map_shared(self.descriptor, size + 1)
        populate(self.memory)


class _BatchInPlace:
    """A batch's tensor, whose rows are lent out so that each sample is written in place."""

    def __init__(self, tensor: Any, memory: Bytes) -> None:
        self.tensor, self._rows = tensor, memory.reshape(len(tensor), -1)
        self._lent: dict[int, weakref.ref[Array]] = {}

    def lend(self, row: int, shape: Sequence[int], dtype: Any) -> Array | None:
        if row >= len(self._rows) or self._rows[row].size != math.prod(shape) * dtype.itemsize:
            return None
        array: Array = self._rows[row].view(dtype).reshape(shape)
        self._lent[row] = weakref.ref(array)
        return array

    def is_lent(self, row: int) -> bool:
        return row in self._lent and self._lent[row]() is not None

    def is_all_returned(self) -> bool:
        return not any(map(self.is_lent, self._lent))

    def complete(self, samples: Sequence[Any]) -> bool:
        """Copy in the samples made elsewhere. Return False if that would overwrite a sample."""
        tensor, start, step = self.tensor, self.tensor.data_ptr(), self._rows.shape[1]
        if (tensor.dtype, *tensor.shape) != (samples[0].dtype, len(samples), *samples[0].shape):
            return False
        elsewhere = [
            row
            for row, sample in enumerate(samples)
            if sample.data_ptr() != start + row * step or not sample.is_contiguous()
        ]
        if any(map(self.is_lent, elsewhere)):
            return False
        for row in elsewhere:
            tensor[row].copy_(samples[row])
        return True


class BufferSender:
    """A worker's buffers. It changes how the whole process collates, so it is only for workers."""

    def __init__(self, receiver: str, batches_ahead: int) -> None:
        self._receiver = receiver
        self._batches = batches_ahead + _HELD_BY_TRAINER
        self._buffers: dict[int, _WorkerBuffer] = {}
        # The tensors of this batch that lie in buffers, by their identities.
        self._filled: dict[int, tuple[Any, _WorkerBuffer]] = {}
        # These hold the dtypes and shapes of the tensors stacked for the last batch and this one.
        self._expected: list[tuple[Any, tuple[int, ...]]] = []
        self._stacked: list[tuple[Any, tuple[int, ...]]] = []
        self._in_place: dict[int, _BatchInPlace] = {}  # by their places in that list
        self._allocations, self._lends = 0, True
        self._count = 0  # of batches
        if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
            collate.default_collate_fn_map[torch.Tensor] = _stack_privately

    def allocate(self, shape: Sequence[int], dtype: Any) -> Array | None:
        """Return memory for a sample's next tensor, at the place that the last batch suggests."""
        if not self._lends or not self._expected:
            return None
        row, place = divmod(self._allocations, len(self._expected))
        self._allocations += 1
        if not row and (tensor := self._new_tensor(*self._expected[place])) is not None:
            self._in_place[place] = _BatchInPlace(tensor, self._filled[id(tensor)][1].memory[:-1])
        return self._in_place[place].lend(row, shape, dtype) if place in self._in_place else None

    def send(self, batch: Any) -> Any:
        """Return the batch to pickle. Call this after every fetch, even one that failed."""
        for each in self._in_place.values():
            if not each.is_all_returned():  # The dataset has kept a sample, as a cache would.
                del self._buffers[self._filled.pop(id(each.tensor))[1].number]
                # The dataset may change the sample before torch sends the batch.
                each.tensor.set_(each.tensor.clone())
                self._lends = False
        sent: dict[int, Any] = {}
        batch = self._replaced(batch, sent, _MAX_DEPTH)
        for identity, (_, buffer) in self._filled.items():
            if identity not in sent:  # torch may copy it from there, at a time that we cannot see.
                del self._buffers[buffer.number]
        self._filled, self._in_place, self._allocations = {}, {}, 0
        self._expected, self._stacked = self._stacked, []
        self._count += 1
        for buffer in self._buffers.values():  # Buffers that stay unused give their pages back.
            if buffer.last_batch == self._count - _UNUSED_BATCHES and buffer.memory[-1] == _FREE:
                _release_pages(buffer.memory)
        return batch

    def collate(self, samples: Any) -> Any:
        """torch's default_collate, with large tensors stacked in buffers."""
        functions = collate.default_collate_fn_map
        if functions.get(torch.Tensor) in (collate.collate_tensor_fn, _stack_privately):
            functions = {**functions, torch.Tensor: self._stack}
        return collate.collate(samples, collate_fn_map=functions)

    def _stack(self, tensors: Sequence[Any], **settings: Any) -> Any:
        if not _are_large_and_alike(tensors):
            return collate.collate_tensor_fn(tensors, **settings)
        first, shape = tensors[0], (len(tensors), *tensors[0].shape)
        prepared = self._in_place.get(len(self._stacked))
        self._stacked.append((first.dtype, shape))
        if prepared and prepared.complete(tensors):
            return prepared.tensor
        if prepared and prepared.tensor.shape[0] == len(tensors):  # The guess was wrong.
            self._lends = False
        return torch.stack(tuple(tensors), out=self._new_tensor(first.dtype, shape))

    def _replaced(self, value: Any, sent: dict[int, Any], depth: int) -> Any:
        kind = type(value)
        if kind in (list, tuple) and depth:
            return kind(self._replaced(member, sent, depth - 1) for member in value)
        if kind is dict and depth:
            return {key: self._replaced(member, sent, depth - 1) for key, member in value.items()}
        if kind is not torch.Tensor or id(value) in sent:
            return sent.get(id(value), value)
        tensor = value if id(value) in self._filled else self._copy_of(value)
        if tensor is None:
            return value
        sent[id(value)] = sent[id(tensor)] = self._describe(*self._filled[id(tensor)])
        return sent[id(value)]

    def _copy_of(self, tensor: Any) -> Any:
        """Copy a tensor to a buffer. Return None if it is shared, has views or is small."""
        if not _is_plain(tensor) or tensor.nbytes < _LEAST_BYTES or vars(tensor):
            return None
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
        has_views = torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage` are 2.
        if not is_whole or has_views or tensor.is_shared():
            return None
        target = self._new_tensor(tensor.dtype, tensor.shape)
        return None if target is None else target.copy_(tensor)

    def _describe(self, tensor: Any, buffer: _WorkerBuffer) -> _SentTensor:
        file = None if buffer.descriptor is None else reduction.DupFd(buffer.descriptor)
        buffer.close()
        buffer.descriptor, key = None, (os.getpid(), buffer.number)
        return _SentTensor(
            self._receiver, key, file, buffer.size, tensor.dtype, tuple(tensor.shape)
        )

    def _new_tensor(self, dtype: Any, shape: Sequence[int]) -> Any:
        size = math.prod(shape) * dtype.itemsize
        buffer = self._free_buffer(size)
        if buffer is None:
            return None
        buffer.memory[-1], buffer.last_batch = _TAKEN, self._count
        tensor = _typed(buffer.memory[:size], dtype, shape)
        self._filled[id(tensor)] = tensor, buffer
        return tensor

    def _free_buffer(self, size: int) -> _WorkerBuffer | None:
        """A new buffer takes the place of an unused one, so there are never more than needed."""
        buffers = self._buffers
        states = {number: int(buffer.memory[-1]) for number, buffer in buffers.items()}
        for number, state in states.items():
            if state == _FREE and buffers[number].size == size:
                return buffers[number]
        most = min(self._batches * (len(self._filled) + 1), _MOST_BUFFERS)
        unused = [number for number, state in states.items() if state != _TAKEN]
        for number in unused[:1] or [n for n in range(most) if n not in buffers][:1]:
            try:
                buffers[number] = _WorkerBuffer(number, size)
            except OSError:
                return None
            return buffers[number]
        return None


def _stack_privately(tensors: Sequence[Any], **settings: Any) -> Any:
    """Stack in private memory, since the user's own default_collate is often not the last step."""
    if _are_large_and_alike(tensors):
        return torch.stack(tuple(tensors))
    return collate.collate_tensor_fn(tensors, **settings)


def _are_large_and_alike(tensors: Sequence[Any]) -> bool:
    first = tensors[0]
    if not _is_plain(first) or len(tensors) * first.nbytes < _LEAST_BYTES:
        return False
    form = first.dtype, first.shape
    return all(_is_plain(x) and (x.dtype, x.shape) == form for x in tensors)


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_cpu or value.layout != torch.strided:
        return False
    is_known = type(value) is torch.Tensor or type(value).__module__.startswith("torchvision.")
    return is_known and not (value.requires_grad or value.is_nested or value.is_quantized)
