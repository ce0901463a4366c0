"""The interface of a GPU. Device memory is named by its address."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NewType, Protocol

from dataserver_client.device.kernels import Kernel
from dataserver_client.errors import DeviceError

# Plain handles with no destructors, so that a forked child can drop them without calling CUDA.
Stream = NewType("Stream", int)
Event = NewType("Event", int)


class Device(Protocol):
    """Call every method inside `selected()`. Work given to a stream happens later, in order."""

    name: str
    output: str  # the library whose arrays, allocator and current stream the caller uses

    def description(self) -> str:
        """Name the GPU and its driver, for messages."""

    def selected(self) -> AbstractContextManager[None]:
        """Make this the thread's device for a while, and turn its failures into DeviceError."""

    def relax_capture(self) -> None:
        """Keep this thread's calls from breaking a graph that another thread is capturing."""

    def current_stream(self) -> Stream: ...

    def new_stream(self) -> Stream:
        """Make a stream that does not synchronise with the default stream."""

    def free_stream(self, stream: Stream) -> None: ...

    def new_event(self) -> Event:
        """Make an event, which counts as done until it is first recorded."""

    def free_event(self, event: Event) -> None: ...

    def record(self, event: Event, stream: Stream) -> None: ...

    def wait(self, stream: Stream, event: Event) -> None:
        """Make the stream's later work wait for the event, as last recorded. Do not block."""

    def done(self, event: Event) -> bool: ...

    def elapsed_s(self, start: Event, end: Event) -> float: ...

    def pin(self, address: int, size: int) -> bool:
        """Page-lock host memory in place. Return False if the driver refuses."""

    def unpin(self, address: int) -> None: ...

    def allocate_pinned(self, size: int) -> int: ...

    def free_pinned(self, address: int) -> None: ...

    def allocate(self, size: int) -> int:
        """Allocate device memory that belongs to no pool and no stream."""

    def free(self, address: int) -> None: ...

    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        """An array from the caller's allocator, for use on its current stream, and its address."""

    def copy_in(self, target: int, host: int, size: int, stream: Stream) -> None:
        """Copy from host memory, which must stay as it is until the copy has happened."""

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None: ...

    def copy_out(self, host: int, source: int, size: int, stream: Stream) -> None:
        """Copy to pinned host memory."""

    def launch(self, kernel: Kernel, blocks: int, arguments: Sequence[int], stream: Stream) -> None:
        """The kernel's module is compiled at its first use."""

    def look_up(
        self,
        target: int,
        source: int,
        table: int,
        shape: tuple[int, int, int],
        itemsize: int,
        stream: Stream,
    ) -> None:
        """target[i, c, j] = table[c, source[i, c, j]], for uint8 and items of 2 or 4 bytes."""


def out_of_memory(device: str, size: int) -> DeviceError:
    return DeviceError(
        f"{device} has no room for {size / 2**20:,.1f} MiB more. Use smaller batches, keep less "
        "on the device, or spread the data over more GPUs"
    )
