"""Images for the tests of augmentations, and ways to see and run an op's instructions."""

import numpy as np

from dataserver import native
from dataserver.ops.base import Draws, Op
from dataserver_client.common.augmenting import unpacked


def picture(rng, channels=3, size=None):
    """Noise, flat patches or a narrow range of levels, since each rounds in its own way."""
    width, height = size or rng.choice([1, 2, 3, 5, 8, 17, 32, 33, 47, 70], 2)
    pixels = rng.integers(0, 256, (height, width, channels), dtype=np.uint8)
    match rng.integers(3):
        case 0:
            return pixels.repeat(4, 0).repeat(3, 1)[:height, :width].copy()
        case 1:
            return pixels // rng.integers(2, 40, dtype=np.uint8) + rng.integers(99, dtype=np.uint8)
    return pixels


def sampled(transform, size, positions, seed=0):
    """The instructions that the first transform of a list gives, as (rows, steps)."""
    op, positions = Op.of(transform, (0,)), np.asarray(positions)
    sizes = np.tile(size, (len(positions), 1))
    return np.stack(op.sample_params(Draws(positions, seed).of(op), sizes), axis=1)


def after(pixels, *packed, shape=None):
    """What these packed instructions make of one image."""
    target = np.empty(shape or pixels.shape, np.uint8)
    native.run_instructions(pixels[None], target[None], unpacked(packed)[:, None])
    return target


def assert_same_spread(ours, theirs):
    """Kolmogorov and Smirnov's test, at about 1 in 10,000."""
    a, b = np.sort(ours), np.sort(theirs)
    levels = np.concatenate([a, b])
    gaps = a.searchsorted(levels, "right") / len(a) - b.searchsorted(levels, "right") / len(b)
    assert np.abs(gaps).max() < 2.2 * np.sqrt(1 / len(a) + 1 / len(b))
