"""The memory of one session's batches, within its share of the budget."""

import math
import time
from collections.abc import Callable

from dataserver.engine.cache import RecordCache
from dataserver.engine.memory import TRANSIENT_DESCRIPTORS, Budget, SharedBuffer
from dataserver.engine.settings import Settings
from dataserver_client.common.checks import byte_text
from dataserver_client.errors import LimitError

_TIMEOUT_S = 20.0
_SAME_WAIT_S = 1.0  # A waiting batch asks again at every tick.


class Slots:
    """Gives each slot a persistent buffer while memory is plentiful.

    When it is not, a batch gets a transient buffer, which lasts until the batch has been sent as
    a frame. That is slower, but no client is refused and nothing deadlocks.
    """

    def __init__(
        self,
        budget: Budget,
        settings: Settings,
        cache: RecordCache,
        share: Callable[[], float],
        trim_all: Callable[[], None],
    ) -> None:
        self._budget = budget
        self._settings = settings
        self._cache = cache
        self._share = share
        self._trim_all = trim_all
        self._persistent: dict[int, SharedBuffer] = {}
        self._transient: list[SharedBuffer] = []
        self._refused_since = self._refused_at = -math.inf

    @property
    def size(self) -> int:
        return sum(x.size for x in (*self._persistent.values(), *self._transient) if x.holders)

    def keeps(self, slot: int, buffer: SharedBuffer) -> bool:
        return self._persistent.get(slot) is buffer

    def drop(self, slot: int) -> None:
        if buffer := self._persistent.pop(slot, None):
            buffer.release()

    def close(self) -> None:
        for slot in list(self._persistent):
            self.drop(slot)

    def trim(self) -> None:
        """Free the buffers beyond this session's share. The client's mapped batches stay valid."""
        for slot in [slot for slot, buffer in self._persistent.items() if buffer.holders == 1]:
            if not self._beyond_share():
                return
            self.drop(slot)

    def take(self, slot: int, size: int) -> SharedBuffer | None:
        """Return a held buffer that nothing else is writing or sending, or None to wait."""
        budget = self._budget
        buffer = self._persistent.get(slot)
        usable = buffer and buffer.holders == 1 and size <= buffer.size
        if buffer and usable and not (budget.under_pressure and self._beyond_share()):
            return buffer.hold()
        self.drop(slot)
        self._check(size)
        if not budget.has_persistent_room(size):
            self._cache.drop_idle()
        greedy = self._beyond_share(size, 1)
        if not (budget.has_transient_room(size) if greedy else budget.has_persistent_room(size)):
            budget.note_refusal()
            self._trim_all()  # An idle client would never give any memory back by itself.
        if budget.has_persistent_room(size) and not (greedy and budget.under_pressure):
            self._refused_at = -math.inf
            buffer = self._persistent[slot] = SharedBuffer(budget, "slots", size)
            return buffer.hold()
        self._transient = [buffer for buffer in self._transient if buffer.holders]
        if budget.has_transient_room(size) and len(self._transient) < (1 if greedy else 2):
            self._refused_at = -math.inf
            self._transient.append(SharedBuffer(budget, "slots", size))
            return self._transient[-1]
        self._wait(size)
        return None

    def _beyond_share(self, more_bytes: int = 0, more_files: int = 0) -> bool:
        budget, share = self._budget, self._share()
        for_slots = budget.spare + budget.used["slots"] - budget.total // 8
        files = budget.descriptors + budget.files["slots"] - TRANSIENT_DESCRIPTORS
        too_many = len(self._persistent) + more_files > files * share
        return too_many or self.size + more_bytes > for_slots * share

    def _check(self, size: int) -> None:
        settings, budget = self._settings, self._budget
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
        budget, now = self._budget, time.monotonic()
        if self._transient:  # This session's last batch has to be sent first.
            return
        if now - self._refused_at > _SAME_WAIT_S:
            self._refused_since = now
        self._refused_at = now
        hopeless = size > budget.total - budget.cached
        if hopeless or now - self._refused_since > _TIMEOUT_S:
            raise LimitError(
                f"a batch takes {byte_text(size)}, but only {byte_text(max(budget.spare, 0))} of "
                f"the daemon's {byte_text(budget.total)} and {max(budget.descriptors, 0)} of its "
                f"file descriptors are free. Lower batch_size, or raise {budget.setting} or "
                "`ulimit -n`"
            )
