"""A record's images move together, whatever their resolutions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataserver_client import transforms as T
from support.transforming import transformed

FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]


def enlarged(pixels, factor):
    return pixels.repeat(factor, axis=-3).repeat(factor, axis=-2)


@given(
    factor=st.integers(2, 4),
    high_first=st.booleans(),
    gather=st.sampled_from([np.asarray, list]),
    order=st.permutations(range(5)),
    mode=st.sampled_from(["constant", "edge", "symmetric"]),
)
def test_crops_and_flips_keep_a_pair_aligned(factor, high_first, gather, order, mode):
    low = np.random.default_rng(0).integers(0, 256, (6, 15, 18, 3), np.uint8)
    unit = factor if high_first else 1
    crops = iter(
        [
            T.RandomCrop(12 * unit, 2 * unit, padding_mode=mode),
            T.CenterCrop(9 * unit),
            T.RandomCrop(5 * unit),
        ]
    )
    steps = [FLIPS[number] if number < 2 else next(crops) for number in order]
    pair = {"low": gather(low), "high": gather(enlarged(low, factor))}
    names = ["high", "low"] if high_first else ["low", "high"]
    made = dict(zip(names, transformed(steps, **{name: pair[name] for name in names}), strict=True))
    assert np.shape(made["low"]) == (6, 5, 5, 3)
    assert np.array_equal(enlarged(np.array(made["low"]), factor), made["high"])


def ramps(width, height):
    """Each pixel holds where its centre lies, from 0 to 1."""
    across, down = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    return np.stack([across, down], axis=2).astype(np.float32)


@pytest.mark.parametrize("gather", [np.asarray, list])
@pytest.mark.parametrize(
    ("partner", "side"), [((60, 40), 8), ((480, 320), 64), ((100, 100), 32), ((239, 161), 32)]
)
@pytest.mark.parametrize("steps", [[T.RandomResizedCrop(32)], [T.Resize(80), T.RandomCrop(32)]])
def test_a_resize_keeps_a_whole_factor_and_evens_out_any_other(gather, partner, side, steps):
    columns = {"a": gather([ramps(240, 160)] * 20), "b": gather([ramps(*partner)] * 20)}
    first, second = map(np.array, transformed([*steps, *FLIPS], **columns))
    assert (first.shape, second.shape) == ((20, 32, 32, 2), (20, side, side, 2))

    def quarters(images):
        half = images.shape[1] // 2
        return images.reshape(20, 2, half, 2, half, 2).mean(axis=(2, 4))

    assert np.abs(quarters(first) - quarters(second)).max() < 1 / min(partner)


def test_a_row_does_not_depend_on_the_sizes_of_its_neighbours():
    steps = [T.RandomResizedCrop(32), T.RandomCrop(16, 4), *FLIPS]
    firsts = [ramps(64, 48)] * 4
    seconds = [ramps(*size) for size in [(64, 48), (16, 12), (32, 24), (50, 50)]]
    together = transformed(steps, a=firsts, b=seconds)
    for row in range(4):
        alone = transformed(steps, [row], a=[firsts[row]], b=[seconds[row]])
        assert all(np.array_equal(a[0], b[row]) for a, b in zip(alone, together, strict=True))
