import collections
import copy
import dataclasses
import os
import random
import threading

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image

from dataserver_client import BadRecordError, DatasetError, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from support.data import picture, write_values

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Note:
    number: int


class Made:
    def __init__(self, make, length=8, **held):
        self.make, self.length = make, length
        vars(self).update(held)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(self, index)


def made(make, length=8):
    return Made(lambda dataset, index: make(index), length)


def test_a_batch_has_the_form_of_its_samples(batches):
    def sample(n):
        inner = {"text": f"t{n}", 7: n / 2, "a/b": n % 2 == 0, "none": None, "empty": {}}
        return np.full((2, 3), n, np.float32), inner, Point(n, np.int8(n)), [np.arange(n + 1)] * 2

    array, inner, point, ragged = batch = batches(made(sample))[1]
    assert type(batch) is tuple and type(point) is Point and type(ragged) is list
    assert array.dtype == np.float32 and array[:, 0, 0].tolist() == [4, 5, 6, 7]
    assert list(inner) == ["text", 7, "a/b", "none", "empty"]
    assert inner["text"] == ["t4", "t5", "t6", "t7"]
    assert inner["none"] == [None] * 4 and inner["empty"] == [{}] * 4
    dtypes = [x.dtype.name for x in (inner[7], inner["a/b"], *point)]
    assert dtypes == ["float64", "bool", "int64", "int8"]
    assert [row.tolist() for row in ragged[1]] == [list(range(n + 1)) for n in range(4, 8)]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: list(range(n % 5)),
        lambda n: [{"box": (n, 1.5), 3: b"x"}] * (n % 3),
        lambda n: None if n < 100 else n,
        lambda n: Note(n),
        lambda n: {(n, n): 1},
        lambda n: n << 70,
        lambda n: "x" if n % 150 else 2.5,
    ],
)
def test_values_that_no_array_holds_arrive_as_a_list(batches, make):
    (batch,) = batches(made(lambda n: {"value": make(n)}, 200), 200)
    assert batch["value"] == [make(n) for n in range(200)]


def test_numbers_make_one_array_however_the_rows_were_split(batches):
    (batch,) = batches(made(lambda n: (n if n < 150 else n + 0.5, [n, -n]), 200), 200)
    assert batch[0].dtype == np.float64 and batch[0][[149, 150]].tolist() == [149, 150.5]
    assert batch[1].tolist() == [[n, -n] for n in range(200)]


@pytest.mark.parametrize("odd", [1, 100, 199])
def test_records_of_different_form_are_refused(batches, odd):
    dataset = made(lambda n: (n, {"a": n} if n < odd else {"a": n, "b": n}), 200)
    with pytest.raises(UsageError, match=r"differ in structure at sample\[1\].*collate_fn"):
        batches(dataset, 200)


def test_the_form_may_change_from_batch_to_batch(batches):
    found = batches(made(lambda n: {f"k{n // 4}": n}, 48))
    assert [list(batch) for batch in found] == [[f"k{n}"] for n in range(12)]


def test_fields_pick_from_a_sample(batches):
    dataset = made(lambda n: {"x": (n, n), "y": -n, "key": 0})
    batch = batches(dataset, fields=("y", "record", "x", "key"))[1]
    assert batch._fields == ("y", "record", "x", "key")
    assert (-batch.y).tolist() == batch.record.tolist() == batch.x[1].tolist() == [4, 5, 6, 7]
    assert batch.key == ["4", "5", "6", "7"]
    with pytest.raises(UsageError, match=r"unknown field 'w'.*x, y"):
        batches(dataset, fields=("y", "w"))


def test_draws_depend_on_seed_and_position_alone(batches):
    dataset = made(lambda n: np.array([random.random(), np.random.rand()]), 60)
    with Loader(dataset, 60, timeout=60) as loader:
        (first,), (second,) = loader, loader
    assert np.array_equal(np.concatenate(batches(dataset, 7)), first)
    assert len({*first.flat, *second.flat, *batches(dataset, 60, seed=1)[0].flat}) == 360


def test_saved_states_rely_on_these_draws(batches):
    (batch,) = batches(made(lambda n: [random.getrandbits(20), int(np.random.randint(1 << 20))], 2))
    assert batch.tolist() == [[11690, 479326], [39068, 1035880]]


