"""Whole scripts: classes in __main__, no guard, and a new process for each run."""

import json
import shutil

import numpy as np
import pytest

from dataserver_client.usercode.map_style import summarize
from support.scripts import run_script

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, random, sys
import neighbour
from dataserver_client import Loader, transforms as T

class Box:
    def __init__(self, text):
        self.text = text

    def shout(self):
        return self.text + ENDING

class Files:
    def __init__(self):
        self.files = [os.path.abspath(f"data/{n}") for n in range(6)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, n):
        return Box(open(f"data/{n}").read()), neighbour.double(n), random.random()

ENDING = "?"
add = T.Python(lambda sample: (*sample, ENDING), input="sample")
loader = Loader(Files(), 2, shuffle=True, transforms=[add], timeout=60)
ENDING = "!"
if sys.argv[1:]:
    loader.load_state_dict(json.loads(sys.argv[1]))
for boxes, doubles, draws, endings in loader:
    assert type(boxes[0]) is Box and endings == ["?", "?"]
    batch = [box.shout() for box in boxes], doubles.tolist(), draws.tolist()
    print(json.dumps([batch, loader.state_dict()]))
"""


def test_a_script_resumes_exactly_after_its_data_was_copied(tmp_path):
    (tmp_path / "first/data").mkdir(parents=True)
    (tmp_path / "first/neighbour.py").write_text("def double(n):\n    return 2 * n\n")
    for n in range(6):
        (tmp_path / f"first/data/{n}").write_text(str(n))
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    steps = list(map(json.loads, run_script(tmp_path / "first", SCRIPT).splitlines()))
    assert len(steps) == 3
    for (texts, doubles, _), _ in steps:
        assert texts == [f"{double // 2}!" for double in doubles]
    resumed = run_script(tmp_path / "second", SCRIPT, json.dumps(steps[0][1]))
    assert list(map(json.loads, resumed.splitlines())) == steps[1:]


def test_a_traceback_shows_the_script_s_own_line(tmp_path):
    script = """
    from dataserver_client import BadRecordError, Loader, transforms as T

    try:
        list(Loader([0], transforms=T.Python(lambda number: 1 / number, "sample"), timeout=60))
    except BadRecordError as error:
        print(error)
    """
    told = run_script(tmp_path, script)
    assert 'script.py", line 5' in told and "1 / number" in told


class Tables(list):
    def __init__(self, **members):
        vars(self).update(members)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        raise AssertionError("a fingerprint reads no record")


def test_a_fingerprint_notices_the_records_but_not_passing_state():
    def fingerprint(**changes):
        members = {"rows": np.zeros((100, 3)), "files": [(f"/a/{n}", n) for n in range(100)]}
        return summarize(Tables(inner=Tables(**members | changes))).fingerprint

    edited = np.zeros((100, 3))
    edited[41, 1] = 1
    assert fingerprint() == fingerprint(epoch=3, cache=[1] * 100, root="/elsewhere")
    assert fingerprint() == fingerprint(files=[(f"/b/c/{n}", n) for n in range(100)])
    assert fingerprint() != fingerprint(rows=edited)
    assert fingerprint() != fingerprint(files=[(f"/a/{n}", n // 2) for n in range(100)])


class LazyArray:
    """Like Zarr's arrays, it loads only what is asked for."""

    shape, dtype, loaded = None, None, 0

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        self.loaded = max(self.loaded, self._array[rows].nbytes)
        return self._array[rows]

    def __array__(self, dtype=None, copy=None):
        return self[:]


@pytest.mark.parametrize("dtype", ["u1", ">f4", "S3"])
def test_a_large_lazy_array_is_fingerprinted_like_its_content_but_not_loaded(dtype):
    column = np.arange(100).astype(dtype)[:, None, None]
    array = np.broadcast_to(column, (100, 1000, 700))
    lazy = LazyArray(array)
    assert summarize(Tables(rows=lazy)) == summarize(Tables(rows=array))
    assert lazy.loaded == array[0].nbytes
