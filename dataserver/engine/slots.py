"""The memory of one session's batches, within its share of the budget.

A slot keeps its memory while there is plenty. When there is not, a batch gets memory only until
it has been sent, as a frame: slower, but nobody is refused and nothing deadlocks.
"""

import math
import time
from collections.abc import Callable

from dataserver.engine.memory import PASSING_DESCRIPTORS, SharedBuffer
from dataserver.engine.resources import Resources
from dataserver_client.common.checks import byte_text
from dataserver_client.errors import LimitError

_PATIENCE_S = 20.0
_SAME_WAIT_S = 1.0  # a batch that is waiting asks again at every tick


class Slots:
    def __init__(
        self, resources: Resources, share: Callable[[], float], reclaim: Callable[[], None]
    ) -> None:
        self._resources = resources
        self._share = share  # of the whole
        self._reclaim = reclaim  # has every session `trim`
        self._lasting: dict[int, SharedBuffer] = {}
        self._passing: list[SharedBuffer] = []
        self._refused_since = self._refused_at = -math.inf

    @property
    def size(self) -> int:
        return sum(m.size for m in (*self._lasting.values(), *self._passing) if m.holders)

    def keeps(self, slot: int, memory: SharedBuffer) -> bool:
        return self._lasting.get(slot) is memory

    def drop(self, slot: int) -> None:
        if memory := self._lasting.pop(slot, None):
            memory.release()

    def close(self) -> None:
        for slot in list(self._lasting):
            self.drop(slot)

    def trim(self) -> None:
        """Give up what exceeds the share. The batches there stay the client's own."""
        for slot in [slot for slot, memory in self._lasting.items() if memory.holders == 1]:
            if not self._beyond_share():
                return
            self.drop(slot)

    def take(self, slot: int, size: int) -> SharedBuffer | None:
        """Memory that nothing else is writing or sending, held for the caller; None to wait."""
        budget = self._resources.budget
        memory = self._lasting.get(slot)
        usable = memory and memory.holders == 1 and size <= memory.size
        if memory and usable and not (budget.pressed and self._beyond_share()):
            return memory.hold()
        self.drop(slot)
        self._check(size)
        if not budget.has_lasting_room(size):
            self._resources.store.drop_idle()
        greedy = self._beyond_share(size, 1)
        if not (budget.has_passing_room(size) if greedy else budget.has_lasting_room(size)):
            budget.note_refusal()
            self._reclaim()  # a client that stands still would never give any back
        if budget.has_lasting_room(size) and not (greedy and budget.pressed):
            self._refused_at = -math.inf
            memory = self._lasting[slot] = SharedBuffer(budget, "slots", size)
            return memory.hold()
        self._passing = [memory for memory in self._passing if memory.holders]
        if budget.has_passing_room(size) and len(self._passing) < (1 if greedy else 2):
            self._refused_at = -math.inf
            self._passing.append(SharedBuffer(budget, "slots", size))
            return self._passing[-1]
        self._wait(size)
        return None

    def _beyond_share(self, more_bytes: int = 0, more_files: int = 0) -> bool:
        budget, share = self._resources.budget, self._share()
        for_slots = budget.spare + budget.used["slots"] - budget.total // 8
        files = budget.descriptors + budget.files["slots"] - PASSING_DESCRIPTORS
        too_many = len(self._lasting) + more_files > files * share
        return too_many or self.size + more_bytes > for_slots * share

    def _check(self, size: int) -> None:
        settings, budget = self._resources.settings, self._resources.budget
        if size > budget.total == budget.mappable:
            raise LimitError(
                f"a batch takes {byte_text(size)}, and `ulimit -v` leaves the daemon "
                f"{byte_text(budget.total)} for batches. Lower batch_size, or raise that limit"
            )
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
        if now - self._refused_at > _SAME_WAIT_S:
            self._refused_since = now
        self._refused_at = now
        hopeless = size > budget.total - budget.cached
        if hopeless or now - self._refused_since > _PATIENCE_S:
            raise LimitError(
                f"a batch takes {byte_text(size)}, but only {byte_text(max(budget.spare, 0))} of "
                f"the daemon's {byte_text(budget.total)} and {max(budget.descriptors, 0)} of its "
                f"descriptors are free. Lower batch_size, or raise {budget.setting} or `ulimit -n`"
            )