def test_set_epoch_is_passed_on():
    class Aware(Made):
        def set_epoch(self, epoch):
            self.epoch = epoch

    with Loader(Aware(lambda dataset, n: dataset.epoch), 3, timeout=60) as loader:
        seen = [np.concatenate(list(loader)).tolist() for _ in range(2)]
        loader.set_epoch(9)
        assert [*seen, np.concatenate(list(loader)).tolist()] == [[0] * 8, [1] * 8, [9] * 8]


def test_a_builder_runs_once_in_each_worker_and_draws_alike_in_all(batches, tmp_path):
    def build():
        with open(tmp_path / "builds", "a") as log:
            print(os.getpid(), file=log)
        return random.sample(range(400), 400)

    assert sorted(np.concatenate(batches(build, 10)).tolist()) == list(range(400))
    builders = (tmp_path / "builds").read_text().split()
    assert len(set(builders)) == len(builders) and str(os.getpid()) not in builders


def fails_at_five(n):
    return {5: None}[n] + 1 if n == 5 else n


def test_an_exception_arrives_with_its_traceback_and_key(batches):
    with pytest.raises(BadRecordError, match=r"(?s)5.*TypeError.*in fails_at_five"):
        batches(made(fails_at_five))
    assert batches(made(fails_at_five), on_error="skip")[1].tolist() == [4, 6, 7]
    assert batches(made(lambda n: (fails_at_five(n), "text")), 1, on_error="skip")[5] is None


def test_a_collate_fn_gets_the_whole_batch_and_decides_its_form(batches):
    def collate(samples):
        arrays = tuple({"n": np.array(n), "row": np.arange(n)} for n in samples)
        return arrays, {"sum": sum(samples), "all": samples, "note": Note(len(samples))}

    found = batches(made(fails_at_five, 103), 100, collate_fn=collate, on_error="skip")
    for (arrays, plain), numbers in zip(found, [{*range(100)} - {5}, range(100, 103)], strict=True):
        numbers = sorted(numbers)
        assert plain == {"sum": sum(numbers), "all": numbers, "note": Note(len(numbers))}
        assert [(int(x["n"]), len(x["row"])) for x in arrays] == [(n, n) for n in numbers]
    assert batches(made(fails_at_five), 1, collate_fn=sum, on_error="skip")[4:7] == [4, None, 6]


def test_pil_images_take_built_in_transforms_and_masks_follow(batches):
    def sample(n):
        pixels = picture(n, 30 + n, 20)
        return Image.fromarray(pixels), Image.fromarray(pixels[..., 0]), n

    steps = [T.RandomCrop(8), T.RandomHorizontalFlip(), T.Normalize()]
    images, masks, labels = batches(made(sample), transforms=steps)[0]
    assert images.shape == (4, 3, 8, 8) and masks.dtype == np.uint8
    assert np.array_equal(images[:, :1], masks / np.float32(255))
    assert labels.tolist() == [0, 1, 2, 3]


def test_arrays_are_images_only_if_a_transform_needs_one(batches):
    dataset = made(lambda n: (picture(n, 12, 10), picture(n, 12, 10)[..., 1], np.ones((2, 4))))
    assert [x.shape for x in batches(dataset)[0]] == [(4, 10, 12, 3), (4, 10, 12), (4, 2, 4)]
    images, masks, boxes = batches(dataset, transforms=[T.RandomCrop(5)])[0]
    assert np.array_equal(images[:, 1:2], masks) and boxes.shape == (4, 2, 4)
    assert images.shape == (4, 3, 5, 5)


def test_open_lmdb_handles_work(batches, tmp_path):
    paths = [write_values(tmp_path / f"{n}", [bytes([n, x]) for x in range(8)]) for n in range(3)]
    with lmdb.open(str(paths[0]), max_dbs=1, map_size=1 << 36) as environment:
        named = environment.open_db(b"named")
        with environment.begin(db=named, write=True) as transaction:
            transaction.put(b"k", b"inner")

        def sample(held, n):
            key = b"%08d" % n
            with lmdb.open(str(paths[0]), readonly=True) as again, again.begin() as fresh:
                reopened = fresh.get(key)
            inner = held.environment.begin().get(b"k", db=held.named)
            return reopened, inner, *(each.get(key) for each in held.transactions)

        transactions = [lmdb.open(str(path), readonly=True).begin() for path in paths[1:]]
        dataset = Made(sample, environment=environment, named=named, transactions=transactions)
        rows = [column[3] for column in batches(dataset)[0]]
    assert rows == [b"\0\3", b"inner", b"\1\3", b"\2\3"]


