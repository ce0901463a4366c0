"""Clustered batches on the host, through the embedded daemon."""

import json
import pickle

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver_client import (
    BadRecordError,
    Clustered,
    DatasetSpec,
    Loader,
    UsageError,
    plan_batches,
)
from dataserver_client import transforms as T
from dataserver_client.planning import METHODS
from support.arrays import assert_same
from support.scans import check_batch, check_epoch, make_scan, write_cxi

FIVE = Clustered(count=5)
FIELDS = ("data", "range", "position", "record")


@settings(max_examples=30)
@given(
    records=st.sampled_from([1, 2, 3, 7, 40]),
    world_size=st.integers(1, 4),
    count=st.integers(1, 6),
    method=st.sampled_from(METHODS),
    axis=st.integers(0, 1),
    resident=st.booleans(),
    seed=st.integers(0, 3),
)
def test_each_rank_serves_its_plan(records, world_size, count, method, axis, resident, seed):
    scan, batches = make_scan(records), Clustered("position", count, method, axis)
    options = {"fields": (*FIELDS, "weight"), "resident": resident, "seed": seed}
    plans = plan_batches(scan["position"], world_size, count, method, axis, seed)
    for rank, plan in enumerate(plans):
        with Loader(scan, batches=batches, rank=rank, world_size=world_size, **options) as loader:
            assert loader.plan == plan and len(loader) == count
            assert check_epoch(loader, scan) == plan.ranges


def test_a_cxi_file(cxi, scan):
    with Loader(cxi, batches=FIVE) as loader:
        data, position = map(np.concatenate, zip(*loader, strict=True))
        assert_same(data, scan["data"][loader.plan.order])
        assert_same(position, scan["position"][loader.plan.order])
        assert_same(loader.constants["mask"], np.eye(24, dtype=np.uint32))
        assert (loader.stats()["batches"], loader.stats()["records"]) == (5, 120)
        assert loader.batch_size == 24
    with Loader(cxi, batches=FIVE, fields="range") as loader:
        assert [tuple(batch) for batch in loader] == [(rows,) for rows in loader.plan.ranges]
    with Loader(cxi, 4) as loader:
        assert loader.plan is None


def test_a_subset_is_planned_alone_and_keeps_its_numbers(scan, monkeypatch):
    monkeypatch.setattr("dataserver_client.probes._PIECE_ROWS", 7)
    chosen = np.arange(5, 120, 3)
    with Loader(scan, batches=FIVE, records=chosen[::-1], fields=("data", "range")) as loader:
        (plan,) = plan_batches(scan["position"][chosen], count=5)
        assert_same(loader.plan.order, chosen[plan.order])
        assert check_epoch(loader, scan) == plan.ranges


def test_text_follows_the_plan(scan):
    names = [f"frame {number}" for number in range(120)]
    with Loader({**scan, "name": names}, batches=FIVE, fields=("name", "key")) as loader:
        assert [x for batch in loader for x in batch.name] == [names[n] for n in loader.plan.order]


@pytest.mark.parametrize("resident", [False, True])
def test_writes_last_only_in_a_resident_stripe(scan, resident):
    with Loader(scan, batches=FIVE, resident=resident, fields=FIELDS) as loader:
        first = list(loader)
        for batch in first:
            batch.data[...] += 1
            batch.position[...] += 1
        written = {name: scan[name] + 1 for name in ("data", "position")}
        check_epoch(loader, written if resident else scan)
    check_batch(first[0], loader.plan, written)
    if resident:
        starts = [batch.data.ctypes.data for batch in first]
        assert set(np.diff(starts)) == {first[0].data.nbytes}


def test_a_view_keeps_its_batch_from_being_reused(scan):
    with Loader(scan, batches=Clustered(count=7), fields=FIELDS) as loader:
        kept = [(x.range, x.data[1:].T) for _ in range(3) for x in loader if x.range.start % 2]
    assert len(kept) > 5
    for rows, view in kept:
        assert_same(view.T, scan["data"][loader.plan.order[rows][1:]])


