"""Visits the batches of one rank's plan. A state's offset counts batches, not records."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from dataserver_client.common.hashing import ORDER
from dataserver_client.common.schema import Indices
from dataserver_client.errors import UsageError
from dataserver_client.sampling.base import BatchIndices, SamplerState
from dataserver_client.sampling.permutations import Sequential, Shuffled

if TYPE_CHECKING:
    from dataserver_client.planning import Plan


class ClusteredSampler:
    """A BatchSampler over a plan that was made for `records`, of a dataset of `length`.

    A daemon makes no empty batch, so an empty step asks for one record, to learn a row's shape.
    """

    def __init__(
        self, plan: "Plan", records: Indices, length: int, shuffle_seed: int | None = None
    ) -> None:
        self.plan = dataclasses.replace(plan, order=records[plan.order])
        # These are copies, since the trainer may change the plan.
        self.order, self.ranges = self.plan.order.copy(), tuple(plan.ranges)
        self._last_epoch: int | None = None
        self._length = length
        self._any_record = (self.order if len(self.order) else records)[:1]
        count = len(self.ranges)
        self._visits = (
            Sequential(count) if shuffle_seed is None else Shuffled(count, shuffle_seed, ORDER)
        )

    def first_epoch(self) -> Self:
        """A copy with no steps after epoch 0, so that nothing is prefetched beyond that."""
        once = copy.copy(self)
        once._last_epoch = 0
        return once

    def start(self, epoch: int) -> SamplerState:
        return SamplerState(epoch)

    def steps(self, state: SamplerState) -> int:
        if state.offset >= len(self.ranges):
            raise UsageError(
                f"the state is at batch {state.offset} of an epoch of {len(self.ranges)}, so it is "
                f"damaged. Go on with set_epoch({state.epoch})"
            )
        over = self._last_epoch is not None and state.epoch > self._last_epoch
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
        records = self.order[rows.start : rows.stop] if rows else self._any_record
        # A record's random draws then depend on neither the plan nor the order of the visits.
        return BatchIndices(records, records + epoch * self._length, epoch)
