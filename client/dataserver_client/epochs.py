"""Decides where each pass over a loader begins, and remembers how far the trainer has come."""

import warnings
from dataclasses import dataclass

from dataserver_client.sampling.base import BatchSampler, SamplerState

_RESTARTS_BEFORE_WARNING = 3


@dataclass(eq=False)
class EpochProgress:
    """One pass over a loader."""

    start: SamplerState
    state: SamplerState
    loads: int = 0  # This counts the states loaded before the pass. Loading another outdates it.
    taken: int = 0
    exhausted: bool = False  # The pass has raised StopIteration.

    @property
    def finished(self) -> bool:
        return self.state.epoch != self.start.epoch


class EpochTracker:
    """Follows one loader's passes, `set_epoch` calls and loaded states. It does no I/O."""

    def __init__(self) -> None:
        self._reached = SamplerState(0)
        self._named_epoch: int | None = None  # what set_epoch chose for the next pass
        self._continued = False  # whether an earlier pass has gone on since set_epoch
        self._loaded: SamplerState | None = None
        self._loads = 0
        self._latest: EpochProgress | None = None
        self._restarts = 0

    def set_epoch(self, epoch: int) -> None:
        self._named_epoch, self._continued, self._restarts = epoch, False, 0

    def load(self, state: SamplerState) -> None:
        self._reached, self._loaded, self._named_epoch = state, state, None
        self._latest, self._restarts = None, 0
        self._loads += 1

    def position(self, sampler: BatchSampler) -> SamplerState:
        """The position that a saved state holds."""
        if self._named_epoch is None or self._continued:
            return self._reached
        return self._start_of(self._named_epoch, sampler)

    def begin(self, sampler: BatchSampler, world_size: int) -> EpochProgress:
        if self._named_epoch is not None:
            start = self._start_of(self._named_epoch, sampler)
        elif self._latest is not None:
            start = self._after(self._latest, sampler, world_size)
        else:
            start = self._reached
        current = EpochProgress(start, start, self._loads)
        if self._named_epoch is not None and start.epoch != self._named_epoch:
            # The state was saved as the named epoch ended, so nothing of it is left.
            current.start = SamplerState(self._named_epoch)
        elif not sampler.steps(start):
            current.state = sampler.start(start.epoch + 1)
        if self._loaded != start or current.finished:
            self._loaded = None
        self._reached, self._named_epoch, self._latest = current.state, None, current
        return current

    def advance(self, current: EpochProgress, after: SamplerState) -> None:
        current.state = after
        current.taken += 1
        if current.loads == self._loads:
            self._reached, self._latest, self._continued = after, current, True
            if current.taken > 1:  # The trainer did more than peek at the first batch.
                self._loaded = None

    def exhaust(self, current: EpochProgress) -> None:
        current.exhausted = True
        if current.loads == self._loads:
            self._loaded = None

    def _start_of(self, epoch: int, sampler: BatchSampler) -> SamplerState:
        loaded = self._loaded
        if loaded and (loaded.epoch == epoch or loaded[:2] == (epoch + 1, 0)):
            return loaded
        # Under last="wrap", only the position reached has the exact carry from earlier epochs.
        return self._reached if self._reached[:2] == (epoch, 0) else sampler.start(epoch)

    def _after(self, last: EpochProgress, sampler: BatchSampler, world_size: int) -> SamplerState:
        peeked = last.taken == 1 and not last.exhausted
        if last.finished and not (peeked and world_size > 1):
            self._restarts = 0
            return last.state
        if not last.taken:
            return last.start
        if world_size == 1:
            return sampler.start(last.start.epoch + 1)
        # Perhaps only this rank left the loop early. Restarting the epoch keeps it in step with the
        # other ranks either way.
        self._restarts += 1
        if self._restarts == _RESTARTS_BEFORE_WARNING:
            warnings.warn(
                f"the loop over epoch {last.start.epoch} has been left early and started again "
                f"{self._restarts} times, with the same batches. Call loader.set_epoch(n) on "
                "every rank before each loop",
                stacklevel=5,
            )
        return last.start
