"""Seeds the global generators for one batch. Saved states replay these seeds."""

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import torch
from dataserver_client.usercode.albumentations import AlbumentationsSeeder

_MT19937_BYTES = 624 * 4 + 4  # its words, and how many of them it has used


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)  # torch has the same algorithm, and takes the low word
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed the GPUs too
    if (cv2 := sys.modules.get("cv2")) is not None:
        cv2.setRNGSeed(seed >> 16 & 0x7FFFFFFF)


def call_seeded(call: Callable[[], Any], seed: int, restore: bool) -> Any:
    """With `restore`, the generators are afterwards exactly as they were before."""
    if restore:
        python, restore_numpy, own = random.getstate(), _save_numpy(), torch.get_rng_state()
    try:
        seed_globals(seed)
        if (library := sys.modules.get("albumentations")) is None:
            return call()
        with AlbumentationsSeeder(library, seed):
            return call()
    finally:
        if restore:
            random.setstate(python)
            restore_numpy()
            torch.default_generator.set_state(own)


def _save_numpy() -> Callable[[], Any]:
    """A function that restores NumPy's global generator.

    `get_state` and `set_state` together take longer than a small batch does, so the usual
    generator's memory is copied instead.
    """
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        address = bits.ctypes.state_address
        before = ctypes.string_at(address, _MT19937_BYTES)
        # NumPy makes normal numbers in pairs. If this draw uses no bits, it was a cached spare.
        spare = np.random.standard_normal()
        if ctypes.string_at(address, _MT19937_BYTES) != before:
            return functools.partial(_restore_numpy, address, before)
        state = {**bits.state, "has_gauss": 1, "gauss": spare}
        return functools.partial(np.random.set_state, state)
    return functools.partial(np.random.set_state, np.random.get_state(legacy=False))


def _restore_numpy(address: int, content: bytes) -> None:
    np.random.seed(0)  # this drops any spare normal number that the batch left
    ctypes.memmove(address, content, _MT19937_BYTES)
