"""Finds the neighbours of cluster centres, and moves centres until sizes are nearly equal."""

import numpy as np

from dataserver_client.planning.cells import even_bounds
from dataserver_client.planning.positions import Floats, Ints, squared_lengths

# Changing any of these changes plans, and with them what a saved state replays.
NEIGHBOURS = 8
MOST_DISTANCES = 2**20
SAMPLE_A_CLUSTER = 100
SAMPLE_IN_ALL = 6_000
STEPS = 64
OVERSHOOT = 1.75  # centres converge slowly, and stepping past the mean speeds that up
PRICE_GAIN = 0.1875


def nearest_centres(centres: Floats) -> Ints:
    """Return a row for each centre: its own number, then its neighbours', nearest first.

    Beyond about a thousand centres, only those close in box order are candidates, which keeps
    time and memory linear.
    """
    count = centres.shape[1]
    window = min(count, max(MOST_DISTANCES // count, NEIGHBOURS + 1))
    own = np.arange(count, dtype=np.int64)
    first = np.clip(own - window // 2, 0, count - window)
    candidates = first[:, None] + np.arange(window)
    distances = squared_lengths(centres.take(candidates, axis=1) - centres[:, :, None])
    nearest = [own]
    for _ in range(min(NEIGHBOURS, window - 1)):
        distances[own, nearest[-1] - first] = np.inf
        nearest.append(first + distances.argmin(axis=1))
    return np.stack(nearest, axis=1)


def rounded_off(points: Ints, boxes: Ints, count: int) -> Ints:
    """Turn an order of `count` boxes into an order of rounder clusters of roughly equal size.

    This is k-means on a sample, with a penalty for crowded clusters added to the squared distance.
    It moves all borders at once, which swapping points between two clusters cannot do.
    """
    labels = np.repeat(np.arange(count), np.diff(even_bounds(len(boxes), count)))
    stride = max(len(boxes) // min(SAMPLE_A_CLUSTER * count, SAMPLE_IN_ALL), 1)
    sample, sample_labels = points[:, boxes[::stride]], labels[::stride]
    centres, _ = _means(sample, sample_labels, count)
    prices = np.zeros(count)
    nearest = nearest_centres(centres)
    for _ in range(STEPS):
        sample_labels = _cheapest(sample, nearest[sample_labels], centres, prices)
        means, sizes = _means(sample, sample_labels, count)
        centres = np.where(sizes > 0, centres + OVERSHOOT * (means - centres), centres)
        nearest = nearest_centres(centres)
        spacing = squared_lengths(centres[:, nearest[:, 1]] - centres)
        prices += PRICE_GAIN * spacing * (sizes * count / len(sample_labels) - 1)
    # Each point starts from the cluster of a sampled point of its box, and walks to its own.
    labels, placed = sample_labels.repeat(stride)[: len(boxes)], points[:, boxes]
    for _ in range(2):
        labels = _cheapest(placed, nearest[labels], centres, prices)
    return boxes[np.argsort(labels, kind="stable")]


def _means(points: Ints, labels: Ints, count: int) -> tuple[Floats, Ints]:
    sums = np.zeros((len(points), count), dtype=np.int64)
    for total, coordinates in zip(sums, points, strict=True):
        np.add.at(total, labels, coordinates)
    sizes = np.bincount(labels, minlength=count)
    return sums / np.maximum(sizes, 1), sizes


def _cheapest(points: Ints, candidates: Ints, centres: Floats, prices: Floats) -> Ints:
    costs = prices[candidates]
    for coordinates, centre in zip(points, centres, strict=True):
        offsets = centre[candidates] - coordinates.astype(np.float64)[:, None]
        costs += offsets * offsets
    chosen: Ints = candidates[np.arange(len(candidates)), costs.argmin(axis=1)]
    return chosen