def test_a_worker_may_copy_an_lmdb_handle(batches, tmp_path):
    path = str(write_values(tmp_path / "db", [bytes([x]) for x in range(8)]))

    def sample(held, n):
        with lmdb.open(path, readonly=True) as first:
            second = copy.copy(first)
        return second.begin().get(b"%08d" % n)[0]

    assert batches(Made(sample))[1].tolist() == [4, 5, 6, 7]


def test_open_files_of_other_kinds_work(batches, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(40).reshape(10, 4))
    (tmp_path / "bytes").write_bytes(bytes(range(50, 58)))

    def sample(held, n):
        with held.lock:
            held.file.seek(n)
            return held.hdf5["g/x"][n], held.column[n], held.mapped[n], held.file.read(1)[0]

    with h5py.File(tmp_path / "data.h5", "w") as hdf5, open(tmp_path / "bytes", "rb") as file:
        hdf5["g/x"] = np.arange(8) * 3
        mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")[:1:-1, 2]
        held = {"hdf5": hdf5, "column": hdf5["g/x"], "mapped": mapped, "file": file}
        batch = batches(Made(sample, lock=threading.Lock(), **held))[0]
    assert [column[2] for column in batch] == [6, 6, 30, 52]


def test_a_function_may_have_constant_slices():
    def sample(n):
        def corner(rows):
            return rows[1:, :2]

        return corner(np.arange(6).reshape(2, 3) + n)[0][::-1][:1]

    with Loader(made(sample, 2), 2) as loader:
        assert [batch.tolist() for batch in loader] == [[[4], [5]]]


def test_a_dataset_may_write_to_its_large_arrays(batches):
    def sample(held, n):
        held.rows[n, 1] = n
        return held.rows[n, :2]

    rows = np.ones((8, 1 << 16), np.uint8)
    assert batches(Made(sample, rows=rows))[1].tolist() == [[1, n] for n in range(4, 8)]
    assert rows.min() == rows.max() == 1


def test_a_decoder_makes_samples_of_any_database(batches, tmp_path):
    path = write_values(tmp_path / "db", [b"%d" % n for n in range(7)] + [b"oops"])
    spec = DatasetSpec(path, decoder=lambda key, value: {"key": key, "n": int(value)})
    batch = batches(spec, on_error="skip")[1]
    assert batch["n"].tolist() == [4, 5, 6] and batch["key"][0] == b"00000004"
    with pytest.raises(BadRecordError, match=r"(?s)00000007.*ValueError"):
        batches(spec)


def test_a_dict_is_served_as_arrays(batches):
    batch = batches({"x": np.arange(8.0), "y": np.arange(8)})[1]
    assert batch.x.tolist() == batch.y.tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("data", "arguments", "error", "words"),
    [
        (iter([1]), {}, UsageError, "__len__ and __getitem__"),
        ([], {}, UsageError, "empty"),
        (lambda: 3, {}, UsageError, "a int cannot be served"),
        (lambda: 1 / 0, {}, DatasetError, "ZeroDivisionError"),
        (DatasetSpec(python="no_such_module:data"), {}, DatasetError, "No module named"),
        (Made(None, rest=(x for x in ())), {}, UsageError, "pass a function that builds it"),
        ([1], {"collate_fn": 3}, UsageError, "collate_fn must be a callable"),
        ([1], {"collate_fn": lambda x: x[5]}, DatasetError, r"(?s)records \[0\].*IndexError"),
        ([1], {"collate_fn": np.array, "transforms": [T.Resize(2)]}, UsageError, "cannot follow"),
        (["a"], {"transforms": [T.Resize(2)]}, UsageError, "Resize needs an image"),
        ([1], {"readers": 2}, UsageError, "does not apply"),
        ("somewhere", {"collate_fn": sum}, UsageError, "needs a Python dataset"),
    ],
)
def test_mistakes_are_named(batches, data, arguments, error, words):
    with pytest.raises(error, match=words):
        batches(data, **arguments)


def test_python_given_by_name_is_found_on_the_trainers_path(tmp_path, monkeypatch):
    (tmp_path / "named_squares.py").write_text("def build():\n    return [0, 1, 4]\n")
    monkeypatch.syspath_prepend(tmp_path)
    with Loader(DatasetSpec(python="named_squares:build"), 3) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 4]]
