"""The extension's draws are those of the hash that saved states rely on."""

import numpy as np

from dataserver import native
from dataserver_client.common import hashing
from support.arrays import assert_same


def test_the_draws_are_those_of_the_hash(any_mode):
    counters = np.array([0, 1, -1, 2**63 - 1, -(2**63), 12345, 2**40])
    for chosen in (counters, counters[::-2], counters[:0], counters.astype(np.int32)):
        for count, keys in [(0, (1,)), (1, ()), (23, (2**64 - 1, -5, 7))]:
            found = native.uniforms(chosen, count, *keys)
            assert_same(found, hashing.uniforms(chosen, count, *keys))
