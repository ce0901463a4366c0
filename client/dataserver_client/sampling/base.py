"""What every schedule offers."""

from typing import NamedTuple, Protocol

from dataserver_client.common.schema import Indices


class SamplerState(NamedTuple):
    """How far all ranks together have come. Valid for any world size and batch size."""

    epoch: int
    offset: int = 0
    carry: int = 0  # how far earlier passes ran on beyond their epochs, under last="wrap"


class BatchIndices(NamedTuple):
    """One rank's batch. A position, epoch * length + offset, decides a row's random draws."""

    records: Indices
    positions: Indices
    epoch: int = 0
    soon: Indices | None = None  # records that later steps will want, for the disk's sake
    repeats: int = 0  # how many of the last rows are padding


class BatchSampler(Protocol):
    def start(self, epoch: int) -> SamplerState: ...

    def steps(self, state: SamplerState) -> int:
        """How many steps remain in the pass: the same on every rank."""

    def step(self, state: SamplerState) -> tuple[BatchIndices, SamplerState]:
        """The next step, and the state after it, which is in the next epoch if the pass ends."""

    def candidates(self) -> Indices | range:
        """The records that may stand in for a bad one."""
