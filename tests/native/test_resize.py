import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dataserver.native import resize, resize_batch
from fuzz.samples import memory_after, random_box, strided

INTERPOLATIONS = ["bilinear", "bicubic", "nearest"]
sides = st.integers(1, 40) | st.integers(1, 300)


def by_pillow(source, size, interpolation):
    kernel = Image.Resampling[interpolation.upper()]
    planes = [Image.fromarray(source[..., c].copy()) for c in range(source.shape[2])]
    planes = [plane.resize((size[0], plane.height), kernel) for plane in planes]
    return np.stack([plane.resize(size, kernel) for plane in planes], axis=-1)


def check(rng, shape, size, interpolation, whole, dtype=np.uint8):
    source = strided(rng, shape, dtype, repeats=True)
    width, height = size if whole else rng.integers(1, np.add(size, 1))
    x, y = rng.integers(0, np.subtract(size, (width - 1, height - 1))).tolist()
    target = strided(rng, (int(height), int(width), shape[2]), dtype)
    window = by_pillow(source, size, interpolation)[y : y + height, x : x + width]
    expected = memory_after(target, window)
    resize(source, target, size, (x, y), interpolation)
    assert np.array_equal(target.base, expected)


@settings(max_examples=250)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(sides, sides, st.sampled_from([3, 3, 3, 1, 2, 4, 9])),
    size=st.tuples(sides, sides),
    interpolation=st.sampled_from(INTERPOLATIONS),
    whole=st.booleans(),
)
def test_any_window_in_any_layout_equals_pillow(any_mode, seed, shape, size, interpolation, whole):
    check(np.random.default_rng(seed), shape, size, interpolation, whole)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_every_width_to_224_equals_pillow(any_mode, interpolation):
    rng = np.random.default_rng(0)
    for width in range(1, 1100, 3):
        check(rng, (2, width, 1), (224, 2), interpolation, whole=True)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((250, 350, 3), (224, 224)),
        ((60, 70, 3), (70, 60)),
        ((60, 70, 3), (70, 33)),
        ((60, 70, 3), (33, 60)),
        ((3, 20000, 1), (2, 3)),
        ((20000, 3, 1), (3, 2)),
        ((2, 2, 3), (3000, 5)),
    ],
)
def test_typical_unchanged_and_extreme_sizes(any_mode, shape, size, interpolation):
    for seed in range(4):
        check(np.random.default_rng(seed), shape, size, interpolation, whole=seed < 2)


def test_grey_repeated_to_three_channels(any_mode):
    grey = np.random.default_rng(0).integers(0, 256, (50, 70, 1), np.uint8)
    for target in np.empty((33, 44, 3), np.uint8), np.empty((3, 33, 44), np.uint8).T.swapaxes(0, 1):
        resize(np.broadcast_to(grey, (50, 70, 3)), target, (44, 33), (0, 0), "bilinear")
        assert (target == by_pillow(grey, (44, 33), "bilinear")).all()


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_floats_equal_pillow(interpolation):
    check(np.random.default_rng(0), (31, 47, 3), (20, 50), interpolation, False, np.float32)


def test_nearest_keeps_values_that_a_float_cannot_hold():
    source = 2**60 + np.arange(4).reshape(2, 2, 1)
    target = np.empty((4, 4, 1), np.int64)
    resize(source, target, (4, 4), (0, 0), "nearest")
    assert np.array_equal(target, source.repeat(2, axis=0).repeat(2, axis=1))


def test_integers_are_clipped_where_bicubic_overshoots():
    source = np.array([0, 0, 65535, 65535], np.uint16).reshape(1, 4, 1)
    target = np.empty((1, 16, 1), np.uint16)
    resize(source, target, (16, 1), (0, 0), "bicubic")
    assert (np.diff(target.ravel().astype(int)) >= 0).all()
    assert (target.min(), target.max()) == (0, 65535)


@pytest.mark.parametrize(
    "change",
    [
        {"origin": (-1, 0)},
        {"origin": (0, 3)},
        {"origin": (2**63 - 1, 0)},
        {"size": (0, 6)},
        {"size": (6, 2**40)},
        {"interpolation": "lanczos"},
        {"source": np.zeros((0, 8, 3), np.uint8)},
        {"source": np.zeros((8, 8), np.uint8)},
        {"source": np.zeros((8, 8, 1), np.uint8)},
        {"source": np.zeros((8, 8, 3), np.int8)},
        {"target": np.broadcast_to(np.uint8(0), (4, 4, 3))},
    ],
)
def test_arguments_that_do_not_fit_are_refused(any_mode, change):
    arguments = {
        "source": np.zeros((8, 8, 3), np.uint8),
        "target": np.zeros((4, 4, 3), np.uint8),
        "size": (6, 6),
        "origin": (2, 2),
        "interpolation": "bilinear",
    }
    resize(**arguments)
    with pytest.raises(ValueError):
        resize(**arguments | change)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    channels=st.sampled_from([1, 3]),
    interpolation=st.sampled_from(INTERPOLATIONS),
)
def test_a_batch_equals_pillow(any_mode, seed, channels, interpolation):
    rng = np.random.default_rng(seed)
    source = strided(rng, (3, 30, 40, channels), np.uint8, repeats=True)
    target = strided(rng, (3, 9, 35, channels), np.uint8)
    plan = np.array([[*random_box(rng, 40, 30), 40, 12, *rng.integers(0, 4, 2)] for _ in source])
    flips, windows = rng.random((3, 2)) < 0.5, []
    for image, row, flip in zip(source, plan, flips, strict=True):
        left, top, width, height, *size, x, y = row.tolist()
        whole = by_pillow(image[top : top + height, left : left + width], size, interpolation)
        windows.append(np.flip(whole[y : y + 9, x : x + 35], np.flatnonzero(flip[::-1])))
    expected = memory_after(target, windows)
    resize_batch(source, target, plan, flips, interpolation)
    assert np.array_equal(target.base, expected)


@pytest.mark.parametrize("column", range(8))
@pytest.mark.parametrize("value", [-1, 2**40, 2**63 - 1])
def test_a_plan_that_does_not_fit_is_refused(any_mode, column, value):
    source, target = np.zeros((2, 1, 8, 8, 3), np.uint8)
    plan, flips = np.array([[1, 1, 4, 4, 9, 9, 1, 1]]), np.zeros((1, 2), bool)
    resize_batch(source, target, plan, flips, "bilinear")
    plan[0, column] = value
    with pytest.raises(ValueError):
        resize_batch(source, target, plan, flips, "bilinear")
