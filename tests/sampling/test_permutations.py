"""The keyed shuffle and the draws, against what true randomness gives. Bounds are 5 deviations."""

import math
from collections import Counter

import numpy as np
import pytest

from dataserver_client.common.hashing import SORTED_UP_TO, permuted, uniforms
from dataserver_client.sampling.permutations import Shuffled


def assert_uniform(cells, count):
    """Pearson's test, on both sides: too even is no more random than too uneven."""
    seen = np.bincount(cells, minlength=count)
    statistic = ((seen - seen.mean()) ** 2).sum() / seen.mean()
    assert abs(statistic - (count - 1)) < 5 * math.sqrt(2 * (count - 1))


@pytest.mark.parametrize("length", [1, 2, 3, 1000, SORTED_UP_TO, SORTED_UP_TO + 1, 65536, 100_003])
def test_it_is_a_bijection_however_it_is_asked_for(length):
    whole = permuted(np.arange(length), length, 7, 0)
    assert np.array_equal(np.sort(whole), np.arange(length))
    order, rng = Shuffled(length, 7), np.random.default_rng(0)
    for start in rng.integers(0, length, 8):
        offsets = np.arange(start, length, rng.choice([1, 8, 500]))[:100]
        order.items(int(rng.integers(2)), offsets)
        assert np.array_equal(order.items(0, offsets), whole[offsets])


@pytest.mark.parametrize("length", [2, 3, 4, 5])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_every_small_order_is_as_likely(length, varied):
    keys = [(n, 1, 0) if varied == "seed" else (0, 1, n) for n in range(2400)]
    orders = Counter(permuted(np.arange(length), length, *key).tobytes() for key in keys)
    assert len(orders) == math.factorial(length)
    assert_uniform(np.repeat(np.arange(len(orders)), list(orders.values())), len(orders))


@pytest.mark.parametrize("length", [20_000, SORTED_UP_TO + 1, 1_281_167, 2**32, 10**10])
def test_a_large_order_shows_no_pattern(length):
    offsets = np.arange(min(length, 100_000))
    now, then = (permuted(offsets, length, 0, 1, epoch) for epoch in (0, 1))
    high = now * 32 // length
    assert_uniform(offsets * 32 // len(offsets) * 32 + high, 1024)
    assert_uniform(offsets % 32 * 32 + now % 32, 1024)
    assert_uniform(high * 32 + then * 32 // length, 1024)
    for lag in 1, 2, 256, 4096:
        assert_uniform(high[lag:] * 32 + high[:-lag], 1024)
        assert_uniform((now[lag:] - now[:-lag]) % length * 1000 // length, 1000)
        assert_uniform((now[lag:] ^ now[:-lag]) % 256, 256)
    assert (now == offsets).sum() < 8


def test_the_first_two_records_are_independent_over_epochs():
    length = 40_000
    pairs = np.array([permuted(np.arange(2), length, 0, 1, epoch) for epoch in range(1000)])
    assert_uniform((pairs * 8 // length) @ [8, 1], 64)


def test_draws_are_uniform_and_unrelated():
    positions = np.arange(50_000)
    draws = uniforms(positions, 3, 0, 2, 0)
    assert 0 <= draws.min() < draws.max() < 1
    others = [draws[:, 1], np.roll(draws[:, 0], 1), np.roll(draws[:, 1], 1)]
    others += [uniforms(positions, 1, *keys)[:, 0] for keys in [(1, 2, 0), (0, 2, 1), (0, 2, 0, 0)]]
    for other in others:
        assert_uniform((draws[:, 0] * 32).astype(int) * 32 + (other * 32).astype(int), 1024)
    assert np.array_equal(uniforms(positions[[9, 4]], 2, 0, 2, 0), draws[[9, 4], :2])


@pytest.mark.parametrize("length", [SORTED_UP_TO, 100_003])
@pytest.mark.parametrize("step", [500, SORTED_UP_TO // 8 + 1, SORTED_UP_TO // 8 + 2, 50_000])
def test_the_order_is_the_same_in_steps_of_any_size(length, step):
    order, offsets = Shuffled(length, 5), np.arange(length)
    for epoch in range(2):
        steps = [order.items(epoch, offsets[at : at + step]) for at in range(0, length, step)]
        assert np.array_equal(np.concatenate(steps), permuted(offsets, length, 5, epoch))
