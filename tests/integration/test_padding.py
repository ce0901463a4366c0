"""The field "padding"."""

import json

import numpy as np
import pytest

from dataserver_client import BadRecordError, Clustered, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from support.daemon import Daemon
from support.data import write_folder

pytestmark = pytest.mark.slow

ARRAYS = {"x": np.arange(10)}
ASKED = {"fields": ("x", "padding"), "last": "pad"}


def samples(bad=(), **more):
    class Samples:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            if index in bad:
                raise ValueError("damaged")
            return {"x": index, **more}

    return Samples()


def rows(data, rank=0, world_size=1, size=2, **options):
    with Loader(data, size, rank=rank, world_size=world_size, **ASKED | options) as loader:
        return [row for batch in loader for row in zip(*(c.tolist() for c in batch), strict=True)]


@pytest.mark.parametrize("data", [ARRAYS, samples()], ids=["arrays", "python"])
@pytest.mark.parametrize(("ranks", "repeats"), [(1, 0), (4, 2), (3, 2), (23, 13)])
def test_the_unmarked_rows_are_each_record_once(data, ranks, repeats):
    seen = [row for rank in range(ranks) for row in rows(data, rank, ranks, shuffle=True)]
    assert sorted(x for x, padding in seen if padding is False) == list(range(10))
    assert sum(padding is True for _, padding in seen) == repeats


def test_the_marks_stay_with_their_rows_among_bad_records():
    assert rows(samples(bad={0, 6}), 2, 4, 3, on_error="skip") == [(2, False)]
    assert rows(samples(bad={0, 7}), 3, 4, 3, on_error="skip") == [(3, False), (1, True)]
    replaced = rows(samples(bad={1, 3}), 3, 4, 3, on_error="replace")
    assert [padding for _, padding in replaced] == [False, False, True]


def test_after_a_resume_on_other_ranks():
    with Loader(ARRAYS, 3, **ASKED) as loader:
        next(iter(loader))
        saved = json.loads(json.dumps(loader.state_dict()))
    with Loader(ARRAYS, 9, rank=1, world_size=2, **ASKED) as loader:
        loader.load_state_dict(saved)
        (batch,) = loader
    assert (batch.x.tolist(), batch.padding.tolist()) == ([4, 6, 8, 0], [False] * 3 + [True])


@pytest.mark.parametrize("data", [ARRAYS, samples()], ids=["arrays", "python"])
def test_it_may_be_the_only_field(data):
    assert rows(data, 3, 4, fields="padding") == [(False,), (False,), (True,)]


@pytest.mark.parametrize("last", ["pad", "even"])
@pytest.mark.parametrize(
    "data",
    [{**ARRAYS, "padding": np.full(10, 7)}, samples(padding=7), samples(bad={0}, padding=7)],
    ids=["arrays", "python", "first is bad"],
)
def test_a_datasets_own_field_wins(data, last):
    assert rows(data, 1, 5, last=last) == [(1, 7), (6, 7)]


@pytest.mark.parametrize(("added", "expected"), [({"padding": 7}, 7), ({}, True)])
def test_so_does_one_that_a_transform_adds(added, expected):
    step = T.Python(lambda sample: {**sample, **added}, input="sample")
    assert rows(ARRAYS, 3, 4, transforms=[step])[-1] == (1, expected)


def test_from_a_standalone_daemon(tmp_path):
    with Daemon(f"x={write_folder(tmp_path, 5)}", "--workers=1", tcp=True) as daemon:
        found = rows("x", 1, 2, server=daemon.tcp, fields=("padding", "record"))
    assert found == [(False, 1), (False, 3), (True, 0)]


def test_where_it_cannot_be_had(tmp_path):
    with pytest.raises(UsageError, match='Pass last="pad"'):
        rows(ARRAYS, last="even")
    with pytest.raises(UsageError, match="batches= repeats none"):
        rows(ARRAYS, size=None, last=None, batches=Clustered(by="x", count=2))
    with pytest.raises(UsageError, match="Leave out `fields`"):
        rows(samples(), collate_fn=list)
    with pytest.raises(BadRecordError, match="damaged"):
        rows(samples(bad=range(10)))
    mixed = DatasetSpec(sources=[write_folder(tmp_path / name, 2) for name in "ab"], mix="ready")
    with pytest.raises(UsageError, match='mix="concat"'):
        rows(mixed, fields=("label", "padding"))
