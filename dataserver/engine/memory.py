"""Shared memory, and the one budget that covers all of it."""

import fcntl
import functools
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Literal, TypeAlias

from dataserver.engine import machine
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Bytes
from dataserver_client.common.shm import anonymous_file, map_shared
from dataserver_client.errors import LimitError

Use: TypeAlias = Literal["slots", "input", "pixels", "marks", "shared"]

# Allocating holds up the loop, so the pages beyond this come as the workers write them.
_ALLOCATED_AHEAD = 256 << 20
_PRESSURE_LASTS_S = 2.0
_INPUT_BYTES, _LEAST_INPUT_BYTES = 64 << 20, 64 << 10
_LEAST_BUDGET = 1 << 20
PASSING_DESCRIPTORS = 16

numbers = itertools.count(1)  # for all that is sent to workers


class Budget:
    """Counts bytes, and the descriptors that hold them."""

    def __init__(self, total: int, descriptors: int) -> None:
        left = machine.address_space_left()
        # A worker may map all of the budget, and needs as much again for its own work.
        self.mappable = None if left is None else max(left // 2, _LEAST_BUDGET)
        self.total = 0
        self.resize(total)
        self.cache_limit = sys.maxsize  # what the host can spare for caches at present
        self.used: Counter[Use] = Counter()
        self.descriptors = descriptors  # how many more may be opened
        self.files: Counter[Use] = Counter()
        self.on_freed: Callable[[int], None] = lambda number: None
        self._refused_at = -_PRESSURE_LASTS_S

    def resize(self, total: int) -> None:
        self.total = min(total, self.mappable or total)

    @property
    def setting(self) -> str:
        """What a user has to raise for a larger budget."""
        return "`ulimit -v`" if self.total == self.mappable else "`memory`"

    def input_size(self) -> int:
        """For one more source's reads. Its pages come as needed, but all of it is mapped."""
        size = min(_INPUT_BYTES, self.total // 16)
        if self.mappable is None:
            return size
        share = self.mappable // (16 * (self.files["input"] + 1))
        return min(size, max(share, _LEAST_INPUT_BYTES))

    @property
    def spare(self) -> int:
        return self.total - self.used.total()

    @property
    def cached(self) -> int:
        return self.used["pixels"] + self.used["marks"]

    @property
    def cache_room(self) -> int:
        """Caches leave a quarter of the budget for batches."""
        on_the_host = self.cache_limit - self.cached - self.used["shared"]
        return min(self.spare - self.total // 4, on_the_host)

    @property
    def pressed(self) -> bool:
        """Whether someone has lately had to go without."""
        return time.monotonic() - self._refused_at < _PRESSURE_LASTS_S

    def has_lasting_room(self, size: int) -> bool:
        """What stays allocated leaves a reserve, through which any client can still be served."""
        has_bytes = self.spare - size >= max(self.total // 8, size)
        return has_bytes and self.descriptors > PASSING_DESCRIPTORS

    def has_passing_room(self, size: int) -> bool:
        """Input memory grows unasked, so it must not be what keeps a batch from being made."""
        return self.spare + self.used["input"] >= size and self.descriptors > 0

    def note_refusal(self) -> None:
        self._refused_at = time.monotonic()


class SharedBuffer:
    """An anonymous file that cannot be resized. It is freed when its last holder lets go.

    With `sparse`, pages come as they are written, and the holder charges for them.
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

    def hold(self) -> "SharedBuffer":
        self.holders += 1
        return self

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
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
            if not sparse:  # so that a shortage is an error now, not a SIGBUS later
                os.posix_fallocate(descriptor, 0, min(size, _ALLOCATED_AHEAD))
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
