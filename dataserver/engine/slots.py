"""The memory of one session's batches, within its share of the budget.

A slot keeps its memory while there is plenty. When there is not, a batch gets memory only until
it has been sent, as a frame: slower, but nobody is refused and nothing deadlocks.
"""

import time
from collections.abc import Callable

from dataserver.engine.memory import Memory
from dataserver.engine.resources import Resources
from dataserver_client.checks import byte_text
from dataserver_client.errors import LimitError

_PATIENCE_S = 20.0


class Slots:
    def __init__(self, resources: Resources, share: Callable[[], float]) -> None:
        self._resources = resources
        self._share = share  # of the whole
        self._lasting: dict[int, Memory] = {}
        self._passing: list[Memory] = []
        self._refused_since: float | None = None

    @property
    def size(self) -> int:
        return sum(m.size for m in (*self._lasting.values(), *self._passing) if m.holders)

    def keeps(self, slot: int, memory: Memory) -> bool:
        return self._lasting.get(slot) is memory

    def drop(self, slot: int) -> None:
        if memory := self._lasting.pop(slot, None):
            memory.release()

    def close(self) -> None:
        for slot in list(self._lasting):
            self.drop(slot)

    def take(self, slot: int, size: int) -> Memory | None:
        """Memory that nothing else is writing or sending, held for the caller; None to wait."""
        budget = self._resources.budget
        memory = self._lasting.get(slot)
        usable = memory and memory.holders == 1 and size <= memory.size
        if memory and usable and not (budget.pressed and self._beyond_share(0)):
            return memory.hold()
        self.drop(slot)
        self._check(size)
        if not budget.has_lasting_room(size):
            self._resources.store.drop_idle()
        greedy = self._beyond_share(size)
        if budget.has_lasting_room(size) and not (greedy and budget.pressed):
            self._refused_since = None
            memory = self._lasting[slot] = Memory(budget, "slots", size)
            return memory.hold()
        if not greedy:
            budget.note_refusal()
        self._passing = [memory for memory in self._passing if memory.holders]
        if budget.has_passing_room(size) and len(self._passing) < (1 if greedy else 2):
            self._refused_since = None
            self._passing.append(Memory(budget, "slots", size))
            return self._passing[-1]
        self._wait(size)
        return None

    def _beyond_share(self, more: int) -> bool:
        budget = self._resources.budget
        for_slots = budget.spare + budget.used["slots"] - budget.total // 8
        return self.size + more > for_slots * self._share()

    def _check(self, size: int) -> None:
        settings, budget = self._resources.settings, self._resources.budget
        for name, most in (("max_batch_bytes", settings.max_batch_bytes), ("memory", budget.total)):
            if size > most:
                raise LimitError(
                    f"a batch takes {byte_text(size)}, and the daemon's `{name}` is "
                    f"{byte_text(most)}. Lower batch_size, or raise that setting"
                )

    def _wait(self, size: int) -> None:
        budget, now = self._resources.budget, time.monotonic()
        if self._passing:  # its own last batch has to go out first
            return
        budget.note_refusal()
        self._refused_since = self._refused_since or now
        hopeless = size > budget.total - budget.used["pixels"] - budget.used["marks"]
        if hopeless or now - self._refused_since > _PATIENCE_S:
            raise LimitError(
                f"a batch takes {byte_text(size)}, but only {byte_text(max(budget.spare, 0))} of "
                f"the daemon's {byte_text(budget.total)} and {max(budget.descriptors, 0)} of its "
                "descriptors are free. Lower batch_size, or raise `memory` or `ulimit -n`"
            )
