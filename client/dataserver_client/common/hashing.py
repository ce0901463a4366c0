"""The only source of randomness: a hash of a counter, so nothing carries state.

Saved loader states replay through these functions. Their results must never change.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from dataserver_client.common.schema import Indices

_WORD = (1 << 64) - 1
# SplitMix64's increment and multipliers.
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# The constants again as arrays, which NumPy handles faster than scalars.
_STEP, _BY_FIRST, _BY_SECOND, _11, _27, _30, _31 = (
    np.array(number, np.uint64) for number in (_GAMMA, _FIRST, _SECOND, 11, 27, 30, 31)
)

# Up to this many items, sorting hashes is cheap, and every order is exactly as likely.
SORTED_UP_TO = 1 << 15
_FEISTEL_ROUNDS = 6

# The first key after the seed says what a hash is for, so that no two uses are related.
ORDER, DRAWS, REPLACEMENT, PYTHON, BLOCKS, MIX, BUCKETS = 1, 2, 3, 4, 5, 6, 7


@functools.lru_cache(256)
def key_of(*keys: int) -> int:
    """Fold whole numbers into one 64-bit key."""
    state = 0
    for key in keys:
        state = _mixed(((state ^ (int(key) & _WORD)) + _GAMMA) & _WORD)
    return state


def _mixed(state: int) -> int:
    state = ((state ^ state >> 30) * _FIRST) & _WORD
    state = ((state ^ state >> 27) * _SECOND) & _WORD
    return state ^ state >> 31


def hashed_one(counter: int, *keys: int) -> int:
    """`hashed` for a single counter, which is quicker without NumPy."""
    return _mixed((counter * _GAMMA + key_of(*keys)) & _WORD)


def hashed(counters: Indices | NDArray[np.uint64], *keys: int) -> NDArray[np.uint64]:
    """64 random bits for each counter."""
    state = counters.astype(np.uint64)
    state *= _STEP
    if keys:
        state += np.uint64(key_of(*keys))
    state ^= state >> _30
    state *= _BY_FIRST
    state ^= state >> _27
    state *= _BY_SECOND
    state ^= state >> _31
    return state


def uniforms(counters: Indices, count: int, *keys: int) -> NDArray[np.float64]:
    """`count` independent numbers in [0, 1) for each counter, as its row."""
    streams = np.arange(count, dtype=np.uint64)[:, None] + hashed(counters, *keys)
    return ((hashed(streams) >> _11).view(np.int64) * np.float64(2.0**-53)).T


def permuted(offsets: Indices, length: int, *keys: int) -> Indices:
    """Return where a keyed shuffle of range(length) sends these offsets, without a full table."""
    if length <= SORTED_UP_TO:
        order = np.argsort(hashed(np.arange(length), *keys), kind="stable")
        return order[offsets].astype(np.int64, copy=False)
    key, bits = key_of(*keys), (length - 1).bit_length()
    places = _feistel(offsets.astype(np.uint64), bits, key)
    # The network permutes a power of two. Repeating it until the result is in range is a bijection.
    outside = np.flatnonzero(places >= length)
    while len(outside):
        places[outside] = again = _feistel(places[outside], bits, key)
        outside = outside[again >= length]
    return places.astype(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, key: int) -> NDArray[np.uint64]:
    low_bits = bits // 2
    high_bits = bits - low_bits
    high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
    for turn in range(0, _FEISTEL_ROUNDS, 2):
        high ^= hashed(low, key, turn) >> np.uint64(64 - high_bits)
        low ^= hashed(high, key, turn + 1) >> np.uint64(64 - low_bits)
    joined: NDArray[np.uint64] = high << np.uint64(low_bits) | low
    return joined
