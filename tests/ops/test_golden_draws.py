"""Saved states must replay in every later release, so these values must never change."""

import hashlib

import numpy as np
import pytest

from dataserver_client import transforms as T
from support.transforming import placed, transformed

POSITIONS = np.arange(500) * 2**27 + 3
FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip(0.3)]
# The transforms, and the width and height of each of a record's images.
CASES = {
    "flips": (FLIPS, [(2, 2)]),
    "crop": ([T.RandomCrop((5, 7))], [(40, 30)]),
    "padded crop": ([T.RandomCrop(8, padding=(1, 2, 3, 4))], [(8, 8)]),
    "crop padded if needed": ([T.RandomCrop(8, pad_if_needed=True)], [(5, 20)]),
    "resized crop": ([T.RandomResizedCrop(8)], [(50, 37)]),
    "resized crop that seldom fits": ([T.RandomResizedCrop(8, (0.2, 1), (0.5, 1))], [(60, 15)]),
    "two crops": ([T.Resize(20), T.RandomCrop(12), *FLIPS, T.RandomCrop(4)], [(31, 23)]),
    "pair": ([T.RandomResizedCrop(16), T.RandomCrop(8), *FLIPS], [(48, 36), (12, 9), (20, 20)]),
}
PIXELS = {
    "flips": "cc28c8894e1a7722",
    "crop": "3c211aa20f64e5b5",
    "padded crop": "c3b8276287fde217",
    "crop padded if needed": "e5c0f475d7fc2eb2",
    "resized crop": "a7f70543f59899f6",
    "resized crop that seldom fits": "ed5f59cc1cbf526c",
    "two crops": "d564d446274ad18c",
    "pair": "0798ee7952ee17c4",
}


def fingerprint(transforms, sizes):
    columns = {}
    for number, (width, height) in enumerate(sizes):
        image = (np.arange(width * height) * 37 % 251).astype(np.uint8).reshape(height, width, 1)
        columns[f"image{number}"] = np.broadcast_to(image, (len(POSITIONS), *image.shape))
    made = transformed(transforms, POSITIONS, 5, **columns)
    return hashlib.sha256(b"".join(np.array(rows).tobytes() for rows in made)).hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_pixels(name):
    assert fingerprint(*CASES[name]) == PIXELS[name]


def test_the_boxes_of_a_photograph():
    boxes = placed(T.RandomResizedCrop(224), (5000, 3750), range(20_000)).box
    assert boxes[:2].tolist() == [[1953, 341, 1760, 1666], [170, 259, 4541, 3439]]
    assert boxes.sum(axis=0).tolist() == [21929219, 10448751, 56334336, 53933031]
