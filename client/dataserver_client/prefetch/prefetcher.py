"""Keeps a sampler's next batches in flight, across the end of an epoch too."""

from collections import deque
from typing import Protocol

from dataserver_client.connection.server_pool import Cancel, ServerPool
from dataserver_client.errors import UsageError
from dataserver_client.prefetch.fetcher import MAX_HELD, Fetcher, HostBatch, PendingBatch
from dataserver_client.protocol.messages import MAX_SLOTS
from dataserver_client.sampling.base import (
    BatchRequest,
    BatchSampler,
    EpochEnded,
    RequestSampler,
    SamplerState,
)

MAX_DEPTH = MAX_SLOTS - MAX_HELD - 1
_MAX_ADVISED_DEPTH = 256
_STEPS_AHEAD, _ROWS_AHEAD = 31, 16384


class DefaultDepth(int):
    """A prefetch depth that the user did not choose, and that the daemon's advice may raise."""


DEFAULT_DEPTH = DefaultDepth(4)


def with_advice(least: int, servers: ServerPool, streams: int = 1) -> int:
    """Return the depth for each stream that keeps the daemons' workers busy."""
    return max(least, -(-min(servers.advised_depth, _MAX_ADVISED_DEPTH) // streams))


class BatchSource(Protocol):
    """A link of the chain. Use it from one thread.

    `take` works again after a DataServerError, and `close` may be repeated.
    """

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        """The batch of the step at `state`, and the state after it.

        This is quick if `state` is what the last call returned. Any other state drops what was
        prefetched before it.
        """

    def close(self) -> None: ...


class Prefetcher:
    """Keeps `depth` requests in flight for each of a sampler's streams, and owns the fetcher.

    It needs no thread, since the Wants are with the daemon and ZeroMQ queues the answers. So the
    daemon works on while the trainer holds the GIL.

    A default depth follows the daemon's advice. While the daemon is ahead, the depth also varies by
    one either way, so that only every third step pays for reading, sending and waking threads.
    """

    def __init__(self, fetcher: Fetcher, sampler: RequestSampler, depth: int) -> None:
        self._fetcher = fetcher
        self._sampler = sampler
        self._follows_advice = isinstance(depth, DefaultDepth)
        self._most = max((MAX_SLOTS - MAX_HELD) // sampler.streams - 1, 1)
        self._depth = self._least = min(int(depth), self._most)
        self._streams: list[deque[tuple[BatchRequest, PendingBatch]]]
        self._streams = [deque() for _ in range(sampler.streams)]
        self._expected: SamplerState | None = None
        self._has_slack = False  # at the last look, every request had been answered
        # After a jump the depth only doubles at each step, since another jump may drop it all.
        self._ceiling = self._most

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        stream = self._streams[0]
        if state != self._expected or not stream or stream[0][0].state.epoch != state.epoch:
            self._seek(state)
        # Answers are read as late as possible, since they are cheaper to read together.
        is_running_low = self._has_slack and len(stream) < self._depth
        reads = stream[0][1].answer is None or is_running_low or len(self._streams) > 1
        if reads:
            stream = self._wait(cancelled)
        request, pending = stream.popleft()
        self._expected = None  # If the batch fails, its claim is then given up.
        batch = self._fetcher.collect(pending)
        after = request.after or SamplerState(state.epoch, state.offset + 1)
        if reads or not self._has_slack:
            self._fill(after, self._depth + self._has_slack)
        self._expected = after
        return (batch._replace(claim=request.claim) if request.claim else batch), after

    def close(self) -> None:
        for stream in self._streams:
            stream.clear()
        self._fetcher.close()

    def _seek(self, state: SamplerState) -> None:
        """Put a request for the step at `state` at the head of the first stream."""
        first = self._streams[0]
        if state != self._expected:
            if any(self._streams):
                self._depth = self._ceiling = self._least
            for stream in self._streams:
                while stream and stream[0][0].state != state:
                    self._fetcher.abandon(stream.popleft()[1])
            if not first:
                self._sampler.restart(state)
            self._expected = state
        self._fill(state, self._depth)
        if not first or first[0][0].state.epoch != state.epoch:
            try:
                request = self._sampler.draw_due(state)
            except EpochEnded:
                self._expected = SamplerState(state.epoch + 1)
                raise
            first.appendleft((request, self._fetcher.request(request.indices, request.candidates)))

    def _fill(self, state: SamplerState, depth: int) -> None:
        """Top the streams up in turn, so that none has to wait for another's requests."""
        is_short = True
        while is_short:
            is_short = False
            for number, stream in enumerate(self._streams):
                if len(stream) < depth and (
                    request := self._sampler.draw(number, state, stream[-1][0] if stream else None)
                ):
                    pending = self._fetcher.request(request.indices, request.candidates)
                    stream.append((request, pending))
                    is_short = is_short or len(stream) < depth

    def _wait(self, cancelled: Cancel) -> deque[tuple[BatchRequest, PendingBatch]]:
        """The stream whose batch comes next, once that has been answered."""
        streams = self._streams
        self._fetcher.wait([stream[0][1] for stream in streams], cancelled)
        if self._follows_advice:
            advised = with_advice(self._least, self._fetcher.servers, len(streams))
            self._depth = min(advised, self._ceiling)
            self._ceiling = min(2 * self._ceiling, self._most)
        if len(streams) == 1:
            self._has_slack = self._follows_advice and all(x.answer for _, x in streams[0])
            return streams[0]
        finished = (stream for stream in streams if stream[0][1].answer)
        return min(finished, key=lambda stream: stream[0][0].priority)


class OrderedRequests(RequestSampler):
    """Requests a BatchSampler's steps in their order.

    It works out many steps at once, because the CPU's caches are cold after each training step.
    """

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = sampler
        self._ahead: deque[BatchRequest] = deque()
        self._reached: SamplerState | None = None
        self._in_a_row = 0

    def draw(
        self, stream: int, state: SamplerState, last: BatchRequest | None
    ) -> BatchRequest | None:
        due = (last and last.after) or state
        if self._ahead and self._ahead[0].state == due:
            return self._ahead.popleft()
        try:
            if not due.offset and not self._sampler.steps(due):
                return None
        except UsageError:
            return None  # The error is raised again when that pass begins.
        return self.draw_due(due)

    def draw_due(self, state: SamplerState) -> BatchRequest:
        sampler, ahead = self._sampler, self._ahead
        candidates, epoch = sampler.candidates(), state.epoch
        # After a jump the look-ahead starts small, since another jump may follow.
        self._in_a_row = self._in_a_row + 1 if state == self._reached else 0
        steps, rows = min(4 * self._in_a_row, _STEPS_AHEAD) + 1, 0
        ahead.clear()
        while len(ahead) < steps and rows < _ROWS_AHEAD and state.epoch == epoch:
            indices, after = sampler.step(state)
            ahead.append(BatchRequest(indices, candidates, state, after))
            state, rows = after, rows + len(indices.records)
        self._reached = state
        return ahead.popleft()
