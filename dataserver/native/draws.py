"""A native `hashing.uniforms`. NumPy needs about twenty calls for it, even for a few draws."""

import numpy as np
from numpy.typing import NDArray

from dataserver.native import extension
from dataserver_client.common import hashing
from dataserver_client.common.schema import Indices


def uniforms(counters: Indices, count: int, *keys: int) -> NDArray[np.float64]:
    """`count` independent numbers in [0, 1) for each counter, as its row."""
    if not extension.compiled:
        return hashing.uniforms(counters, count, *keys)
    drawn = np.empty((count, len(counters)))
    counters = np.ascontiguousarray(counters, np.int64)
    extension.compiled.uniforms(counters, hashing.key_of(*keys), drawn)
    return drawn.T