def test_the_order_of_visits_never_changes(scan):
    """Saved states replay it."""
    for rank in (0, 1):
        options = {"shuffle": True, "seed": 3, "rank": rank, "world_size": 2, "fields": FIELDS}
        with Loader(scan, batches=Clustered(count=6), **options) as loader:
            visits = [[rows.start // 10 for rows in check_epoch(loader, scan)] for _ in range(3)]
        assert visits == [[2, 5, 3, 0, 1, 4], [5, 4, 3, 1, 0, 2], [1, 4, 0, 2, 3, 5]]


def test_resuming_and_pickling(scan):
    options = {"batches": FIVE, "shuffle": True, "world_size": 2, "fields": FIELDS}
    with Loader(scan, rank=1, seed=7, **options) as loader:
        expected = check_epoch(loader, scan) + check_epoch(loader, scan)
    with Loader(scan, rank=0, seed=7, **options) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        saved = json.loads(json.dumps(loader.state_dict()))
    with Loader(scan, rank=1, **options) as loader:
        next(iter(loader))  # with seed 0, whose stripe must not be served again
        loader.load_state_dict(saved)
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert check_epoch(copy, scan) + check_epoch(copy, scan) == expected[2:]
        assert check_epoch(loader, scan) == expected[2:5]
        assert len(pickle.dumps(loader)) < 1.2 * len(pickle.dumps(scan))
    for change, reason in [
        ({"world_size": 3}, "world_size=2, but this loader has 3"),
        ({"batches": Clustered(count=4)}, "'count': 5.*'count': 4"),
        ({"batches": None}, "batches="),
        ({"records": slice(100)}, "records="),
    ]:
        with (
            Loader(scan, rank=0, **options | {"fields": None} | change) as loader,
            pytest.raises(UsageError, match=reason),
        ):
            loader.load_state_dict(saved)


def jitter(sample):
    return {**sample, "weight": sample["weight"] + np.float32(np.random.random())}


@pytest.mark.parametrize("where", ["loader", "dataset"])
def test_random_python_draws_anew_in_each_epoch(scan, where):
    noisy = {"transforms": [T.Python(jitter, input="sample")]}
    data, options = (scan, noisy) if where == "loader" else (DatasetSpec(arrays=scan, **noisy), {})
    with Loader(data, batches=FIVE, fields=("weight", "data", "range"), **options) as loader:
        for one, other in zip(list(loader), loader, strict=True):
            assert_same(one.data, scan["data"][loader.plan.order[one.range]])
            assert one.range == other.range and (one.weight != other.weight).all()
    with (
        Loader(data, batches=FIVE, resident=True, **options) as loader,
        pytest.raises(UsageError, match="other values in each epoch"),
    ):
        list(loader)


def test_random_crops_draw_anew_and_empty_batches_keep_their_form():
    scan = make_scan(3)
    scan["data"] = scan["data"].astype(np.uint8)
    options = {"kinds": {"data": "image"}, "transforms": [T.RandomCrop(8)]}
    with Loader(scan, batches=FIVE, **options) as loader:
        one, other = ([batch.data for batch in loader] for _ in range(2))
    assert [(x.shape, x.dtype) for x in one] == [((n, 1, 8, 8), "u1") for n in (1, 1, 1, 0, 0)]
    assert not np.array_equal(np.concatenate(one), np.concatenate(other))


@pytest.mark.parametrize("resident", [False, True])
def test_a_bad_record_shifts_no_range(scan, tmp_path, resident):
    path = write_cxi(tmp_path / "bad.cxi", scan, chunks=(1, 24, 24), compression="gzip")
    (plan,) = plan_batches(scan["position"], count=5)
    bad = int(plan.order[30])
    with h5py.File(path, "a") as file:
        file["entry_1/data_1/data"].id.write_direct_chunk((bad, 0, 0), b"damaged")
    with Loader(path, batches=FIVE, fields=FIELDS, resident=resident) as loader:
        batches = iter(loader)
        check_batch(next(batches), plan, scan)
        with pytest.raises(BadRecordError, match=f"record {bad} .*`records`"):
            next(batches)
        assert [check_batch(batch, plan, scan) for batch in batches] == plan.ranges[2:]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"batch_size": 4}, "leave out batch_size"),
        ({"last": "drop"}, "leave out last"),
        ({"queue": "q"}, "leave out queue"),
        ({"on_error": "skip"}, "no longer match its range"),
        ({"on_error": "replace"}, "no longer match its range"),
        ({"shuffle": "blocks"}, "shuffle=True"),
        ({"batches": 5}, "must be like Clustered"),
        ({"batches": None, "resident": True}, "needs batches="),
        ({"batches": Clustered("positon")}, "did you mean 'position'"),
        ({"batches": Clustered("data")}, "one real number"),
        ({"batches": Clustered("weight")}, "complex64"),
        ({"batches": Clustered(axis=2)}, "axis must be"),
        ({"batches": Clustered("holed"), "records": slice(50, None)}, "record 77 .* NaN"),
    ],
)
def test_bad_arguments(scan, options, reason):
    data = {**scan, "holed": np.where(np.arange(120) == 77, np.nan, 1.0)}
    with pytest.raises(UsageError, match=reason), Loader(data, **{"batches": FIVE} | options) as x:
        list(x)


def test_bad_descriptions_and_mixes(scan):
    for arguments in ({"count": 0}, {"method": "wobbly"}, {"by": scan["position"]}, {"axis": 0.5}):
        with pytest.raises(UsageError, match=next(iter(arguments))):
            Clustered(**arguments)
    mixed = DatasetSpec(sources=[{"arrays": scan}] * 2, mix="weighted", weights=[1, 2])
    with Loader(mixed, batches=FIVE) as loader, pytest.raises(UsageError, match="each record once"):
        len(loader)


def test_an_empty_batch_keeps_the_form_of_the_fields_that_python_makes():
    doubled = T.Python(lambda sample: {**sample, "twice": 2 * sample["position"]}, input="sample")
    with Loader(make_scan(2), batches=Clustered(count=3), transforms=[doubled]) as loader:
        assert [batch.twice.shape for batch in loader] == [(1, 2), (1, 2), (0, 2)]
