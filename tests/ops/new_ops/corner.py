"""A geometric op that test_new_ops.py adds to a copy of the package."""

import numpy as np

from dataserver.ops.geometry import GeometricOp
from dataserver_client import transforms as T


class CornerOp(GeometricOp, runs=T.RandomCorner):
    def sample_params(self, draws, sizes):
        return (draws.uniform(2) < 0.5) * (sizes - self.transform.side)

    def apply(self, corners, geometry):
        geometry.crop(corners, np.array([self.transform.side] * 2))
