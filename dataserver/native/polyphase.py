"""Applies a polyphase filter, which resamples audio."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dataserver.native import extension
from dataserver_client.common.schema import Array

LANES = 32  # The products are added in this many sums, which are then added by halves.
_BLOCK = 1024


def polyphase(source: Array, weights: Array, down: int, phase: int, target: Array) -> None:
    """Set `target[n]` to the dot product of `weights[row]` with `source[place:]`.

    Here `place, row = divmod(phase + n * down, len(weights))`. All arrays are contiguous float32,
    and the length of a row of weights is a multiple of LANES.
    """
    up, taps = weights.shape
    if any(x.dtype != np.float32 or not x.flags.c_contiguous for x in (source, weights, target)):
        raise ValueError("the arrays must be contiguous float32")
    if extension.compiled:
        extension.compiled.polyphase(source, weights, target, up, down, phase)
        return
    if not taps or taps % LANES or down < 1 or not 0 <= phase < up:
        raise ValueError("the filter is not valid")
    if len(target) and (phase + (len(target) - 1) * down) // up + taps > len(source):
        raise ValueError("the source is too short")
    for start in range(0, len(target), _BLOCK):
        block = target[start : start + _BLOCK]
        places, rows = np.divmod(phase + np.arange(start, start + len(block)) * down, up)
        sums = np.zeros((len(block), LANES), np.float32)
        with np.errstate(all="ignore"):
            products = sliding_window_view(source, taps)[places] * weights[rows]
            for tap in range(0, taps, LANES):
                sums += products[:, tap : tap + LANES]
            while half := sums.shape[1] // 2:
                sums = sums[:, :half] + sums[:, half:]
        block[:] = sums[:, 0]
