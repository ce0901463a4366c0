"""Check a user's positions, and move them onto an integer grid."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dataserver_client.errors import UsageError

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# The grid is fine enough that one distant position does not merge the others, and coarse enough
# that the coordinates of 2**30 points sum within int64.
GRID_STEPS = 2**32


def checked_positions(positions: ArrayLike) -> NDArray[Any]:
    """Return finite positions as a (records, dimensions) array of integers or float64."""
    wanted = "positions must be real numbers of shape (records,) or (records, dimensions)"
    try:
        array = np.asarray(positions)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{wanted}: {error}") from error
    if array.dtype.kind not in "iuf":
        raise UsageError(f"{wanted}, not of type {array.dtype}")
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] == 0:
        raise UsageError(f"{wanted}, not of shape {array.shape}; give one row per record")
    if array.dtype.kind != "f":
        return array
    array = array.astype(np.float64, copy=False)
    bad = np.flatnonzero(~np.isfinite(array).all(axis=1))
    if len(bad):
        others = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
        raise UsageError(
            f"the position of record {bad[0]}{others} has a NaN or an infinity: "
            f"{array[bad[0]].tolist()}; correct it or leave the record out"
        )
    return array


def on_grid(positions: NDArray[Any]) -> Ints:
    """Return (dimensions, records) coordinates from 0 to GRID_STEPS, all axes scaled alike."""
    lowest = positions.min(axis=0)
    if positions.dtype.kind == "f":
        # The difference of two finite floats can overflow; that of their halves cannot.
        shrink = 0.5 if np.abs(positions).max() >= 2.0**1023 else 1.0
        offsets = positions * shrink - lowest * shrink
    else:
        # Unsigned subtraction wraps to the exact distance, however large the integers are.
        offsets = (positions.astype(np.uint64) - lowest.astype(np.uint64)).astype(np.float64)
    extent = offsets.max() or 1.0
    grid: Ints = np.rint(offsets / extent * GRID_STEPS).T.astype(np.int64, order="C")
    return grid


def squared_lengths(vectors: Floats) -> Floats:
    """Sum the squares over the first axis, in a fixed order."""
    total: Floats = np.zeros(vectors.shape[1:])
    for component in vectors:
        total += component * component
    return total
