"""How an epoch's records are dealt to the ranks, for any numbers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver_client.errors import UsageError
from dataserver_client.sampling.base import SamplerState
from dataserver_client.sampling.factory import choose_order, subset
from support.schedules import dealt, job, one_pass, opened, records_of

lengths, batches, worlds = st.integers(1, 90), st.integers(1, 9), st.integers(1, 6)
shuffles = st.sampled_from([False, True, "blocks"])


@st.composite
def subsets(draw, length):
    first = draw(st.integers(0, length - 1))
    listed = st.lists(st.integers(0, length - 1), min_size=1, max_size=60)
    stepped = st.sampled_from([1, 3, -1, -2]).map(lambda step: slice(first, None, step))
    return draw(st.none() | stepped | listed)


def splits(count, batch, world):
    """Whether some number of steps gives every rank 1 to `batch` records in each."""
    return any(steps * world <= count <= steps * world * batch for steps in range(count + 1))


def whole_order(length, shuffle, epoch=0, **arguments):
    return records_of(
        job(length, 10**6, 1, "even", SamplerState(epoch), shuffle=shuffle, **arguments)
    )


@settings(max_examples=200)
@given(st.data(), lengths, batches, worlds, shuffles)
def test_even_gives_each_record_once_in_equal_steps(data, length, batch, world, shuffle):
    records = data.draw(subsets(length))
    wanted = np.arange(length)[slice(None) if records is None else records]
    if not splits(len(wanted), batch, world):
        with pytest.raises(UsageError, match=r'"pad".*"drop".*"wrap"'):
            job(length, batch, world, "even", shuffle=shuffle, records=records)
        return
    ranks = job(length, batch, world, "even", shuffle=shuffle, records=records)
    assert len({len(steps) for steps in ranks}) == 1
    assert all(1 <= len(step.records) <= batch for steps in ranks for step in steps)
    assert all(len(step.records) == batch for steps in ranks for step in steps[:-2])
    assert sorted(records_of(ranks)) == sorted(wanted)
    assert records_of(ranks) == whole_order(length, shuffle, records=records)
    if not shuffle:
        assert records_of(ranks) == wanted.tolist()


@given(lengths, batches, worlds, shuffles)
def test_drop_leaves_out_only_the_remainder(length, batch, world, shuffle):
    ranks = job(length, batch, world, "drop", shuffle=shuffle)
    assert all(len(step.records) == batch for steps in ranks for step in steps)
    assert records_of(ranks) == whole_order(length, shuffle)[: length - length % (batch * world)]


@given(lengths, batches, worlds, shuffles)
def test_pad_repeats_the_first_records_as_torch_does(length, batch, world, shuffle):
    padded = (whole_order(length, shuffle, 2) * world)[: -(-length // world) * world]
    for rank, steps in enumerate(
        job(length, batch, world, "pad", SamplerState(2), shuffle=shuffle)
    ):
        own = padded[rank::world]
        expected = [own[start : start + batch] for start in range(0, len(own), batch)]
        assert [step.records.tolist() for step in steps] == expected


@given(lengths, batches, worlds)
def test_wrap_deals_as_caffe_does(length, batch, world):
    for rank in range(world):
        schedule, state, items = dealt(length, batch, rank, world, "wrap"), SamplerState(0), []
        for epoch in range(3):
            assert state == schedule.start(epoch)
            steps, state = one_pass(schedule, state)
            assert all(len(step.records) == batch for step in steps)
            items += [record for step in steps for record in step.records]
        assert items == [(rank + j * world) % length for j in range(len(items))]


@given(lengths, batches, worlds, batches, worlds, shuffles, st.integers(0, 30))
def test_wrap_runs_through_whole_shuffles_across_a_resume(n, b1, w1, b2, w2, shuffle, taken):
    state, seen = SamplerState(0), []
    for batch, world, count in (b1, w1, taken), (b2, w2, 5):
        ranks = [dealt(n, batch, rank, world, "wrap", shuffle=shuffle) for rank in range(world)]
        for _ in range(count):
            steps, states = zip(*(schedule.step(state) for schedule in ranks), strict=True)
            (state,) = set(states)
            seen += records_of([[step] for step in steps])
    order, _ = choose_order(opened(n), range(n), shuffle, 0)
    epochs = [order.items(epoch, np.arange(n)) for epoch in range(len(seen) // n + 1)]
    assert seen == np.concatenate(epochs)[: len(seen)].tolist()


@settings(max_examples=200)
@given(st.data(), lengths, batches, worlds, batches, worlds, shuffles)
def test_a_resume_on_other_numbers_leaves_the_unseen_records(data, n, b1, w1, b2, w2, shuffle):
    last = data.draw(st.sampled_from(["even", "drop", "pad"]))
    if last == "even" and not splits(n, b1, w1):
        return
    before = job(n, b1, w1, last, SamplerState(3), shuffle=shuffle)
    taken = data.draw(st.integers(0, max(len(before[0]) - 1, 0)))
    state, schedule = SamplerState(3), dealt(n, b1, w1 - 1, w1, last, shuffle=shuffle)
    for _ in range(taken):
        state = schedule.step(state)[1]
    seen, order = records_of([steps[:taken] for steps in before]), whole_order(n, shuffle, 3)
    left = n - len(seen)
    if last == "even" and not splits(left, b2, w2):
        with pytest.raises(UsageError):
            job(n, b2, w2, last, state, shuffle=shuffle)
        return
    count = {"even": left, "drop": left - left % (b2 * w2), "pad": left + -left % w2}[last]
    after = records_of(job(n, b2, w2, last, state, shuffle=shuffle))
    assert seen + after == (order * 7)[: len(seen) + count]


def test_a_state_saved_under_wrap_gives_whole_epochs_under_even():
    ranks = job(10, 4, 1, "even", SamplerState(1, 0, carry=2), shuffle=True)
    assert records_of(ranks) == whole_order(10, True, 1)
    assert one_pass(dealt(10, 4, shuffle=True), SamplerState(1, 4, carry=2))[1] == SamplerState(2)


def test_positions_count_from_the_first_epoch():
    step, _ = dealt(10, 2, 1, 2, shuffle=True).step(SamplerState(3, 4))
    assert (step.positions.tolist(), step.epoch) == ([35, 37], 3)


def test_a_state_beyond_the_epoch_is_refused():
    with pytest.raises(UsageError, match="damaged"):
        dealt(10, 2).steps(SamplerState(0, 11))


def test_ten_billion_records_need_no_table():
    for shuffle in True, "blocks":
        schedule = dealt(10**10, 64, shuffle=shuffle, records=range(10**10), record_bytes=10**5)
        records = schedule.step(SamplerState(90, 10**10 - 64))[0].records
        assert len(set(records)) == 64 and 0 <= records.min() < 10**9 < records.max() < 10**10


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (range(3, 0, -2), [3, 1]),
        (slice(-2, None), [2, 3]),
        (np.array([2, 2], np.uint8), [2, 2]),
        ([True, False, False, True], [0, 3]),
    ],
)
def test_ways_to_name_a_subset(records, expected):
    assert list(subset(records, 4)) == expected


@pytest.mark.parametrize(
    "records",
    [
        [],
        range(0),
        slice(9, None),
        slice(0.5, 2),
        [4],
        [-1],
        range(5),
        [1.0],
        [[1], [2, 3]],
        [True],
        "a",
    ],
)
def test_bad_subsets_are_refused(records):
    with pytest.raises(UsageError, match="records"):
        subset(records, 4)
