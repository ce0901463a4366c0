"""Tells a worker's own failures from those of the record that it is working on."""

import errno
import mmap
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SPARE_BYTES = 256 << 20
_NO_MEMORY = ("can't allocate memory", "failed to map segment", "Insufficient memory")

# Its one byte is 1 while the worker is working on records.
on_records: Any = bytearray(1)


def share_flag(memory: Any) -> None:
    """Keep `on_records` in shared memory, where the daemon can read it after a crash."""
    global on_records
    on_records = memoryview(memory)


@contextmanager
def outside_records() -> Iterator[None]:
    """A crash inside this block is the fault of no record."""
    before, on_records[0] = on_records[0], 0
    try:
        yield
    finally:
        on_records[0] = before


def shortage(error: BaseException | None) -> str | None:
    """Say what the worker ran out of, and the way out, if that caused this error."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        number = error.errno if isinstance(error, OSError) else None
        if number in (errno.EMFILE, errno.ENFILE):
            return (
                f"ran out of file descriptors ({error}). Close the files that your Python opens, "
                "or raise `ulimit -n`"
            )
        if number == errno.ENOMEM or (_is_failed_allocation(error) and _is_short_of_memory()):
            return (
                f"ran out of memory ({str(error) or type(error).__name__}). Raise `ulimit -v` if "
                "it is set, or lower `memory`, `pixel_cache` or `batch_size`"
            )
        error = error.__cause__ or error.__context__
    return None


def _is_failed_allocation(error: BaseException) -> bool:
    """torch, OpenCV and the dynamic loader raise errors of their own."""
    texts = [text for text in error.args if isinstance(text, str)]
    return isinstance(error, MemoryError) or any(x in text for x in _NO_MEMORY for text in texts)


def _is_short_of_memory() -> bool:
    """If the worker is not short of memory, the record needs more than any worker could have."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if any(limit != resource.RLIM_INFINITY for limit in limits):
        return True
    try:
        mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return True
    return False
