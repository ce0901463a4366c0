"""The rules that hold for every method."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dataserver_client.errors import UsageError
from dataserver_client.planning import METHODS, plan_batches, plan_rank

pytestmark = pytest.mark.filterwarnings("error")
every_method = pytest.mark.parametrize("method", METHODS)
SCATTER = np.random.default_rng(0).integers(0, 200, (120, 2))


@st.composite
def scans(draw):
    shape = (draw(st.integers(0, 60)), draw(st.integers(1, 3)))
    kind = draw(st.sampled_from(["any", "few values", "collinear", "scaled"]))
    if kind == "any":
        dtype = np.dtype(draw(st.sampled_from(["f2", "f4", "f8", ">f8", "i1", "i8", "u8"])))
        finite = {"allow_nan": False, "allow_infinity": False}
        return draw(arrays(dtype, shape, elements=finite))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    if kind == "few values":
        return random.integers(0, draw(st.integers(1, 3)), shape)
    if kind == "collinear":
        return np.outer(random.normal(size=shape[0]), random.integers(-2, 3, shape[1]))
    scale = draw(st.sampled_from([1e-320, 1e-9, 1.0, 1e300]))
    return (random.normal(size=shape) + draw(st.sampled_from([0, 1e7]))) * scale


def assert_even_and_largest_first(sizes):
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - sizes[-1] <= 1


@every_method
@settings(max_examples=120)
@given(
    positions=scans(),
    world_size=st.integers(1, 3) | st.integers(1, 70),
    count=st.integers(1, 8) | st.integers(1, 70),
    seed=st.integers(-(2**63), 2**64 - 1),
    data=st.data(),
)
def test_plans_keep_the_rules(method, positions, world_size, count, seed, data):
    axis = data.draw(st.integers(-positions.shape[1], positions.shape[1] - 1))
    rank = data.draw(st.integers(0, world_size - 1))
    coordinates = positions[:, axis].tolist()
    positions.flags.writeable = False

    plans = plan_batches(positions, world_size, count, method, axis, seed)

    assert len(plans) == world_size
    assert plans[rank] == plan_rank(positions, rank, world_size, count, method, axis, seed)
    assert_even_and_largest_first([len(plan.order) for plan in plans])
    remaining = sorted(range(len(positions)), key=coordinates.__getitem__)
    for plan in plans:
        stripe, remaining = remaining[: len(plan.order)], remaining[len(plan.order) :]
        assert plan.order.dtype == np.int64
        assert sorted(plan.order) == sorted(stripe)
        assert len(plan.ranges) == count
        assert [i for batch in plan.ranges for i in batch] == list(range(len(stripe)))
        assert_even_and_largest_first([len(batch) for batch in plan.ranges])
        assert all((np.diff(plan.order[batch]) > 0).all() for batch in plan.ranges)
        assert type(plan.stripe_start) is float
        if stripe:
            assert plan.stripe_start == float(coordinates[stripe[0]])
        else:
            assert math.isnan(plan.stripe_start)
    assert remaining == []


@every_method
@pytest.mark.parametrize(
    "same",
    [
        SCATTER.tolist(),
        SCATTER.astype(np.uint8),
        (SCATTER - 100).astype(np.int8),
        SCATTER.astype(np.float32),
        np.asfortranarray(SCATTER),
        SCATTER * 2.0**-30,
        SCATTER * 2.0**-1070,
        (SCATTER - 100) * 2.0**1017,
        SCATTER + 1e12,
        SCATTER + 2**62,
    ],
)
def test_type_scale_and_offset_do_not_change_a_plan(method, same):
    orders = [plan_rank(scan, 0, 1, 5, method).order.tolist() for scan in (same, SCATTER)]
    assert orders[0] == orders[1]


@every_method
def test_one_number_a_record_is_one_dimension(method):
    assert plan_batches(SCATTER[:, 0], 2, 4, method) == plan_batches(SCATTER[:, :1], 2, 4, method)


@every_method
@pytest.mark.parametrize("axis", [0, 1])
def test_an_empty_list_gives_empty_batches(method, axis):
    plans = plan_batches([], 2, 3, method, axis)
    assert [plan.ranges for plan in plans] == [[range(0)] * 3] * 2


def test_the_stripes_method_cuts_along_the_axis():
    [plan] = plan_batches([[0, 5], [1, 1], [2, 4], [3, 2], [4, 3]], 1, 2, "stripes", axis=1)
    assert plan.order.tolist() == [1, 3, 4, 0, 2]


def test_the_seed_changes_a_random_plan():
    assert plan_batches(SCATTER, 1, 4, "random", seed=1) != plan_batches(SCATTER, 1, 4, "random")


def test_numpy_integers_are_accepted():
    two, one = np.int32(2), np.uint8(1)
    assert plan_rank(SCATTER, one, two, two, "compact", one, two) == plan_rank(
        SCATTER, 1, 2, 2, "compact", 1, 2
    )


@every_method
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_position_is_named_on_every_rank(method, value):
    positions = SCATTER.astype(np.float32)
    positions[[17, 90], 1] = value
    for rank in range(3):
        with pytest.raises(UsageError, match=r"record 17 \(and 1 more\)"):
            plan_rank(positions, rank, 3, 4, method)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "compcat"}, "did you mean 'compact'"),
        ({"count": 0}, "count must be at least 1, not 0"),
        ({"count": 2.5}, "count must be an integer"),
        ({"count": True}, "count must be an integer"),
        ({"world_size": 0}, "world_size must be at least 1"),
        ({"rank": 2}, "rank must be from 0 to 1, not 2"),
        ({"rank": -1}, "rank must be from 0 to 1"),
        ({"axis": 2}, "axis must be from -2 to 1"),
        ({"seed": None}, "seed must be an integer"),
        ({"positions": SCATTER[None]}, r"not of shape \(1, 120, 2\)"),
        ({"positions": np.zeros((4, 0))}, r"not of shape \(4, 0\)"),
        ({"positions": 3.0}, r"not of shape \(\)"),
        ({"positions": [[1, 2], [3]]}, "positions must be real numbers"),
        ({"positions": ["1", "2"]}, "not of type <U1"),
        ({"positions": [1j, 2j]}, "not of type complex128"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    with pytest.raises(UsageError, match=message):
        plan_rank(**{"positions": SCATTER, "rank": 0, "world_size": 2, "count": 3, **change})
