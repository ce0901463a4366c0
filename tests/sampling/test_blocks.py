import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver_client.sampling.base import SamplerState
from dataserver_client.sampling.blocks import WINDOW_RUNS, BlockShuffle
from support.schedules import dealt, one_pass

PHOTO_BYTES = 110_000
sizes = st.sampled_from([0, 800, PHOTO_BYTES, 3 << 20, 1 << 30])


@given(st.integers(1, 700) | st.integers(1, 30_000), sizes, st.integers(0, 9))
def test_it_is_a_permutation_however_it_is_asked_for(length, record_bytes, epoch):
    whole = BlockShuffle(length, record_bytes, 0).items(epoch, np.arange(length))
    assert np.array_equal(np.sort(whole), np.arange(length))
    some = np.arange(length // 3, length, 7)
    assert np.array_equal(BlockShuffle(length, record_bytes, 0).items(epoch, some), whole[some])


@settings(max_examples=60)
@given(
    st.integers(1, 4000),
    sizes,
    st.integers(30, 300),
    st.sampled_from(["even", "drop", "pad", "wrap"]),
    st.floats(0, 0.9),
)
def test_soon_names_each_record_once_before_its_use(length, record_bytes, batch, last, resumed):
    schedule = dealt(length, batch, last=last, shuffle="blocks", record_bytes=record_bytes)
    state, steps = SamplerState(1, int(resumed * length)), []
    for _ in range(3):
        taken, state = one_pass(schedule, state)
        steps, state = steps + taken, state if taken else SamplerState(state.epoch + 1)
    named, used = np.zeros((2, length), int)
    for step in steps:
        if step.soon is not None:
            np.add.at(named, step.soon, 1)
        np.add.at(used, step.records, 1)
        assert (named >= used).all()
    if steps:
        # What is named runs on from where the first window began, with no repeat and no gap.
        everything = np.concatenate([step.soon for step in steps if step.soon is not None])
        order, (epoch, offset) = schedule.order, divmod(int(steps[0].positions[0]), length)
        at_once = order.soon(epoch, offset, offset + len(everything), cold=True)
        assert np.array_equal(everything, at_once[: len(everything)])
        assert named.sum() <= steps[-1].positions[-1] - steps[0].positions[0] + 4 * length


def test_a_disk_seeks_once_a_run_and_at_an_even_pace():
    length, run = 200_000, (8 << 20) // PHOTO_BYTES
    schedule = dealt(length, 256, shuffle="blocks", record_bytes=PHOTO_BYTES)
    steps, _ = one_pass(schedule, SamplerState(0))
    named = np.concatenate([step.soon for step in steps if step.soon is not None])[:length]
    assert np.array_equal(np.sort(named), np.arange(length))
    assert (np.diff(named) != 1).sum() < length / run
    assert len(steps[0].soon) < 2.2 * WINDOW_RUNS * run
    assert max(len(step.soon) for step in steps[1:] if step.soon is not None) < 256 + 3 * run


def test_a_jump_names_the_window_that_it_lands_in():
    schedule = dealt(200_000, 256, shuffle="blocks", record_bytes=PHOTO_BYTES)
    schedule.step(SamplerState(0))
    step, _ = schedule.step(SamplerState(4, 77_777))
    assert set(step.records) <= set(step.soon)


def class_distance(shuffle, length, classes):
    """The mean total variation distance between a batch's classes and the database's."""
    schedule = dealt(length, 256, last="drop", shuffle=shuffle, record_bytes=PHOTO_BYTES)
    labels = [step.records * classes // length for step in one_pass(schedule, SamplerState(0))[0]]
    shares = np.array([np.bincount(batch, minlength=classes) for batch in labels]) / 256
    return np.abs(shares - 1 / classes).sum(axis=1).mean() / 2


@pytest.mark.parametrize(("classes", "ratio"), [(2, 1.1), (10, 1.1), (100, 1.25), (1000, 1.15)])
@pytest.mark.parametrize("length", [5_000, 200_000])
def test_batches_of_a_sorted_database_are_nearly_as_mixed_as_a_full_shuffle(length, classes, ratio):
    blocks, full = (class_distance(shuffle, length, classes) for shuffle in ("blocks", True))
    assert blocks < ratio * full


def test_neighbours_in_a_window_change_with_the_epoch():
    order = BlockShuffle(200_000, PHOTO_BYTES, 0)
    windows = [np.argsort(order.items(epoch, np.arange(200_000))) // 10_000 for epoch in (0, 1)]
    together = (windows[0] == windows[0][0]) & (windows[1] == windows[1][0])
    assert together.sum() < 2_000
