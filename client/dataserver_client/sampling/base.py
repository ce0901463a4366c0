"""The two interfaces of a sampler: an epoch's order, and what a prefetcher requests next."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol, TypeAlias

from dataserver_client.common.schema import Columns, Indices
from dataserver_client.errors import DataServerError

# This names a first-come batch by its epoch or source, and its number there.
BatchClaim: TypeAlias = tuple[int, int]


class SamplerState(NamedTuple):
    """How far all ranks together have come. It is valid for any world size and batch size."""

    epoch: int
    offset: int = 0
    carry: int = 0  # how far earlier passes ran on beyond their epochs, under last="wrap"


class BatchIndices(NamedTuple):
    """One rank's batch. A position, epoch * length + offset, decides a row's random draws."""

    records: Indices
    positions: Indices
    epoch: int = 0
    soon: Indices | None = None  # records that later steps will need, to be read ahead
    repeats: int = 0  # how many of the last rows are padding
    columns: Columns | None = None  # made by the client, and added to the daemon's
    candidates: Indices | None = None  # if only these may replace a bad record of this batch


class BatchSampler(Protocol):
    """An order that can be replayed: a step's indices depend on its state alone."""

    def start(self, epoch: int) -> SamplerState: ...

    def steps(self, state: SamplerState) -> int:
        """How many steps remain in the pass. The number is the same on every rank."""

    def step(self, state: SamplerState) -> tuple[BatchIndices, SamplerState]:
        """The next step, and the state after it, which is in the next epoch if the pass ends."""

    def candidates(self) -> Indices | range:
        """The records that may replace a bad one."""


class BatchRequest(NamedTuple):
    """A batch that a prefetcher is to request."""

    indices: BatchIndices
    candidates: Indices | range  # the records that may replace a bad one
    # The batch is due at this state. For a first-come batch, only the epoch is known.
    state: SamplerState
    after: SamplerState | None = None  # None for a first-come batch, which counts as one step
    claim: BatchClaim | None = None
    priority: float = 0.0  # of several streams' finished batches, the lowest comes first


class EpochEnded(DataServerError):
    """A sampler that cannot know an epoch's length in advance has reached the epoch's end."""


class RequestSampler(ABC):
    """Tells a prefetcher what to request. Each of its streams is delivered in order."""

    streams = 1

    @abstractmethod
    def draw(
        self, stream: int, state: SamplerState, last: BatchRequest | None
    ) -> BatchRequest | None:
        """The request that follows `last`, or else the one for `state`. None if there is none yet.

        `state` is where the trainer stands, and `last` is the stream's latest request in flight.
        """

    def draw_due(self, state: SamplerState) -> BatchRequest:
        """Called when the trainer needs a batch of this epoch and `draw` has given none."""
        raise EpochEnded

    def restart(self, state: SamplerState) -> None:  # noqa: B027
        """Called before the first request, and after a jump has dropped all that were in flight."""


class FirstComeSampler(RequestSampler):
    """A sampler whose batches get their place in an epoch only as the trainer takes them."""

    endless = False  # whether its streams run on across epochs

    @abstractmethod
    def accept(
        self, claim: BatchClaim, state: SamplerState
    ) -> tuple[int | None, SamplerState] | None:
        """Make a batch the step at `state`. Call this on the trainer's thread.

        Returns the most rows that the step may have and the state after it, or None if another
        trainer has taken the batch. Raises EpochEnded if the epoch has had all its steps.
        """

    def close(self) -> None:
        """Leave the shared queue, if there is one."""
