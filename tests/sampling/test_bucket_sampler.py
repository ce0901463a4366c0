"""The order that buckets give, for any sizes and ranks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver_client import AspectBuckets, LengthBuckets, UsageError
from dataserver_client.sampling.base import SamplerState
from dataserver_client.sampling.buckets import BucketSampler, fill_buckets

LENGTHS = st.lists(st.integers(0, 40) | st.integers(0, 6), min_size=1, max_size=120)


def samplers(lengths, ranks, max_tokens=40, seed=3, drop=False):
    records = np.arange(len(lengths))
    filled = fill_buckets(LengthBuckets(max_tokens), np.array(lengths, float), None, records)
    return [BucketSampler(filled, records, rank, ranks, seed, drop) for rank in range(ranks)]


def run(ranks, state):
    """Each step's batches and the state after it, to the epoch's end."""
    epoch, steps = state.epoch, []
    for left in range(ranks[0].steps(state), 0, -1):
        assert {rank.steps(state) for rank in ranks} == {left} and state.epoch == epoch
        batches, afters = zip(*(rank.step(state) for rank in ranks), strict=True)
        (state,) = set(afters)
        steps.append(([batch.records.tolist() for batch in batches], state))
    assert not steps or state == SamplerState(epoch + 1)
    return steps


def batches_of(steps):
    return [batch for batches, _ in steps for batch in batches]


def is_splittable(ranks, state):
    try:
        return ranks[0].steps(state) > 0
    except UsageError as error:
        assert 'last="drop"' in str(error)
        return False


@settings(max_examples=150)
@given(LENGTHS, st.integers(1, 5), st.integers(1, 5), st.integers(0, 200))
def test_every_record_comes_once_whatever_the_ranks_before_and_after(lengths, before, after, stop):
    ranks = samplers(lengths, before)
    if not is_splittable(ranks, SamplerState(2)):
        return
    steps = run(ranks, SamplerState(2))
    assert len(steps) == ranks[0].steps(SamplerState(0))
    done = steps[: stop % len(steps)]
    state, later = done[-1][1] if done else SamplerState(2), samplers(lengths, after)
    assert run(samplers(lengths, before), state) == steps[len(done) :]
    for each in (steps, done + run(later, state) if is_splittable(later, state) else steps):
        batches = batches_of(each)
        assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
        assert all(len(x) > 0 and len(x) * max(lengths[n] for n in x) <= 40 for x in batches)


def test_batches_are_full_and_change_from_epoch_to_epoch():
    lengths = np.random.default_rng(0).lognormal(4, 0.7, 70_000).astype(int).clip(1, 1000)
    ranks = samplers(lengths, 1, max_tokens=8192)
    first, second = (batches_of(run(ranks, SamplerState(epoch))) for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == list(range(len(lengths)))
    assert lengths.sum() / (8192 * len(first)) > 0.9
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) // 10
    longest = [lengths[batch].max() for batch in first]
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.15


def test_drop_leaves_only_full_batches_of_one_bucket():
    ratios, records = np.tile([0.6, 1.0, 1.5], 23), np.arange(69)
    filled = fill_buckets(AspectBuckets(), ratios, 4, records)
    ranks = [BucketSampler(filled, records, rank, 2, 0, drop=True) for rank in range(2)]
    batches = batches_of(run(ranks, SamplerState(0)))
    assert len(batches) == 14 and len(set(np.concatenate(batches))) == 56
    assert all(len(set(ratios[batch])) == 1 for batch in batches)


def test_the_order_is_the_one_that_saved_states_rely_on():
    steps = run(samplers([5, 9, 20, 3, 3, 8, 19, 2, 7, 7, 1, 12], 2), SamplerState(1))
    assert batches_of(steps) == [[5, 1, 11], [7, 10], [6, 2], [0, 9, 8, 3, 4]]


def test_a_state_beyond_the_epoch_is_refused():
    with pytest.raises(UsageError, match="damaged"):
        samplers([1, 2], 1)[0].steps(SamplerState(0, 3))
