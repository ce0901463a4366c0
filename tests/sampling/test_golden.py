"""Saved states must replay in every later release, so these values must never change."""

import hashlib

import numpy as np
import pytest

from dataserver_client import checkpoint
from dataserver_client.common.hashing import key_of, uniforms
from dataserver_client.prefetch.error_policy import replacement
from dataserver_client.sampling.base import SamplerState
from support.schedules import dealt

CASES = {
    "small": (1000, {"shuffle": True}),
    "largest sorted": (32_768, {"shuffle": True}),
    "smallest unsorted": (32_769, {"shuffle": True}),
    "large": (1_281_167, {"shuffle": True, "seed": -7}),
    "huge": (10**10, {"shuffle": True, "seed": 2**64 - 1}),
    "subset": (5000, {"shuffle": True, "records": slice(4000, 100, -3)}),
    "few blocks": (1000, {"shuffle": "blocks"}),
    "blocks of photographs": (1_281_167, {"shuffle": "blocks", "record_bytes": 110_000}),
    "blocks of digits": (3_000_001, {"shuffle": "blocks", "record_bytes": 800}),
    "weighted in order": ([700, 300], {"weights": [1, 2]}),
    "weighted": ([70_000, 300, 5000], {"weights": [0.5, 0.2, 0.3], "shuffle": True}),
    "weighted blocks": ([70_000, 5000], {"weights": [3, 1], "shuffle": "blocks"}),
}
ORDERS = {
    "small": "9e3360fde790c2a7",
    "largest sorted": "704c2a05ed7caab4",
    "smallest unsorted": "2368dc3370863c24",
    "large": "d12936d113036501",
    "huge": "ed5a35441bb31c11",
    "subset": "c8b57287b790f944",
    "few blocks": "96262c797b4eb5af",
    "blocks of photographs": "29e36be9a228d403",
    "blocks of digits": "887179258a8b7dd1",
    "weighted in order": "9f3e5b9dd8b6ca40",
    "weighted": "758fe0b928e5809f",
    "weighted blocks": "deb5b406143391d2",
}


def fingerprint(length, arguments):
    """Of some steps at the start, in the middle and over the end of two epochs."""
    schedule, digest = dealt(length, 64, 1, 3, "wrap", **{"seed": 5} | arguments), hashlib.sha256()
    count = schedule.order.length
    for state in (
        SamplerState(epoch, at) for epoch in (0, 89) for at in (0, count // 2, count - 200)
    ):
        for _ in range(3):
            step, state = schedule.step(state)
            digest.update(np.array([step.records, step.positions], "<i8").tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_orders(name):
    assert fingerprint(*CASES[name]) == ORDERS[name]


def test_the_first_shuffle():
    records = dealt(10, 10, shuffle=True).step(SamplerState(0))[0].records
    assert records.tolist() == [3, 9, 0, 7, 5, 6, 2, 4, 8, 1]


def test_the_hash():
    assert key_of(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    assert key_of(-1, 2, 3) == 5193809491884537434
    draws = uniforms(np.array([0, 2**40]), 2, 5, 2, 1)
    assert draws.tolist() == [
        [0.7347459279688349, 0.18677585059970425],
        [0.365783129433886, 0.1598092574994343],
    ]


def test_replacements():
    attempts = [replacement(17, attempt, range(1000), 5) for attempt in range(4)]
    assert attempts == [615, 164, 713, 262]
    assert [replacement(record, 1, np.arange(50) * 2, 0) for record in range(4)] == [42, 22, 38, 12]


@pytest.mark.parametrize("count", [1, 2, 64, 100])
def test_replacements_try_every_candidate_before_any_again(count):
    assert len({replacement(3, attempt, range(count), 0) for attempt in range(count)}) == count


def test_the_digests_of_subsets():
    assert checkpoint.digest(range(9, 0, -2)) == "5 from 9 by -2"
    assert checkpoint.digest(np.array([3, 1, 4])) == "0057aef4fe5ef616"
