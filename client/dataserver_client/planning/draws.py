"""The random numbers of planning."""

import numpy as np
from numpy.typing import NDArray

from dataserver_client.common.hashing import hashed

# This keeps these hashes unrelated to a loader's shuffles and transforms under the same seed.
_PLANNING = int.from_bytes(b"plan", "big")
SPLIT, ANGLE, SWEEP = 1, 2, 3


def draws(count: int, seed: int, *use: int) -> NDArray[np.uint64]:
    """Return `count` random words that depend on the arguments alone."""
    return hashed(np.arange(count, dtype=np.int64), seed, _PLANNING, *use)
