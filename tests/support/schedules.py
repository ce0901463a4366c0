"""Schedules without a daemon."""

from types import SimpleNamespace

from dataserver_client.sampling.base import SamplerState
from dataserver_client.sampling.factory import choose_order, subset
from dataserver_client.sampling.sharded import ShardedBatchSampler


def opened(length, weights=None, record_bytes=1000):
    """`length` is a list for several sources."""
    parts = length if isinstance(length, list) else [length]
    defaults = {"mix": "weighted", "weights": weights} if weights else {}
    return SimpleNamespace(
        length=sum(parts),
        part_lengths=parts,
        defaults=defaults,
        record_bytes=record_bytes,
        spans=(),
    )


def dealt(
    length, batch, rank=0, world=1, last="even", *, shuffle=False, records=None, seed=0, **data
):
    facts = opened(length, **data)
    order, records = choose_order(facts, subset(records, facts.length), shuffle, seed)
    return ShardedBatchSampler(order, records, batch, rank, world, last)


def one_pass(schedule, state):
    """Its steps and the state after it. Checks that `steps` counts down to the pass's end."""
    steps, epoch = [], state.epoch
    for left in range(schedule.steps(state), 0, -1):
        assert (state.epoch, schedule.steps(state)) == (epoch, left)
        step, state = schedule.step(state)
        steps.append(step)
    assert not steps or state[:2] == (epoch + 1, 0)
    return steps, state


def job(length, batch, world, last, state=None, **arguments):
    """Each rank's steps in one pass."""
    ranks = [dealt(length, batch, rank, world, last, **arguments) for rank in range(world)]
    passes = [one_pass(schedule, state or SamplerState(0)) for schedule in ranks]
    assert len({after for _, after in passes}) == 1
    return [steps for steps, _ in passes]


def records_of(ranks):
    """All ranks' records, in the order in which they were dealt."""
    return [
        int(step.records[row])
        for steps in zip(*ranks, strict=True)
        for row in range(len(steps[0].records))
        for step in steps
        if row < len(step.records)
    ]
