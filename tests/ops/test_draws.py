"""The random transforms' distributions."""

import math
import random

import numpy as np
import pytest

from dataserver_client import transforms as T
from support.transforming import assert_same_boxes, placed

COUNT = 6000


def usual_box(rng, width, height, scale, ratio):
    """The Inception crop as torchvision documents it, drawn one attempt after another."""
    for _ in range(10):
        area = width * height * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(*map(math.log, ratio)))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return rng.randint(0, width - across), rng.randint(0, height - down), across, down
    across, down = width, height
    if width / height < ratio[0]:
        down = round(width / ratio[0])
    elif width / height > ratio[1]:
        across = round(height * ratio[1])
    return (width - across) // 2, (height - down) // 2, across, down


@pytest.mark.parametrize("size", [(500, 375), (32, 32), (900, 100), (40, 700)])
@pytest.mark.parametrize(("scale", "ratio"), [((0.08, 1), (3 / 4, 4 / 3)), ((0.7, 1), (0.2, 3))])
def test_random_resized_crop_has_the_usual_distribution(size, scale, ratio):
    rng = random.Random(0)
    usual = np.array([usual_box(rng, *size, scale, ratio) for _ in range(COUNT)])
    assert_same_boxes(placed(T.RandomResizedCrop(8, scale, ratio), size, range(COUNT)).box, usual)


def test_random_crop_reaches_every_corner_equally():
    corners = placed(T.RandomCrop(4, padding=(1, 0, 0, 2)), (6, 4), range(COUNT)).window[:, :2]
    found, counts = np.unique(corners, axis=0, return_counts=True)
    assert found.tolist() == [[x, y] for x in range(-1, 3) for y in range(3)]
    assert np.abs(counts - COUNT / 12).max() < 90


@pytest.mark.parametrize("p", [0, 0.2, 1])
def test_a_flip_has_its_chance(p):
    flips = placed(T.RandomVerticalFlip(p), (4, 4), range(COUNT)).flips
    assert flips.mean(axis=0) == pytest.approx([0, p], abs=0.1 * p * (1 - p))
