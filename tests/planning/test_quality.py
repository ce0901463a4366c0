"""How tight compact batches are and how even spread ones are, against tike's scores."""

import bz2
import io
import tracemalloc

import numpy as np
import pytest

from dataserver_client.planning import plan_batches


def spiral(points):
    i = np.arange(points)
    return np.sqrt(i)[:, None] * np.column_stack([np.cos(2.399963 * i), np.sin(2.399963 * i)])


def batches(positions, count, method, seed=0):
    [plan] = plan_batches(positions, count=count, method=method, seed=seed)
    return [plan.order[batch] for batch in plan.ranges]


def within(positions, groups):
    """Squared distances to the groups' means, over those to the overall mean."""
    scatters = [
        len(part) * part.var(axis=0, dtype=np.float64).sum()
        for part in [positions, *(positions[group] for group in groups)]
    ]
    return sum(scatters[1:]) / scatters[0]


def unevenness(groups, cells):
    """Variance of a group's count in a cell, over its mean: about 1 for a random split."""
    cell_of = np.empty(sum(map(len, cells)), dtype=int)
    for number, cell in enumerate(cells):
        cell_of[cell] = number
    counts = np.array([np.bincount(cell_of[group], minlength=len(cells)) for group in groups])
    return counts.var() / counts.mean()


@pytest.fixture(scope="module", params=["siemens star", "spiral of 5,000", "spiral of 20,000"])
def reference(request):
    """Positions, a count, tike's compact "within" and its wobbly center "between"."""
    if request.param == "spiral of 5,000":
        return spiral(5_000), 16, 0.0676, 1.1e-6
    if request.param == "spiral of 20,000":
        return spiral(20_000), 32, 0.0334, 1.0e-7
    path = request.getfixturevalue("real_data") / "ptycho" / "siemens-star-small.npz.bz2"
    return np.load(io.BytesIO(bz2.decompress(path.read_bytes())))["scan"][0], 8, 0.1461, 4.2e-5


@pytest.mark.parametrize("seed", [0, 1])
def test_compact_is_as_tight_as_tike(reference, seed):
    positions, count, tike, _ = reference
    assert within(positions, batches(positions, count, "compact", seed)) <= 1.02 * tike


def test_spread_means_agree_as_well_as_tike(reference):
    positions, count, _, tike = reference
    assert 1 - within(positions, batches(positions, count, "spread")) <= 10 * tike


def test_spread_batches_cover_the_stripe_evenly(reference):
    # Equal means alone prove little: concentric rings have them too.
    positions, count, _, _ = reference
    cells = batches(positions, count, "compact")
    assert unevenness(batches(positions, count, "spread"), cells) < 0.3
    assert 0.6 < unevenness(batches(positions, count, "random"), cells) < 1.4


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_spread_beats_a_random_split_in_any_dimension(dimensions):
    positions = np.random.default_rng(1).uniform(size=(2003, dimensions)) * 1e-9
    spread, random = (1 - within(positions, batches(positions, 9, m)) for m in ("spread", "random"))
    assert spread < random / 200


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("count", [3, 7, 12])
def test_compact_finds_separate_blobs(dimensions, count):
    random = np.random.default_rng(count)
    centres = np.unique(random.integers(0, 30, (60, dimensions)), axis=0)
    blob = random.permutation(np.arange(30 * count + 2) % count)
    noise = random.normal(scale=0.02, size=(len(blob), dimensions))
    positions = random.permutation(centres)[blob] + noise
    if dimensions == 1:
        # On a line the two larger blobs may be anywhere; leave their extra points out.
        keep = np.concatenate([np.flatnonzero(blob == number)[:30] for number in range(count)])
        positions, blob = positions[keep], blob[keep]
    assert all(len(set(blob[batch])) == 1 for batch in batches(positions, count, "compact"))


def test_a_stray_position_does_not_blur_the_others():
    positions = np.vstack([spiral(999), [[1e8, 1e8]]])
    # The stray's own batch is rightly the rim nearest to it, which is not compact.
    groups = [batch for batch in batches(positions, 10, "compact") if 999 not in batch]
    assert within(positions[:999], groups) < 0.125 * 9 / 10


def test_thousands_of_batches_are_tight_in_bounded_memory():
    positions, count = spiral(20_000), 4_000
    tracemalloc.start()
    try:
        groups = batches(positions, count, "compact")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100e6  # a table of points by batches would take 640 MB
    assert within(positions, groups) < 1.1 / count  # round clusters would score 1 / count


def test_compact_tiles_a_raster_as_well_as_squares():
    # Halving cannot make a 5 by 5 tiling, and trades between two clusters stall 9% above it.
    positions = np.mgrid[:60, :60].reshape(2, -1).T
    assert within(positions, batches(positions, 25, "compact")) < 1.02 / 25
