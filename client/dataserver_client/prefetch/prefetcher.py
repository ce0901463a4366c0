"""Keeps a schedule's next steps on order, across the end of an epoch too."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from dataserver_client.errors import DataServerError, UsageError
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch, PendingBatch
from dataserver_client.sampling.base import BatchIndices, BatchSampler, SamplerState

_STEPS_AHEAD, _ROWS_AHEAD = 15, 8192


class Cancelled(DataServerError):
    """A wait was called off by its own process."""


class BatchSource(Protocol):
    """Use from one thread. `take` works again after a DataServerError; `close` may be repeated."""

    def take(
        self, state: SamplerState, cancelled: Callable[[], bool] | None = None
    ) -> tuple[HostBatch, SamplerState]:
        """The batch of the step at `state`, and the state after it.

        Quick if `state` is what the last call returned; any other drops what was prefetched.
        """

    def close(self) -> None: ...


class _Planned(NamedTuple):
    state: SamplerState
    ticket: PendingBatch
    after: SamplerState


class Prefetcher:
    """Needs no thread: the Wants are with the daemon, and ZeroMQ queues the answers."""

    def __init__(self, fetcher: Fetcher, schedule: BatchSampler, depth: int) -> None:
        self._fetcher = fetcher
        self._schedule = schedule
        self._depth = depth
        self._planned: deque[_Planned] = deque()
        self._ahead: deque[tuple[SamplerState, tuple[BatchIndices, SamplerState]]] = deque()
        self._reached: SamplerState | None = None
        self._in_a_row = 0

    def take(
        self, state: SamplerState, cancelled: Callable[[], bool] | None = None
    ) -> tuple[HostBatch, SamplerState]:
        while self._planned and self._planned[0].state != state:
            self._fetcher.abandon(self._planned.popleft().ticket)
        if not self._planned:
            self._plan(state)
            self._fill(self._planned[-1].after)
        head = self._planned[0]
        if head.ticket.answer is None:  # answers are cheaper to read several at a time
            self._fetcher.pump(wait=False)
        while head.ticket.answer is None:
            if cancelled and cancelled():
                raise Cancelled
            self._fetcher.pump(wait=True)
        self._planned.popleft()
        batch = self._fetcher.collect(head.ticket)
        self._fill(self._planned[-1].after if self._planned else head.after)
        return batch, head.after

    def _fill(self, state: SamplerState) -> None:
        while len(self._planned) < self._depth:
            try:
                if not state.offset and not self._schedule.steps(state):
                    return
            except UsageError:
                return  # raised in its turn, when that pass begins
            state = self._plan(state)

    def _plan(self, state: SamplerState) -> SamplerState:
        step, after = self._step(state)
        self._planned.append(
            _Planned(state, self._fetcher.ask(step, self._schedule.candidates()), after)
        )
        return after

    def _step(self, state: SamplerState) -> tuple[BatchIndices, SamplerState]:
        """Worked out several at a time: after a training step, the CPU's caches are cold."""
        ahead = self._ahead
        if ahead and ahead[0][0] == state:
            return ahead.popleft()[1]
        ahead.clear()
        first = latest = self._schedule.step(state)
        self._in_a_row = self._in_a_row + 1 if state == self._reached else 0
        for _ in range(
            min(self._in_a_row, _STEPS_AHEAD, _ROWS_AHEAD // (len(first[0].records) + 1))
        ):
            if latest[1].epoch != state.epoch:
                break
            ahead.append((latest[1], latest := self._schedule.step(latest[1])))
        self._reached = latest[1]
        return first

    def close(self) -> None:
        self._planned.clear()
        self._fetcher.close()
