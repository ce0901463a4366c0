import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver.native import cut
from fuzz.samples import memory_after, strided

sides = st.integers(1, 8) | st.integers(1, 80)
REACH = 20  # of a window beyond its image


def by_numpy(image, corner, flip, height, width, mode, fill):
    margin = REACH + max(height, width)
    widths = [(margin, margin), (margin, margin), (0, 0)]
    padded = np.pad(image, widths, mode)
    if mode == "constant":
        padded[np.pad(np.zeros(image.shape[:2], bool), margin, constant_values=True)] = fill
    x, y = corner + margin
    return padded[y : y + height, x : x + width][:: -1 if flip[1] else 1, :: -1 if flip[0] else 1]


@settings(max_examples=250)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(1, 3), sides, sides, st.sampled_from([3, 3, 3, 1, 2, 4])),
    window=st.tuples(sides, sides),
    dtype=st.sampled_from(["u1", "u1", "u1", "f2", "f4", "i8", "V5"]),
    mode=st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
)
def test_any_window_in_any_layout_equals_numpy(any_mode, seed, shape, window, dtype, mode):
    rng = np.random.default_rng(seed)
    count, height, width, channels = shape
    source = strided(rng, shape, dtype, repeats=True)
    target = strided(rng, (count, *window, channels), dtype)
    fill = strided(rng, (1, 1, channels), dtype)[0, 0]
    corners = rng.integers(-REACH, (width + REACH, height + REACH), (count, 2)) // rng.choice(
        [1, 9]
    )
    flips = rng.random((count, 2)) < 0.5
    if dtype == "V5" and mode == "constant":
        mode = "edge"  # numpy.pad has no zero for this type
    windows = [
        by_numpy(*row, *window, mode, fill) for row in zip(source, corners, flips, strict=True)
    ]
    expected = memory_after(target, np.stack(windows))
    cut(source, target, corners, flips, mode, fill)
    assert np.array_equal(target.base, expected)


@pytest.mark.parametrize("width", [7, 8, 15, 16, 17, 31, 32, 33, 48, 49, 65, 227])
def test_every_change_of_layout_at_each_vector_boundary(any_mode, width):
    rng = np.random.default_rng(width)

    def batch(height, width, planar):
        if planar:
            return rng.integers(0, 256, (2, 3, height, width), np.uint8).transpose(0, 2, 3, 1)
        return rng.integers(0, 256, (2, height, width, 3), np.uint8)

    for from_planes, to_planes, order in itertools.product([True, False], [True, False], [1, -1]):
        source = batch(5, width + 3, from_planes)[..., ::order]
        target = batch(3, width, to_planes)
        cut(source, target, np.array([[0, 0], [3, 2]]), np.array([[False, False], [True, False]]))
        assert np.array_equal(target[0], source[0, :3, :width])
        assert np.array_equal(target[1], source[1, 2:, :2:-1])


def test_padding_is_zero_by_default(any_mode):
    target = np.full((1, 2, 2, 1), 9, np.uint8)
    cut(np.ones((1, 2, 2, 1), np.uint8), target, np.array([[-1, 1]]), np.zeros((1, 2), bool))
    assert target.ravel().tolist() == [0, 1, 0, 0]


def test_an_empty_batch_is_accepted(any_mode):
    source, target = np.zeros((0, 4, 4, 3), np.uint8), np.zeros((0, 2, 2, 3), np.uint8)
    assert cut(source, target, np.zeros((0, 2), np.int64), np.zeros((0, 2), bool)) is None


@pytest.mark.parametrize(
    "change",
    [
        {"corners": np.zeros((1, 2), np.int64)},
        {"corners": np.full((2, 2), -(2**63))},
        {"corners": np.full((2, 2), 2**63 - 1)},
        {"flips": np.zeros(2, bool)},
        {"mode": "wrap"},
        {"fill": np.zeros(2, np.uint8)},
        {"source": np.zeros((3, 8, 8, 3), np.uint8)},
        {"source": np.zeros((2, 8, 0, 3), np.uint8)},
        {"source": np.zeros((2, 8, 8, 1), np.uint8)},
        {"source": np.zeros((2, 8, 8, 3), np.int8)},
        {"target": np.broadcast_to(np.uint8(0), (2, 4, 4, 3))},
    ],
)
def test_arguments_that_do_not_fit_are_refused(any_mode, change):
    arguments = {
        "source": np.zeros((2, 8, 8, 3), np.uint8),
        "target": np.zeros((2, 4, 4, 3), np.uint8),
        "corners": np.zeros((2, 2), np.int64),
        "flips": np.zeros((2, 2), bool),
    }
    cut(**arguments)
    with pytest.raises(ValueError):
        cut(**arguments | change)
