"""mix="ready": each source has its own order, and batches come as they are finished."""

from collections.abc import Sequence

from dataserver_client.protocol.messages import Claim, Take
from dataserver_client.sampling.base import (
    BatchClaim,
    BatchRequest,
    EpochEnded,
    FirstComeSampler,
    SamplerState,
)
from dataserver_client.sampling.sharded import ShardedBatchSampler
from dataserver_client.sampling.work_queue import QueueClient, numbered_step


class InterleavedSampler(FirstComeSampler):
    """Has one stream for each source, which repeats without end in full batches.

    `epochs` only decides how many steps and rows an epoch has. A source is None if the loader
    reads none of its records. With a `queue`, the daemon numbers each source's batches.
    """

    endless = True

    def __init__(
        self,
        epochs: ShardedBatchSampler,
        sources: Sequence[ShardedBatchSampler | None],
        queue: QueueClient | None = None,
    ) -> None:
        self._epochs = epochs
        self._sources = [(number, source) for number, source in enumerate(sources) if source]
        self._source_count = len(sources)
        self._queue = queue
        self._next: list[int] = []  # the number of each stream's next batch
        self.streams = len(self._sources)

    def restart(self, state: SamplerState) -> None:
        """After a resume, each source goes on from about where it would have been."""
        lengths = [len(source.records) for _, source in self._sources]
        rounds = state.epoch + state.offset / sum(lengths)
        step_rows = self._epochs.batch_size * self._epochs.world_size
        self._next = self._next or [int(rounds * length / step_rows) for length in lengths]

    def draw(self, stream: int, state: SamplerState, last: BatchRequest | None) -> BatchRequest:
        source_number, source = self._sources[stream]
        if self._queue:
            number = self._queue.ask(Claim(source_number)).number or 0
        else:
            number = self._next[stream]
            self._next[stream] += 1
        start, length = number * source.batch_size * source.world_size, source.order.length
        indices, _ = source.step(SamplerState(*divmod(start, length)))
        indices = indices._replace(positions=indices.positions * self._source_count + source_number)
        # With this priority, each source is read once per epoch, as long as the disks keep up.
        claim, priority = (source_number, number), start / length
        return BatchRequest(
            indices, source.records, state._replace(offset=-1), None, claim, priority
        )

    def accept(
        self, claim: BatchClaim, state: SamplerState
    ) -> tuple[int | None, SamplerState] | None:
        if self._queue is None:
            indices, after = self._epochs.step(state)
            return len(indices.records), after
        steps = self._epochs.steps(SamplerState(0))
        turn = self._queue.ask(Take(*claim, state.epoch, steps))
        if turn.over:
            raise EpochEnded
        if turn.number is None:
            return None
        is_last = turn.number == steps - 1
        rows = len(numbered_step(self._epochs, state.epoch, steps - 1).records) if is_last else None
        return rows, SamplerState(state.epoch)

    def close(self) -> None:
        if self._queue:
            self._queue.close()
