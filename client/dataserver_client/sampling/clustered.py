"""Visits the batches of one rank's plan. A state's offset counts batches, not records."""

from typing import TYPE_CHECKING

import numpy as np

from dataserver_client.common.hashing import ORDER
from dataserver_client.common.schema import Indices
from dataserver_client.errors import UsageError
from dataserver_client.sampling.base import BatchIndices, SamplerState
from dataserver_client.sampling.permutations import Sequential, Shuffled

if TYPE_CHECKING:
    from dataserver_client.planning import Plan


class ClusteredSampler:
    """A daemon makes no empty batch, so such a step asks for `stand_in`, to learn a row's form."""

    def __init__(
        self, plan: "Plan", length: int, stand_in: int, shuffle_seed: int | None = None
    ) -> None:
        self.plan = plan
        # Copies, since the trainer may do as it likes with the plan.
        self.order, self.ranges = plan.order.copy(), tuple(plan.ranges)
        self.last_epoch: int | None = None
        self._length = length
        self._stand_in = np.array([stand_in], np.int64)
        count = len(self.ranges)
        self._visits = (
            Sequential(count) if shuffle_seed is None else Shuffled(count, shuffle_seed, ORDER)
        )

    def start(self, epoch: int) -> SamplerState:
        return SamplerState(epoch)

    def steps(self, state: SamplerState) -> int:
        if state.offset >= len(self.ranges):
            raise UsageError(
                f"the state is at batch {state.offset} of an epoch of {len(self.ranges)}, so it is "
                f"damaged. Go on with set_epoch({state.epoch})"
            )
        over = self.last_epoch is not None and state.epoch > self.last_epoch
        return 0 if over else len(self.ranges) - state.offset

    def step(self, state: SamplerState) -> tuple[BatchIndices, SamplerState]:
        return self.step_of(self.rows(state), state.epoch), self.after(state)

    def candidates(self) -> Indices:
        return self.order

    def rows(self, state: SamplerState) -> range:
        """The place in the plan of the batch that comes at `state`."""
        return self.ranges[int(self._visits.items(state.epoch, np.array([state.offset]))[0])]

    def after(self, state: SamplerState) -> SamplerState:
        epochs, offset = divmod(state.offset + 1, len(self.ranges))
        return SamplerState(state.epoch + epochs, offset)

    def step_of(self, rows: range, epoch: int) -> BatchIndices:
        records = self.order[rows.start : rows.stop] if rows else self._stand_in
        # A record's random draws then depend on neither the plan nor the order of the visits.
        return BatchIndices(records, records + epoch * self._length, epoch)
