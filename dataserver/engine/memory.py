"""Shared memory, and the one budget that covers all of it."""

import fcntl
import functools
import itertools
import os
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Literal, Self, TypeAlias

from dataserver.engine import machine
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Bytes
from dataserver_client.common.shm import anonymous_file, map_shared
from dataserver_client.errors import LimitError

Use: TypeAlias = Literal["slots", "input", "pixels", "marks", "shared"]

# Allocating blocks the event loop, so pages beyond this size are allocated as workers write them.
_ALLOCATED_AHEAD = 256 << 20
_PRESSURE_LASTS_S = 2.0
_READ_BUFFER_BYTES, _LEAST_READ_BUFFER_BYTES = 64 << 20, 64 << 10
_LEAST_BUDGET = 1 << 20
TRANSIENT_DESCRIPTORS = 16

numbers = itertools.count(1)  # Workers know each buffer and program by one of these.


class Counted(ABC):
    """A resource that is freed when its last holder releases it."""

    holders = 0

    def hold(self) -> Self:
        self.holders += 1
        return self

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._free()

    @abstractmethod
    def _free(self) -> None: ...


class Budget:
    """Counts the bytes of shared memory, and the descriptors that hold them.

    Caches stop at three quarters of the budget, and persistent buffers at seven eighths. The rest
    is for transient buffers, which last for one batch, so every client can always be served.
    """

    def __init__(self, total: int, descriptor_limit: int, reserved_descriptors: int = 0) -> None:
        left = machine.address_space_left()
        # A worker may map all of the budget, and needs as much again for its own work.
        self.mappable = None if left is None else max(left // 2, _LEAST_BUDGET)
        self.total = 0
        self.resize(total)
        self.cache_limit = sys.maxsize  # The host can spare this much for caches at present.
        self.used: Counter[Use] = Counter()
        self.descriptor_limit = descriptor_limit
        self.descriptors = descriptor_limit - reserved_descriptors  # This many more may be opened.
        self.files: Counter[Use] = Counter()
        self.on_freed: Callable[[int], None] = lambda number: None
        self._refused_at = -_PRESSURE_LASTS_S

    def resize(self, total: int) -> None:
        self.total = min(total, self.mappable or total)

    @property
    def setting(self) -> str:
        """What a user has to raise for a larger budget."""
        return "`ulimit -v`" if self.total == self.mappable else "`memory`"

    def read_buffer_size(self, wanted: int = 0, replaced: int = 0) -> int:
        """Return the size for one more read buffer. All of it is mapped, even if it is unused."""
        size = min(_READ_BUFFER_BYTES, self.total // 16)
        if self.mappable is not None:
            share = self.mappable // (16 * (self.files["input"] + 1))
            return min(size, max(share, _LEAST_READ_BUFFER_BYTES))
        left = min(self.total // 4 - self.used["input"], self.spare // 2) + replaced
        return max(size, min(wanted, left))

    @property
    def spare(self) -> int:
        return self.total - sum(self.used.values())

    @property
    def cached(self) -> int:
        return self.used["pixels"] + self.used["marks"]

    @property
    def cache_room(self) -> int:
        on_the_host = self.cache_limit - self.cached - self.used["shared"]
        return min(self.spare - self.total // 4, on_the_host)

    @property
    def under_pressure(self) -> bool:
        """Whether a batch has lately been refused a persistent buffer."""
        return time.monotonic() - self._refused_at < _PRESSURE_LASTS_S

    def has_persistent_room(self, size: int) -> bool:
        has_bytes = self.spare - size >= max(self.total // 8, size)
        return has_bytes and self.descriptors > TRANSIENT_DESCRIPTORS

    def has_transient_room(self, size: int) -> bool:
        """Read buffers bypass this check, so they are ignored when a batch is admitted."""
        return self.spare + self.used["input"] >= size and self.descriptors > 0

    def note_refusal(self) -> None:
        self._refused_at = time.monotonic()


class SharedBuffer(Counted):
    """An anonymous file that cannot be resized. Whoever makes it is its first holder.

    With `sparse`, pages come as they are written, and the holder charges the budget for them.
    With `mapped`, only that many bytes are mapped, and the rest is read and written as a file.
    """

    def __init__(
        self, budget: Budget, use: Use, size: int, sparse: bool = False, mapped: int | None = None
    ) -> None:
        self.number = next(numbers)
        self.size = max(size if mapped is None else mapped, 1)
        self.sparse = sparse
        self.holders = 1
        self.charged = 0
        self._budget = budget
        self._use = use
        try:
            self.descriptor = _sealed_file(use, max(size, 1), sparse)
        except OSError as error:
            raise LimitError(
                f"the daemon cannot get {byte_text(size)} of shared memory: {error.strerror}. "
                "Lower `memory`, `prefetch` or `batch_size`, or raise `ulimit -n`"
            ) from None
        budget.descriptors -= 1
        budget.files[use] += 1
        self.charge(0 if sparse else size)

    @functools.cached_property
    def content(self) -> Bytes:
        try:
            return map_shared(self.descriptor, self.size, populate=not self.sparse)
        except OSError as error:
            raise LimitError(
                f"the daemon cannot map {byte_text(self.size)} of shared memory: {error.strerror}. "
                "Lower `memory`, `prefetch` or `batch_size`, or raise `ulimit -v`"
            ) from None

    def charge(self, size: int) -> None:
        self.charged += size
        self._budget.used[self._use] += size

    def _free(self) -> None:
        os.close(self.descriptor)
        vars(self).pop("content", None)
        self.charge(-self.charged)
        self._budget.descriptors += 1
        self._budget.files[self._use] -= 1
        self._budget.on_freed(self.number)


def _sealed_file(name: str, size: int, sparse: bool) -> int:
    descriptor = anonymous_file(name)
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "memfd_create"):
            if not sparse:  # A shortage is then an error now, and not a SIGBUS later.
                os.posix_fallocate(descriptor, 0, min(size, _ALLOCATED_AHEAD))
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
