"""The suite runs, and its sums are right. No test here depends on a speed."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
Disk = runpy.run_path(str(CHECKOUT / "benchmarks" / "slow_disk.py"))["Disk"]


def run(module, *arguments, **env):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(
        command, cwd=CHECKOUT, env=os.environ | env, capture_output=True, text=True, timeout=100
    )


def quick(folder, *arguments):
    out = folder / "out.json"
    options = ["--quick", "--seconds=0.05", "--cache", folder, "--json", out]
    done = run("benchmarks", *options, *arguments, DATASERVER_BENCH_TORCH="/no/python")
    return done, {row["name"]: row for row in json.loads(out.read_text())["rows"]}


def test_rows_are_measured_judged_or_reported_as_not_run(tmp_path):
    done, rows = quick(tmp_path, "small", "two-disks", "python-dataset")
    assert done.returncode == 0, done.stderr
    assert "generated" in done.stdout
    assert rows.keys() == {"small", "two-disks", "python-dataset"}
    assert rows["small"]["ours"]["median"] > 0
    for name in ("small", "python-dataset"):
        assert rows[name]["verdict"] == "not run: torchvision is not installed"
    disks = rows["two-disks"]
    ratio = disks["ours"]["median"] / disks["peer"]["median"]
    assert disks["ratio"]["rounds"] == [pytest.approx(ratio)]
    assert disks["verdict"] == ("met" if ratio >= 1.8 else "MISSED")

    (database,) = tmp_path.glob("*/digits/data.mdb")
    database.write_bytes(b"damaged")
    done, rows = quick(tmp_path, "small")
    assert (done.returncode, rows["small"]["verdict"]) == (1, "FAILED")
    assert "digits" in done.stderr


_FAMILY = """
import os, time
from benchmarks.cpu_time import adopt_orphans, family_cpu_s

def work():
    while time.process_time() < 0.2:
        pass

adopt_orphans()
before, (done, report), (wait, release) = family_cpu_s(), os.pipe(), os.pipe()
if not os.fork():  # a child that ends, and a detached grandchild that stays
    work()
    if not os.fork():
        os.setsid()
        os.close(release)
        work()
        os.write(report, b".")
        os.read(wait, 1)
    os._exit(0)
os.wait()
os.read(done, 1)
print(family_cpu_s() - before)
"""


def test_cpu_time_counts_ended_and_detached_processes():
    command = [sys.executable, "-c", _FAMILY]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=60)
    assert 0.35 < float(done.stdout) < 0.55, done.stderr


def test_an_unknown_row_is_refused():
    done = run("benchmarks", "fastest")
    assert done.returncode == 2
    assert "'fastest'" in done.stderr


def test_the_chart_has_a_bar_to_scale_for_each_rate(tmp_path):
    def row(name, ours, peer):
        return {"name": name, "ours": {"median": ours}, "peer": {"label": name, "median": peer}}

    rows = [row("first-epoch", 2000, 500), row("ffcv", 2000, None), row("small", 9e5, 9e4)]
    (tmp_path / "in.json").write_text(json.dumps({"rows": rows}))
    assert run("benchmarks.chart", tmp_path / "in.json", tmp_path / "out.svg").returncode == 0
    bars = ElementTree.parse(tmp_path / "out.svg").findall("{*}rect")
    assert [bar.get("width") for bar in bars] == ["400", "100"]


def test_the_slow_disk_seeks_streams_queues_and_forgets():
    size = 1 << 20
    disk = Disk(seek_s=10, bytes_per_s=size, cache_bytes=3 * size)

    def request(now, *places):
        return disk.request([place * size for place in places], [size] * len(places), now)

    assert request(0, 1, 0) == 12  # one seek
    assert request(5, 7) == 23  # behind the first request
    assert request(6, 1) == 12  # on its way
    assert request(100, 0, 7) == 100  # cached
    assert request(100, 8) == 101  # under the head
    assert request(200, 0) == 211  # pushed out
