"""Decides when a slot may be written again: only after the last view of its batch is gone."""

import os
import weakref
from dataclasses import dataclass

from dataserver_client.common.schema import Bytes
from dataserver_client.common.shm import Views, lend

# A trainer usually holds the last batch while it takes the next. Beyond this it gets copies.
MAX_HELD = 4

_all: "weakref.WeakSet[SlotLeases]" = weakref.WeakSet()


@dataclass(eq=False)
class _Lease:
    slot: int
    views: Views
    forked: bool = False


class SlotLeases:
    def __init__(self) -> None:
        self._count = 0
        self._free: list[tuple[int, bool]] = []
        self._leases: list[_Lease] = []
        _all.add(self)

    def take(self) -> tuple[int, bool]:
        """A slot that nobody can see, and whether it needs new memory."""
        self._reclaim()
        if self._free:
            return self._free.pop()
        self._count += 1
        return self._count - 1, False

    def give_back(self, slot: int) -> None:
        self._free.append((slot, False))

    def lease(self, slot: int, memory: Bytes) -> Bytes | None:
        """The slot's memory, to make views of; None if the trainer holds too many already."""
        if len(self._leases) >= MAX_HELD:
            self._reclaim()
        if len(self._leases) >= MAX_HELD:
            return None
        lent, views = lend(memory)
        self._leases.append(_Lease(slot, views))
        return lent

    def _reclaim(self) -> None:
        for lease in self._leases[:]:
            if lease.views() is None:
                self._leases.remove(lease)
                self._free.append((lease.slot, lease.forked))

    def retire_held(self) -> None:
        for lease in list(self._leases):
            lease.forked = lease.forked or lease.views() is not None


def _before_fork() -> None:
    """The child will have views that this process cannot see die."""
    for slots in list(_all):
        slots.retire_held()


os.register_at_fork(before=_before_fork)
