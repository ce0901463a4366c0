"""Pinned plans. Saved states replay plans, so a change here breaks resuming across releases."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest

from dataserver_client.planning import plan_batches


def scatter(points, dimensions):
    """Irregular positions from integer arithmetic alone, so they are the same everywhere."""
    values = [pow(48271, i + 1, 2**31 - 1) for i in range(points * dimensions)]
    return np.reshape(values, (points, dimensions))


SCANS = {
    "metres": (scatter(1003, 2) * 1e-14, {"world_size": 2, "count": 7}),
    "raster": (np.mgrid[:30, :41].reshape(2, -1).T, {"count": 12, "axis": 1, "seed": 5}),
    "duplicates": (scatter(400, 3) % 3, {"world_size": 3, "count": 6, "seed": 2**40}),
    "many batches": (scatter(4000, 2), {"count": 1100}),
    "sampled": (scatter(7001, 2), {"count": 5}),
}
PINNED = {
    ("metres", "compact"): "5d4e98a11d4a3b43",
    ("metres", "spread"): "16f803c41307a6c6",
    ("raster", "compact"): "a99fe97aa082cca2",
    ("raster", "spread"): "b507a504f2af2e7e",
    ("duplicates", "compact"): "4d73cef431105872",
    ("duplicates", "spread"): "84834a323c0ca862",
    ("many batches", "compact"): "b89eaa76a0aa1617",
    ("many batches", "spread"): "2a02c066bbf068a3",
    ("sampled", "compact"): "22cb740b88603245",
    ("sampled", "spread"): "14d9f8810b368701",
    ("raster", "stripes"): "a5da002f605ef363",
    ("metres", "random"): "63d5c3883d3dd498",
    ("duplicates", "random"): "11a8e53ade77048d",
}


def digest(scan, method):
    positions, options = SCANS[scan]
    orders = [plan.order.tolist() for plan in plan_batches(positions, method=method, **options)]
    return hashlib.sha256(repr(orders).encode()).hexdigest()[:16]


@pytest.mark.parametrize(("scan", "method"), PINNED)
def test_a_plan_never_changes(scan, method):
    assert digest(scan, method) == PINNED[scan, method]


def test_plans_do_not_depend_on_vector_instructions():
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found")
    if not found:
        pytest.skip("NumPy uses no optional vector instructions on this CPU")
    printed = subprocess.run(
        [sys.executable, __file__],
        env={**os.environ, "NPY_DISABLE_CPU_FEATURES": " ".join(found)},
        capture_output=True,
        text=True,
        timeout=100,
        check=True,
    )
    assert printed.stdout.split() == list(PINNED.values())


if __name__ == "__main__":
    print(*(digest(*case) for case in PINNED))
