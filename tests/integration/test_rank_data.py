"""Ranks of one job, each a process, that see the same data or do not."""

import json
import os
import select
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from support.daemon import Daemon
from support.data import write_folder
from support.launching import loopback

pytestmark = pytest.mark.slow

RANK = """
import json, sys
import numpy as np
from dataserver_client import DataChangedError, DatasetSpec, Loader

class Numbers:
    def __init__(self, values): self.values = list(values)
    def __len__(self): return len(self.values)
    def __getitem__(self, index): return self.values[index]

def make(data, epoch=None):
    global loader
    fields = None if isinstance(data, Numbers) else ["record"]
    loader = Loader(data, 1, fields=fields, server=sys.argv[1] or None)
    if epoch is not None:
        loader.set_epoch(epoch)
    return len(loader)

def read():
    return len(list(loader))

for line in sys.stdin:
    try:
        print(json.dumps(eval(line)), flush=True)
    except DataChangedError as error:
        print(json.dumps(str(error)), flush=True)
"""


@pytest.fixture
def start():
    """Starts a rank of two, as a function that evaluates an expression there."""
    with ExitStack() as stack:
        launch = loopback()

        def start(rank, server="", cwd=None, **variables):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
            process = subprocess.Popen(
                [sys.executable, "-c", RANK, server],
                env={**os.environ, **launch, **place, **variables},
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)

            def evaluate(expression):
                print(expression, file=process.stdin, flush=True)
                assert select.select([process.stdout], [], [], 60)[0]
                return json.loads(process.stdout.readline())

            return evaluate

        yield start


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "photos", 4, 0, (8, 8))


def grow(folder, count):
    """The files that are there stay as they are."""
    for number in range(len(list(folder.iterdir())), count):
        (folder / f"{number:06}.jpg").write_bytes((folder / "000000.jpg").read_bytes())


@pytest.fixture(params=["embedded", "standalone", "tcp"])
def served(request, folder):
    """The server, and the dataset's name."""
    if request.param == "embedded":
        yield "", repr(str(folder))
        return
    with Daemon(f"x={folder}", "--workers=1", tcp=True) as daemon:
        yield daemon.tcp if request.param == "tcp" else daemon.endpoint, "'x'"


def test_both_ranks_are_refused_until_they_open_the_same_data(start, folder, served):
    server, name = served
    ranks = first, second = start(0, server), start(1, server)
    assert first(f"make({name})") == 2
    grow(folder, 6)
    assert second(f"make({name})") == 3
    assert first("read()") == 2
    for rank in second, second, first:  # trying again does not help
        said = rank("[read(), read(), read(), read()]")
        assert "rank 0 and rank 1 see different data" in said
        assert "4 records and the second 6" in said and "new Loader" in said
    assert [rank(f"make({name}), read()") for rank in ranks] == [[3, 3]] * 2


def test_a_new_loader_for_each_epoch_of_growing_data(start, folder):
    first, second, name = start(0), start(1), repr(str(folder))
    assert [rank(f"make({name})") for rank in (first, second)] == [2, 2]
    assert first("read()") == 2
    grow(folder, 6)
    assert first(f"make({name}), read()") == [3, 3]  # before the other has begun
    assert second(f"read(), make({name}), read()") == [2, 3, 3]
    assert first(f"make({name}), read()") == [3, 3]
    (folder / "000005.jpg").rename(folder / "000006.jpg")
    assert "6 records and the second as many different ones" in second(f"make({name}), read()")


def test_loaders_that_only_one_rank_makes(start, folder):
    first, second, name = start(0), start(1), repr(str(folder))
    assert first(f"make({name})") == 2
    grow(folder, 6)
    assert first(f"make({name}), read(), make({name}, 0), read()") == [3] * 4
    assert second(f"make({name}, 0), read()") == [3, 3]
    grow(folder, 8)
    assert [rank(f"make({name}, 1), read()") for rank in (second, first)] == [[4, 4]] * 2


def test_ranks_that_have_data_of_their_own(start, tmp_path):
    ranks = []
    for rank in range(2):
        (home := tmp_path / str(rank)).mkdir()
        np.save(home / "x.npy", np.zeros(4 + 2 * rank))
        ranks.append(start(rank, cwd=home))
    for data in "'x.npy'", "DatasetSpec(sources=['x.npy', 'x.npy'], mix='concat')":
        steps = [rank(f"make({data}), read()") for rank in ranks]
        assert steps in ([[2, 2], [3, 3]], [[4, 4], [6, 6]])
    for data in "Numbers(range({0}, {0} + 4))", "dict(x=np.arange(4) + {0})":
        assert [rank(f"make({data.format(n)}), read()") for n, rank in enumerate(ranks)] == [
            [2, 2]
        ] * 2


@pytest.mark.parametrize("data", ["Numbers(range({}))", "dict(x=np.arange({}))"])
def test_datasets_in_memory_of_different_lengths(start, data):
    first, second = start(0), start(1)
    assert first(f"make({data.format(4)}), read()") == [2, 2]
    assert "4 records and the second 6" in second(f"make({data.format(6)}), read()")


def test_other_jobs_and_a_restarted_one_are_not_compared(start, folder):
    with Daemon(f"x={folder}", "--workers=1") as daemon:
        before = [start(rank, daemon.endpoint) for rank in range(2)]
        after = [start(rank, daemon.endpoint) for rank in range(2)]
        other = start(1, daemon.endpoint, MASTER_PORT="1")
        assert before[0]("make('x'), read()") == [2, 2]
        before[1]("make('x')")
        grow(folder, 6)
        assert other("make('x'), read()") == [3, 3]
        assert before[1]("read(), make('x'), read()") == [2, 3, 3]
        assert [rank("make('x'), read()") for rank in after] == [[3, 3]] * 2


@pytest.mark.parametrize("setting", ["split", "select"])
def test_parts_of_one_path_are_different_datasets(start, tmp_path, setting):
    parts = {"train": np.arange(40, dtype="uint16"), "val": np.arange(24, dtype="uint16")}
    if setting == "split":
        for name, tokens in parts.items():
            tokens.tofile(tmp_path / f"{name}.bin")
        spec = f"DatasetSpec({str(tmp_path)!r}, dtype='uint16', window=4, split=%r)"
    else:
        np.savez(tmp_path / "both.npz", **{name: x.reshape(-1, 4) for name, x in parts.items()})
        spec = f"DatasetSpec({str(tmp_path / 'both.npz')!r}, select={{'x': %r}})"
    first, second = start(0), start(1)
    assert first(f"make({spec % 'val'}), read()") == [3, 3]
    assert [rank(f"make({spec % 'train'}), read()") for rank in (second, first)] == [[5, 5]] * 2
