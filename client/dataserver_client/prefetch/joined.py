"""Requests many small batches as one, since a request costs far more than copying their rows.

A row depends only on its record and position, so the batches are the same either way.
"""

from collections import deque

from dataserver_client.common.schema import Indices
from dataserver_client.connection.server_pool import Cancel
from dataserver_client.errors import DatasetError
from dataserver_client.prefetch.fetcher import HostBatch
from dataserver_client.prefetch.prefetcher import BatchSource
from dataserver_client.protocol.messages import Opened
from dataserver_client.sampling.base import BatchIndices, SamplerState
from dataserver_client.sampling.sharded import ShardedBatchSampler

_JOINED_BYTES, _JOINED_ROWS = 2 << 20, 8192
# An epoch's last steps may be short or padded, so they are requested one by one.
_LAST_STEPS = 2


def steps_to_join(opened: Opened, batch_size: int) -> int:
    """Return how many steps to join. That needs rows of one size that can never be bad."""
    if not opened.defaults.get("join_steps") or opened.draws:
        return 1
    return max(min(_JOINED_BYTES // max(opened.record_bytes, 1), _JOINED_ROWS) // batch_size, 1)


class JoinedSampler:
    """Each of its steps is up to `most` full steps of another sampler."""

    def __init__(self, sampler: ShardedBatchSampler, most: int) -> None:
        self._sampler, self._most = sampler, most
        self.start, self.steps = sampler.start, sampler.steps

    def step(self, state: SamplerState) -> tuple[BatchIndices, SamplerState]:
        count = min(self._sampler.steps(state) - _LAST_STEPS, self._most)
        return self._sampler.step(state, max(count, 1))

    def candidates(self) -> Indices | range:
        return self._sampler.candidates()


class SplitStage:
    """Hands out the batches that a JoinedSampler's batch is made of, as views of it."""

    def __init__(self, source: BatchSource, sampler: ShardedBatchSampler) -> None:
        self._source = source
        self._rows, self._span = sampler.batch_size, sampler.batch_size * sampler.world_size
        self._ready: deque[tuple[HostBatch, SamplerState]] = deque()
        self._expected: SamplerState | None = None

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        if not self._ready or state != self._expected:
            self._ready.clear()
            self._split(state, *self._source.take(state, cancelled))
        step = self._ready.popleft()
        self._expected = step[1]
        return step

    def _split(self, state: SamplerState, joined: HostBatch, after: SamplerState) -> None:
        rows, columns = self._rows, joined.columns.items()
        if after.epoch != state.epoch or after.offset - state.offset <= self._span:
            self._ready.append((joined, after))
            return
        if joined.bad:  # These records cannot be bad, so the workers must be failing.
            record, bad = joined.bad[0]
            raise DatasetError(f"record {record} cannot be made: {bad.reason}")
        offset = state.offset
        for start in range(0, joined.rows, rows):
            own = {name: column[start : start + rows] for name, column in columns}
            offset += self._span
            following = SamplerState(after.epoch, offset, after.carry)
            self._ready.append((HostBatch(own, rows, [], joined.slot), following))

    def close(self) -> None:
        self._ready.clear()
        self._source.close()
