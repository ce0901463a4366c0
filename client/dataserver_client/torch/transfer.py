"""Pins batches and copies them to a GPU, with torch alone."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data._utils import pin_memory

import torch
from dataserver_client.device.cuda import choose_gpu
from dataserver_client.device.emulated import EMULATED
from dataserver_client.device.stage import StageWork
from dataserver_client.errors import DeviceError
from dataserver_client.prefetch.fetcher import HostBatch
from dataserver_client.prefetch.prefetcher import BatchSource
from dataserver_client.sampling.base import SamplerState


def has_gpu(loader: Any) -> bool:
    return loader._options.device not in (None, EMULATED)


def wants_pinning(loader: Any) -> bool:
    """A copy to a GPU is asynchronous only from pinned memory, so `device` implies pinning."""
    return bool(loader.pin_memory or has_gpu(loader))


def pins(loader: Any) -> bool:
    """Whether this loader's batches get pinned. torch decides, and warns if it cannot pin."""
    if not wants_pinning(loader):
        return False
    probe = data.DataLoader([], pin_memory=True, generator=torch.Generator())
    return bool(iter(probe)._pin_memory)


def pinned(batch: Any) -> Any:
    """A copy in torch's own pinned allocator, which keeps it until a copy to the GPU is done."""
    return pin_memory.pin_memory(batch)


class StartedCopy(NamedTuple):
    batch: Any
    done: Any  # a CUDA event


class DeviceCopier:
    """Copies batches on a stream of its own, so that the copy overlaps the trainer's kernels."""

    def __init__(self, name: str) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(
                f'device="{name}" needs a GPU that PyTorch can use. Check `nvidia-smi`, '
                "CUDA_VISIBLE_DEVICES and that this PyTorch is built for CUDA, or pass device=None"
            )
        self.device = torch.device("cuda", choose_gpu(name, torch.cuda.device_count()))
        self._stream = torch.cuda.Stream(self.device)

    def start(self, batch: Any) -> StartedCopy:
        """Begin copying a batch's tensors. Any thread may call this."""

        def send(value: Any) -> Any:
            return value.to(self.device, non_blocking=True) if torch.is_tensor(value) else value

        with torch.cuda.stream(self._stream):
            return StartedCopy(_map_leaves(send, batch), self._stream.record_event())

    def finish(self, batch: Any) -> Any:
        """The batch on the GPU, ready for the current stream. The host does not wait."""
        started = batch if isinstance(batch, StartedCopy) else self.start(batch)
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(started.done)
        has_moved = False

        def receive(value: Any) -> Any:
            nonlocal has_moved
            if not _can_move(value):
                return value
            has_moved = True
            if not torch.is_tensor(value):  # its tensors are hidden, so it moves on this stream
                return value.to(self.device)
            if value.layout == torch.strided:
                value.record_stream(stream)  # This keeps the allocator from reusing it.
            return value

        result = _map_leaves(receive, started.batch)
        if not has_moved:
            warnings.warn(
                f"device= has no effect on a {type(result).__name__} in which no tensor can be "
                "found. Have collate_fn return tensors, or an object with a `to` method",
                stacklevel=3,
            )
        return result


def _can_move(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild lists, tuples, mappings and dataclasses with the same types."""
    if isinstance(value, Mapping):
        members = {key: _map_leaves(function, member) for key, member in value.items()}
        if not isinstance(value, MutableMapping):
            return members
        (clone := copy.copy(value)).update(members)
        return clone
    if _can_move(value):  # a PackedSequence is a tuple, but part of it must stay on the host
        return function(value)
    if isinstance(value, list):
        items = copy.copy(value)
        items[:] = [_map_leaves(function, item) for item in value]
        return items
    if isinstance(value, tuple):
        items = [_map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(record, name, _map_leaves(function, getattr(value, name)))
        return record
    return value


class PinWork(StageWork):
    """The pin stage. `convert` makes a batch's tensors, which end up in its column "output".

    The daemon's slots are never pinned themselves. torch does not hold on to foreign memory during
    a `non_blocking` copy, so a worker could overwrite a batch on its way to the GPU.
    """

    def __init__(self, convert: Callable[[HostBatch], Any], copier: DeviceCopier | None) -> None:
        self._convert = convert
        self._copier = copier
        self._index = copier.device.index if copier else torch.accelerator.current_device_index()

    def open(self, stack: contextlib.ExitStack, count: int) -> list[Any]:
        # torch's pinning thread does the same: one core for the copy, and no context on GPU 0.
        torch.set_num_threads(1)
        torch.accelerator.set_device_index(self._index)
        return super().open(stack, count)

    def start(
        self, source: BatchSource, state: SamplerState, buffer: Any, cancelled: Callable[[], bool]
    ) -> tuple[HostBatch, SamplerState]:
        batch, after = source.take(state, cancelled)
        if batch.bad:  # the trainer has to complete it first
            return batch, after
        output = pinned(self._convert(batch))
        columns: Any = {"output": self._copier.start(output) if self._copier else output}
        return batch._replace(columns=columns, slot=None), after
