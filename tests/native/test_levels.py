import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver.native import lookup, subtract_scale
from fuzz.samples import memory_after, strided

seeds = st.integers(0, 2**32)
shapes = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 70), st.integers(1, 4))


@settings(max_examples=150)
@given(seed=seeds, shape=shapes, dtype=st.sampled_from(["f2", "f4", "u2"]))
def test_lookup_in_any_layout(any_mode, seed, shape, dtype):
    rng = np.random.default_rng(seed)
    source, target = strided(rng, shape, np.uint8, repeats=True), strided(rng, shape, dtype)
    table = strided(rng, (1, shape[3], 256), dtype)[0]
    expected = memory_after(target, table[np.arange(shape[3]), source])
    lookup(source, table, target)
    assert np.array_equal(target.base, expected)


@settings(max_examples=150)
@given(seed=seeds, shape=shapes, dtype=st.sampled_from(["u1", "f4"]), scale=st.floats(-3, 3))
def test_subtract_scale_in_any_layout(any_mode, seed, shape, dtype, scale):
    rng = np.random.default_rng(seed)
    source, mean = strided(rng, shape, dtype, repeats=True), strided(rng, shape, "f4", repeats=True)
    target = strided(rng, shape, "f4")
    expected = memory_after(target, (source.astype("f4") - mean) * np.float32(scale))
    subtract_scale(source, mean, scale, target)
    assert np.array_equal(target.base, expected)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("mean_shape", [(1, 3, 37, 3), (1, 3, 1, 1), (1, 1, 1, 3)])
@pytest.mark.parametrize("step", [1, -1])
def test_contiguous_batches(any_mode, axes, mean_shape, step):
    rng = np.random.default_rng(0)
    source = rng.integers(0, 256, (2, 3, 37, 3), np.uint8).transpose(axes)[:, :, ::step]
    mean = np.broadcast_to(rng.random(mean_shape, np.float32), (2, 3, 37, 3))
    mean = mean.transpose(axes)[:, :, ::step]
    target = np.empty((2, 3, 37, 3), np.float32).transpose(axes)
    subtract_scale(source, mean, 0.1, target)
    assert np.array_equal(target, (source - mean) * np.float32(0.1))
    table = rng.random((3, 256), np.float32)
    lookup(source, table, target)
    assert np.array_equal(target, table[np.arange(3), source])


def test_arguments_that_do_not_fit_are_refused(any_mode):
    pixels, levels = np.zeros((2, 4, 4, 3), np.uint8), np.zeros((2, 4, 4, 3), np.float32)
    table = np.zeros((3, 256), np.float32)
    for call in [
        lambda: lookup(pixels, table[:2], levels),
        lambda: lookup(pixels, table[:, :255], levels),
        lambda: lookup(pixels, table.astype("f2"), levels),
        lambda: lookup(pixels, table, levels[:1]),
        lambda: lookup(levels, table, levels.copy()),
        lambda: subtract_scale(pixels, levels[:, :3], 1, levels.copy()),
        lambda: subtract_scale(pixels.astype("i4"), levels, 1, levels.copy()),
        lambda: subtract_scale(pixels, levels, 1, pixels.copy()),
    ]:
        with pytest.raises(ValueError):
            call()
