"""The script that compares accuracies runs, and its network learns."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(300)
def test_each_side_learns_the_drawn_digits():
    command = [sys.executable, "-m", "benchmarks.accuracy", "--seeds=2", "--epochs=2"]
    checkout = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    accuracies = [float(found) for found in re.findall(r"([\d.]+)%", done.stdout)]
    assert len(accuracies) == 6 and min(accuracies) > 25, done.stdout
