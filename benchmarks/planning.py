"""Quality and CPU time of `plan_batches` on one rank, beside tike's figures.

Run `python benchmarks/planning.py`. The siemens star needs DATASERVER_TEST_DATA.
"""

import bz2
import io
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dataserver_client.planning import Plan, plan_batches

# Score and seconds of tike (August 2024) on one core; "spread" is its wobbly center.
# These were measured once, not by this script.
TIKE = {
    ("siemens star", 516, 8, "compact"): ("0.1461", "-"),
    ("siemens star", 516, 8, "spread"): ("4.2e-05", "-"),
    ("spiral", 5_000, 16, "compact"): ("0.0676", "1.6"),
    ("spiral", 5_000, 16, "spread"): ("1.1e-06", "1.3"),
    ("spiral", 20_000, 32, "compact"): ("0.0334", "50"),
    ("spiral", 20_000, 32, "spread"): ("1.0e-07", "16"),
}
SPIRALS = [(5_000, 16), (20_000, 32), (20_000, 1_000), (200_000, 32), (200_000, 1_000)]
HEADINGS = ("positions", "points", "count", "method", "score", "ours", "tike", "seconds", "tike")
ROW = "{:<13}{:>8}{:>7}  {:<9}{:<9}{:>8}{:>9}{:>9}{:>8}"


def scans() -> Iterator[tuple[str, np.ndarray, int]]:
    if folder := os.environ.get("DATASERVER_TEST_DATA"):
        packed = Path(folder, "ptycho", "siemens-star-small.npz.bz2").read_bytes()
        yield "siemens star", np.load(io.BytesIO(bz2.decompress(packed)))["scan"][0], 8
    for points, count in SPIRALS:
        turns = np.exp(2.399963j * np.arange(points)) * np.sqrt(np.arange(points))
        yield "spiral", np.column_stack([turns.real, turns.imag]), count


def between(positions: np.ndarray, plan: Plan) -> float:
    """Return the share of the variance that lies between the batches' means."""
    centred = positions[plan.order] - positions.mean(axis=0, dtype=np.float64)
    sums = np.add.reduceat(centred, [batch.start for batch in plan.ranges])
    sizes = [len(batch) for batch in plan.ranges]
    return float(((sums**2).sum(axis=1) / sizes).sum() / (centred**2).sum())


def main() -> None:
    print("Planning: lower scores are better; seconds are CPU time")
    print(ROW.format(*HEADINGS))
    for name, positions, count in scans():
        for method in ("compact", "spread"):
            began = time.thread_time()
            [plan] = plan_batches(positions, count=count, method=method)
            seconds = f"{time.thread_time() - began:.3f}"
            share = between(positions, plan)
            if method == "compact":
                score = ("within", f"{1 - share:.4f}")
            else:
                score = ("between", f"{share:.1e}")
            case = (name, len(positions), count, method)
            tike_score, tike_seconds = TIKE.get(case, ("-", "-"))
            print(ROW.format(*case, *score, tike_score, seconds, tike_seconds))


if __name__ == "__main__":
    main()
