import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver_client.errors import UsageError
from dataserver_client.sampling.base import SamplerState
from support.schedules import dealt, job, one_pass, records_of


@st.composite
def mixes(draw, least, most):
    count = draw(st.integers(2, 4))
    lengths = draw(st.lists(st.integers(least, most), min_size=count, max_size=count))
    weights = draw(st.lists(st.sampled_from([0.1, 1, 1, 2, 7]), min_size=count, max_size=count))
    return lengths, {"weights": weights, "shuffle": draw(st.sampled_from([False, True, "blocks"]))}


def shares(records, lengths):
    parts = np.searchsorted(np.cumsum(lengths), records, "right")
    return np.bincount(parts, minlength=len(lengths)) / len(parts)


@settings(max_examples=60)
@given(mixes(2000, 9000), st.integers(1, 8))
def test_weights_hold_over_an_epoch_on_each_rank_and_roughly_in_each_batch(mix, world):
    lengths, arguments = mix
    wanted = np.divide(arguments["weights"], sum(arguments["weights"]))
    ranks = job(lengths, 512, world, "even", SamplerState(1), **arguments)
    own = [np.concatenate([step.records for step in steps]) for steps in ranks]
    assert np.abs(shares(np.concatenate(own), lengths) - wanted).max() <= 1 / sum(lengths)
    assert max(np.abs(shares(records, lengths) - wanted).max() for records in own) < 0.01
    assert np.abs(shares(ranks[0][0].records, lengths) - wanted).max() < 0.03


@settings(max_examples=60)
@given(mixes(1, 60))
def test_a_source_gives_all_its_records_before_it_repeats_any(mix):
    lengths, arguments = mix
    epochs = [
        records_of(job(lengths, 16, 1, "even", SamplerState(n), **arguments)) for n in range(4)
    ]
    seen = np.concatenate(epochs)
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        own = seen[(seen >= end - length) & (seen < end)] - (end - length)
        for start in range(0, len(own), length):
            assert len(set(own[start : start + length])) == len(own[start : start + length])
        if not arguments["shuffle"]:
            assert np.array_equal(own, np.arange(len(own)) % length)


@settings(max_examples=60)
@given(mixes(10, 60), st.integers(0, 19), st.integers(2, 9), st.integers(1, 4))
def test_a_resume_is_exact_on_any_numbers(mix, offset, batch, world):
    lengths, arguments = mix
    whole = records_of(job(lengths, 1000, 1, "even", SamplerState(5), **arguments))
    rest = records_of(job(lengths, batch, world, "pad", SamplerState(5, offset), **arguments))
    assert rest == (whole * 2)[offset : offset + len(rest)]
    assert len(rest) >= len(whole) - offset


def test_offsets_far_apart_need_nothing_between_them():
    order = dealt([10**9, 10**10], 1, shuffle=True, weights=[1, 1]).order
    offsets = np.array([0, 1, order.length - 1])
    assert order.items(3, offsets).tolist() == [order.items(3, at[None])[0] for at in offsets]


def test_a_subset_keeps_the_weights_of_the_sources_that_it_touches():
    arguments = {"weights": [3, 5, 1], "shuffle": True, "records": [*range(20), *range(230, 250)]}
    records = records_of(job([100, 100, 100], 8, 1, "even", **arguments))
    assert set(records) <= set(arguments["records"])
    assert shares(records, [100, 100, 100]).tolist() == [0.75, 0, 0.25]


def test_a_weight_of_zero():
    assert set(records_of(job([5, 5, 5], 4, 1, "even", weights=[0, 1, 0]))) == set(range(5, 10))
    with pytest.raises(UsageError, match="weight is 0"):
        dealt([5, 5], 4, weights=[0, 1], records=slice(5))


def test_blocks_are_read_ahead_in_each_source():
    schedule = dealt([3000, 9000], 64, shuffle="blocks", weights=[2, 1], record_bytes=1 << 20)
    named, used = np.zeros((2, 12_000), int)
    for step in one_pass(schedule, SamplerState(1, 500))[0]:
        np.add.at(named, [] if step.soon is None else step.soon, 1)
        np.add.at(used, step.records, 1)
        assert (named >= used).all()
    assert named.sum() < used.sum() + 4500
