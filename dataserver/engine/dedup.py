"""Makes equal batches once, for jobs that have the same recipe and seed.

Ranks of one job have the same recipe too, but never ask for the same batch. So nothing is kept
until one loader is seen to ask for what another has asked for. The two are then peers.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from dataserver.engine.batch import Batch, BatchOwner, FinishedBatch, LoaderQueue, Outcome
from dataserver.engine.memory import Budget, SharedBuffer
from dataserver.engine.scheduler import Scheduler
from dataserver_client.errors import DataServerError
from dataserver_client.protocol.messages import Want

_Key: TypeAlias = tuple[bytes, bytes, int, bytes]

_REMEMBERED_WANTS = 512  # A loader that is further behind than this makes its own batches.
_KEPT_BYTES = 2 << 30
_LATECOMERS_S = 1.0  # The jobs of a sweep start one after another.


class SharedBatch:
    """A batch in memory that no client can write to. Each loader that wants it gets a copy."""

    def __init__(
        self, buffer: SharedBuffer, budget: Budget, on_made: Callable[[Batch, Outcome], None]
    ) -> None:
        self.buffer = buffer
        self.maker: Batch | None = None
        self.finished: FinishedBatch | None = None
        self.followers: list[Batch] = []
        self.takers: set[LoaderQueue] = set()
        self._budget = budget
        self._on_made = on_made

    def allocate(self, batch: Batch, size: int) -> SharedBuffer:
        if size > self.buffer.size:  # The layout has changed meanwhile.
            larger = SharedBuffer(self._budget, "shared", size)
            self.buffer.release()
            self.buffer = larger
        return self.buffer.hold()

    def deliver(self, batch: Batch, outcome: Outcome) -> None:
        self._on_made(batch, outcome)


class BatchDeduplicator:
    """Submits the Wants of one recipe's loaders to the scheduler."""

    def __init__(self, scheduler: Scheduler, budget: Budget, counts: Counter[str]) -> None:
        self._scheduler = scheduler
        self._budget = budget
        self._counts = counts
        self._asked: dict[LoaderQueue, dict[int, None]] = {}
        self._shared: dict[_Key, SharedBatch] = {}
        self._spare: list[SharedBuffer] = []
        self._paired_at = 0.0

    def join(self, loader: LoaderQueue) -> None:
        self._asked[loader] = {}

    def leave(self, loader: LoaderQueue) -> None:
        del self._asked[loader]
        loader.peers.clear()
        for other in self._asked:
            other.peers.pop(loader, None)
        self._prune()

    def submit(self, loader: LoaderQueue, want: Want, owner: BatchOwner) -> Batch:
        key = _key_of(want)
        behind = self._note(loader, hash(key))
        shared = self._shared.get(key)
        if loader.peers:
            self._counts["lookups"] += 1
            self._counts["hits"] += shared is not None
            shared = shared or self._share(loader, want, key, behind)
        batch = Batch(loader, want, owner, "following" if shared else "queued")
        batch.behind = behind
        self._scheduler.submit(batch)
        if shared:
            shared.takers.add(loader)
            if shared.finished:
                self._scheduler.offer(batch, shared.finished)
                self._prune()
            else:
                shared.followers.append(batch)
        return batch

    def _note(self, loader: LoaderQueue, digest: int) -> bool:
        """Remember a Want, and return whether another loader has asked for the same before."""
        asked, peers = self._asked[loader], loader.peers
        asked[digest] = None
        if len(asked) > _REMEMBERED_WANTS:
            del asked[next(iter(asked))]
        for other in list(peers):
            peers[other] -= 1
            if not peers[other]:
                del peers[other]
        ahead = [x for x, theirs in self._asked.items() if digest in theirs and x is not loader]
        for other in ahead:
            if other not in peers:
                self._paired_at = time.monotonic()
            peers[other] = other.peers[loader] = _REMEMBERED_WANTS
        return bool(ahead)

    def _share(
        self, loader: LoaderQueue, want: Want, key: _Key, behind: bool
    ) -> SharedBatch | None:
        if loader.recipe.layout.specs is None:
            return None
        sizes = self._scheduler.slot_sizes(loader.recipe, len(want.records))
        buffer = self._find_buffer(sum(sizes))
        if buffer is None:
            return None
        shared = self._shared[key] = SharedBatch(buffer, self._budget, self._on_made)
        shared.maker = Batch(loader, want, shared)
        shared.maker.behind, shared.maker.counted_rows = behind, 0  # Its follower is counted.
        self._scheduler.submit(shared.maker)
        return shared

    def _on_made(self, maker: Batch, outcome: Outcome) -> None:
        key = _key_of(maker.want)
        shared = self._shared[key]
        followers = [batch for batch in shared.followers if not batch.ended]
        shared.followers, shared.maker = [], None
        if isinstance(outcome, DataServerError):
            self._discard(key)
            for batch in followers:
                self._scheduler.end(batch, outcome)
            return
        first = FinishedBatch(outcome, shared.buffer, maker.size)
        # The time that the batch took counts only for the first loader to take it.
        shared.finished = first._replace(made=dataclasses.replace(outcome, busy_s={}))
        for number, batch in enumerate(followers):
            self._scheduler.offer(batch, shared.finished if number else first)
        self._prune()

    def _find_buffer(self, size: int) -> SharedBuffer | None:
        budget = self._budget
        full = (
            budget.used["shared"] + size > min(_KEPT_BYTES, budget.total // 8)
            or budget.files["shared"] >= budget.descriptor_limit // 16
            or budget.cache_room < size
            or not budget.has_persistent_room(size)
        )
        while True:
            for buffer in [buffer for buffer in self._spare if buffer.holders == 1]:
                self._spare.remove(buffer)
                if buffer.size >= size:
                    return buffer
                buffer.release()
            oldest = next((key for key, shared in self._shared.items() if shared.finished), None)
            if not full or oldest is None:
                return None if full else SharedBuffer(budget, "shared", size)
            self._discard(oldest)

    def _prune(self) -> None:
        """Discard the batches that no loader is likely to ask for."""
        sharers = {loader for loader in self._asked if loader.peers}
        if sharers and time.monotonic() - self._paired_at < _LATECOMERS_S:
            return
        for key, shared in list(self._shared.items()):
            expected = {peer for taker in shared.takers & sharers for peer in taker.peers}
            if expected <= shared.takers and all(batch.ended for batch in shared.followers):
                self._discard(key)
        while len(self._spare) > 4 * len(sharers):
            self._spare.pop().release()

    def _discard(self, key: _Key) -> None:
        shared = self._shared.pop(key)
        if shared.maker:
            self._scheduler.end(shared.maker, None)
        self._spare.append(shared.buffer)


def _key_of(want: Want) -> _Key:
    on_host = b"" if want.on_host is None else want.on_host.tobytes()
    return want.records.tobytes(), want.positions.tobytes(), want.epoch, on_host
