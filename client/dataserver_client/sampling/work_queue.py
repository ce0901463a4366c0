"""queue="name": loaders share one cursor, and each batch goes to whichever is free first.

A loader claims batches in order to prefetch them, but it owns a batch only once it has taken it,
just before the trainer gets it. Until then any loader with no work left may take that batch. So
each batch goes to exactly one trainer, and no trainer waits for a slow or dead trainer.
"""

import threading

from dataserver_client.connection.control import ControlClient
from dataserver_client.errors import ProtocolError, UnavailableError
from dataserver_client.protocol.messages import Claim, Join, Request, Take, Turn
from dataserver_client.sampling.base import (
    BatchClaim,
    BatchIndices,
    BatchRequest,
    EpochEnded,
    FirstComeSampler,
    SamplerState,
)
from dataserver_client.sampling.sharded import ShardedBatchSampler

_TIMEOUT_S = 30.0


class QueueClient:
    """A loader's membership of a queue. The trainer and a device's copy thread both use it."""

    def __init__(self, endpoint: str, join: Join, timeout_s: float | None) -> None:
        self._control = ControlClient(endpoint, timeout_s or _TIMEOUT_S)
        self._lock = threading.Lock()
        self._name = join.queue
        try:
            self.daemon = self.ask(join).daemon
        except BaseException:
            self._control.close()
            raise

    def ask(self, request: Request) -> Turn:
        with self._lock:
            try:
                reply = self._control.ask(request)
            except UnavailableError as error:
                raise UnavailableError(
                    f"queue {self._name!r} has lost its daemon, and with it the record of which "
                    f"batches were taken. Start its trainers again. ({error})"
                ) from None
        if not isinstance(reply, Turn):
            raise ProtocolError(f"a queue answered with {type(reply).__name__}")
        return reply

    def close(self) -> None:
        with self._lock:
            self._control.close()


def numbered_step(order: ShardedBatchSampler, epoch: int, number: int) -> BatchIndices:
    return order.step(order.start(epoch)._replace(offset=number * order.batch_size))[0]


class QueueSampler(FirstComeSampler):
    """Requests the steps of `order` that the queue gives to this loader."""

    def __init__(self, order: ShardedBatchSampler, queue: QueueClient) -> None:
        self._order = order
        self._queue = queue

    def draw(
        self, stream: int, state: SamplerState, last: BatchRequest | None
    ) -> BatchRequest | None:
        for epoch in range(last.state.epoch if last else state.epoch, state.epoch + 2):
            if request := self._claim(epoch, idle=False):
                return request
        return None

    def draw_due(self, state: SamplerState) -> BatchRequest:
        if request := self._claim(state.epoch, idle=True):
            return request
        raise EpochEnded

    def restart(self, state: SamplerState) -> None:
        self._queue.ask(Claim(state.epoch, 0, afresh=True))

    def accept(self, claim: BatchClaim, state: SamplerState) -> tuple[None, SamplerState] | None:
        turn = self._queue.ask(Take(*claim, state.epoch, self._steps()))
        return None if turn.number is None else (None, SamplerState(state.epoch))

    def close(self) -> None:
        self._queue.close()

    def _steps(self) -> int:
        return self._order.steps(SamplerState(0))

    def _claim(self, epoch: int, idle: bool) -> BatchRequest | None:
        """An `idle` loader may be given a batch that another has claimed but not taken."""
        number = self._queue.ask(Claim(epoch, self._steps(), idle)).number
        if number is None:
            return None
        indices, due = numbered_step(self._order, epoch, number), SamplerState(epoch, -1)
        return BatchRequest(indices, self._order.candidates(), due, claim=(epoch, number))
