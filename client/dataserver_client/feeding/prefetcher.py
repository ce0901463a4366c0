"""Keeps a schedule's next steps on order, across the end of an epoch too."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from dataserver_client.errors import DataServerError, UsageError
from dataserver_client.feeding.fetcher import Fetcher, HostBatch, Ticket
from dataserver_client.schedules.base import Schedule, State


class Cancelled(DataServerError):
    """A wait was called off by its own process."""


class Feed(Protocol):
    """Use from one thread. `take` works again after a DataServerError; `close` may be repeated."""

    def take(
        self, state: State, cancelled: Callable[[], bool] | None = None
    ) -> tuple[HostBatch, State]:
        """The batch of the step at `state`, and the state after it.

        Quick if `state` is what the last call returned; any other drops what was prefetched.
        """

    def close(self) -> None: ...


class _Planned(NamedTuple):
    state: State
    ticket: Ticket
    after: State


class Prefetcher:
    """Needs no thread: the Wants are with the daemon, and ZeroMQ queues the answers."""

    def __init__(self, fetcher: Fetcher, schedule: Schedule, depth: int) -> None:
        self._fetcher = fetcher
        self._schedule = schedule
        self._depth = depth
        self._planned: deque[_Planned] = deque()

    def take(
        self, state: State, cancelled: Callable[[], bool] | None = None
    ) -> tuple[HostBatch, State]:
        while self._planned and self._planned[0].state != state:
            self._fetcher.abandon(self._planned.popleft().ticket)
        if not self._planned:
            self._plan(state)
            self._fill(self._planned[-1].after)
        head = self._planned[0]
        self._fetcher.pump(wait=False)
        while head.ticket.answer is None:
            if cancelled and cancelled():
                raise Cancelled
            self._fetcher.pump(wait=True)
        self._planned.popleft()
        batch = self._fetcher.collect(head.ticket)
        self._fill(self._planned[-1].after if self._planned else head.after)
        return batch, head.after

    def _fill(self, state: State) -> None:
        while len(self._planned) < self._depth:
            try:
                if not state.offset and not self._schedule.steps(state):
                    return
            except UsageError:
                return  # raised in its turn, when that pass begins
            state = self._plan(state)

    def _plan(self, state: State) -> State:
        step, after = self._schedule.step(state)
        self._planned.append(
            _Planned(state, self._fetcher.ask(step, self._schedule.candidates()), after)
        )
        return after

    def close(self) -> None:
        self._planned.clear()
        self._fetcher.close()
