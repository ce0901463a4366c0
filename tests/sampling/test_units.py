"""shuffle="blocks" for records in shards."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver_client.sampling.units import UnitShuffle

SPANS = st.lists(st.tuples(st.integers(1, 300), st.booleans()), min_size=1, max_size=30)


def epoch_of(order, epoch):
    return order.items(epoch, np.arange(order.length))


@settings(max_examples=40)
@given(SPANS, st.integers(0, 1 << 24), st.sampled_from(["all", "slice", "list"]))
def test_each_item_comes_once_and_is_named_once_beforehand(spans, item_bytes, kind):
    count = sum(length for length, _ in spans)
    listed = np.random.default_rng(0).integers(0, count, count)
    records = {"all": range(count), "slice": range(count // 3, count), "list": listed}[kind]
    order, named = UnitShuffle(records, spans, item_bytes, 1), np.zeros(len(records), int)
    for epoch in range(2):
        whole = epoch_of(order, epoch)
        assert sorted(whole) == list(range(order.length))
        for start in range(0, order.length, 97):
            offsets = np.arange(start, min(start + 97, order.length))
            assert (order.items(epoch, offsets) == whole[offsets]).all()
            soon = order.soon(epoch, start, offsets[-1] + 1, cold=not epoch and not start)
            if soon is not None:
                np.add.at(named, soon, 1)
            assert (named[whole[offsets]] > epoch).all()
    assert named.max() <= 3


def test_a_window_holds_a_few_whole_units_from_all_over_the_data():
    order = UnitShuffle(range(10_000), [(100, True)] * 100, 1 << 20, 1)
    first, second = (epoch_of(order, epoch).reshape(10, 1000) // 100 for epoch in range(2))
    for window in first:
        assert (np.unique(window) // 10).tolist() == list(range(10))
        assert len(set(window[:50])) >= 8
    assert set(first[0]) != set(second[0])


def test_plain_shards_are_read_in_long_runs():
    order = UnitShuffle(range(100_000), [(10_000, False)] * 10, 100_000, 1)
    window = np.sort(order.items(0, np.arange(2500)))
    assert set(window // 10_000) == set(range(10)) and np.ptp(np.diff(window)) > 0
    named = np.sort(order.soon(0, 0, 0, cold=True))
    assert np.isin(window, named).all() and np.count_nonzero(np.diff(named) > 1) < 64


def test_the_order_never_changes():
    order = UnitShuffle(range(900), [(50, True)] * 10 + [(400, False)], 1000, 7, 5, 0)
    assert order.items(3, np.arange(0, 900, 150)).tolist() == [241, 169, 254, 790, 326, 119]
