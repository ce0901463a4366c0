"""Python objects passed between a job's own processes as anonymous files.

Large arrays are mapped rather than copied, so many workers share one copy of them.
"""

import io
import mmap
import os
import pickle
import struct
import weakref
from typing import Any

from dataserver_client.common.shm import anonymous_file

_COUNT = struct.Struct("<q")
_ALIGNMENT = 64


def dump(value: object) -> int:
    """A descriptor for a new file that holds `value`."""
    buffers: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(value, protocol=5, buffer_callback=buffers.append))]
    parts += [buffer.raw() for buffer in buffers]
    descriptor = anonymous_file("pickle")
    try:
        with io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False)) as file:
            file.write(struct.pack(f"<{len(parts) + 1}q", len(parts), *map(len, parts)))
            for part in parts:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.write(part)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def load(descriptor: int) -> Any:
    """Unpickle a file, which runs code, so it must come from this job. Writes stay private."""
    content = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    (count,) = _COUNT.unpack_from(content)
    position, parts = _COUNT.size * (count + 1), []
    for size in struct.unpack_from(f"<{count}q", content, _COUNT.size):
        position += -position % _ALIGNMENT
        parts.append(content[position : position + size])
        position += size
    return pickle.loads(parts[0], buffers=parts[1:])


class Frozen:
    """A copy of a value in an anonymous file. Later changes to the original do not reach it."""

    def __init__(self, value: object) -> None:
        self._descriptor = dump(value)
        weakref.finalize(self, os.close, self._descriptor)
        self.value = load(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.value,)

    def descriptor(self) -> int:
        """Return a new descriptor for the file, which the caller must close."""
        return os.dup(self._descriptor)
