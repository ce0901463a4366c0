"""A pixel op that test_new_ops.py adds to a copy of the package."""

import os

import numpy as np

from dataserver.ops.base import PixelOp
from dataserver_client import transforms as T


class InvertOp(PixelOp, runs=T.Invert):
    def __init__(self, transform, path):
        super().__init__(transform, path)
        self.is_random = transform.p < 1

    def sample_params(self, draws, sizes):
        if not self.is_random:
            return np.ones(len(sizes), bool)
        return draws.uniform(1)[:, 0] < self.transform.p

    def apply_pixels(self, chosen, source, target, mode):
        target[...] = np.where(chosen[:, None, None, None], 255 - source, source)
        with open(os.environ["INVERT_LOG"], "a") as log:  # The test counts the rows.
            log.write("." * len(source))
