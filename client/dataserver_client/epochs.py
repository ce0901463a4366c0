"""Decides where each pass over a loader begins, and remembers how far the trainer has come."""

import warnings
from dataclasses import dataclass

from dataserver_client.schedules.base import Schedule, State

_RESTARTS_BEFORE_WARNING = 3


@dataclass(eq=False)
class Pass:
    start: State
    state: State
    taken: int = 0
    exhausted: bool = False  # its end has been seen, not merely reached
    outdated: bool = False  # the trainer has since named another position

    @property
    def finished(self) -> bool:
        return self.state.epoch != self.start.epoch


class Epochs:
    def __init__(self) -> None:
        self._reached = State(0)
        self._named: int | None = None  # by set_epoch
        self._loaded: State | None = None
        self._latest: Pass | None = None
        self._open: list[Pass] = []
        self._restarts = 0

    def set_epoch(self, epoch: int) -> None:
        self._named = epoch
        self._outdate()

    def load(self, state: State) -> None:
        self._reached, self._loaded, self._named = state, state, None
        self._outdate()

    def position(self, schedule: Schedule) -> State:
        """What a saved state holds."""
        if self._named is None:
            return self._reached
        if self._loaded and self._loaded.epoch - self._named in (0, not self._loaded.offset):
            return self._loaded
        if self._reached[:2] == (self._named, 0):
            return self._reached
        return schedule.start(self._named)

    def begin(self, schedule: Schedule, world_size: int) -> Pass:
        start = self.position(schedule)
        if self._named is not None and start.epoch != self._named:
            # The state was saved as the named epoch ended, so nothing of it is left.
            current = Pass(State(self._named), start)
        else:
            if self._latest is not None:
                start = self._after(self._latest, schedule, world_size)
            current = Pass(start, start)
            if not schedule.steps(start):
                current.state = schedule.start(start.epoch + 1)
        if self._loaded not in (start, current.state) or current.finished:
            self._loaded = None
        self._reached, self._named = current.state, None
        self._latest = current
        self._open = [*self._open[-7:], current]
        return current

    def advance(self, current: Pass, after: State) -> None:
        current.state = after
        current.taken += 1
        if not current.outdated:
            self._reached, self._latest = after, current
            if current.taken > 1:  # more than a peek
                self._loaded = None

    def exhaust(self, current: Pass) -> None:
        current.exhausted = True
        if not current.outdated:
            self._loaded = None

    def _after(self, last: Pass, schedule: Schedule, world_size: int) -> State:
        peeked = last.taken == 1 and not last.exhausted
        if last.finished and not (peeked and world_size > 1):
            self._restarts = 0
            return last.state
        if not last.taken:
            return last.start
        if world_size == 1:
            return schedule.start(last.start.epoch + 1)
        # Perhaps only this rank left early. Starting again keeps it with the others either way.
        self._restarts += 1
        if self._restarts == _RESTARTS_BEFORE_WARNING:
            warnings.warn(
                f"epoch {last.start.epoch} has been left early and started again {self._restarts} "
                "times, with the same batches. Call loader.set_epoch(n) on every rank before "
                "each pass",
                stacklevel=5,
            )
        return last.start

    def _outdate(self) -> None:
        for current in self._open:
            current.outdated = True
        self._open, self._latest, self._restarts = [], None, 0
