"""All that a Loader does for a folder, it does for tables and token files."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from pyarrow import parquet

from dataserver_client import (
    BadRecordError,
    DataChangedError,
    DatasetError,
    DatasetSpec,
    LengthBuckets,
    Loader,
)
from dataserver_client import transforms as T
from support.routes import assert_same, assert_same_batches, needs_compiler
from support.shards import picture
from support.tables import CLASSES, FEATURES, photos, write_megatron, write_photos, write_table

pytestmark = pytest.mark.slow

LENGTHS = [30, 3, 20]
COUNT = sum(LENGTHS)
STEPS = [T.RandomResizedCrop(16), T.RandomHorizontalFlip()]
TABLES = ["parquet", "parquet-plain", "stream"]
KINDS = [*TABLES, "windows", "sequences"]


def write(folder, kind, first=0):
    """A dataset whose records' labels or first tokens are their numbers, from `first` on."""
    folder.mkdir(exist_ok=True)
    if kind in TABLES:
        write_photos(folder, LENGTHS, kind, first)
        return DatasetSpec(folder, select={"number": "label", "image": "image"})
    for shard, numbers in enumerate(np.split(np.arange(COUNT) + first, np.cumsum(LENGTHS)[:-1])):
        if kind == "windows":
            numbers.repeat(4).astype(np.uint16).tofile(folder / f"{shard}.bin")
        else:
            write_megatron(folder / str(shard), [[n] * (1 + n % 5) for n in numbers])
    return DatasetSpec(folder, **({"dtype": "uint16", "window": 4} if kind == "windows" else {}))


def load(spec, batch_size, **settings):
    return Loader(spec, batch_size, workers=1, **settings)


def numbers(batches):
    return [int(np.ravel(row)[0]) for batch in batches for row in batch[0]]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_record_once_in_equal_steps_and_a_resume_on_other_ranks(tmp_path, kind, shuffle):
    spec = write(tmp_path, kind)
    with load(spec, 6, shuffle=shuffle) as whole:
        order = numbers(whole)
        assert sorted(order) == list(range(COUNT)) != order != numbers(whole)
        first = [load(spec, 3, shuffle=shuffle, rank=n, world_size=2) for n in range(2)]
        seen = [n for x in first for n in numbers(b for _, b in zip(range(2), x, strict=False))]
        state, steps = json.loads(json.dumps(first[0].state_dict())), set()
        assert sorted(seen) == sorted(order[:12])
        for rank in range(3):
            with load(spec, 4, shuffle=shuffle, rank=rank, world_size=3) as resumed:
                resumed.load_state_dict(state)
                steps.add(len(batches := list(resumed)))
                seen += numbers(batches)
        assert sorted(seen) == list(range(COUNT)) and len(steps) == 1
    if shuffle is True:  # It is the very shuffle that any dataset of this length gets.
        with load(DatasetSpec(arrays={"n": np.arange(COUNT)}), 6, shuffle=True) as plain:
            assert numbers(plain) == order


@pytest.mark.parametrize("kinds", [("parquet", "stream"), ("windows", "windows")])
def test_a_weighted_mix(tmp_path, kinds):
    sources = [write(tmp_path / str(n), kind, 1000 * n) for n, kind in enumerate(kinds)]
    with load(DatasetSpec(sources=sources, weights=[3, 1]), 8, shuffle=True) as loader:
        found = np.array(numbers(loader))
    assert abs((found >= 1000).mean() - 0.25) < 0.03 and (found % 1000 < COUNT).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_file_is_an_error(tmp_path, kind):
    spec = write(tmp_path, kind)
    with load(spec, 4, prefetch=1, pixel_cache=0) as loader:
        batches, state = iter(loader), loader.state_dict()
        next(batches)
        write(tmp_path, kind, 1)
        with pytest.raises(DataChangedError):
            list(batches)
    with load(spec, 4) as loader, pytest.raises(DataChangedError):
        loader.load_state_dict(state)


@pytest.mark.parametrize("writing", TABLES)
def test_pictures_are_a_folders_on_both_routes(tmp_path, writing):
    write_photos(tmp_path / "table", [9, 4], writing)
    (tmp_path / "folder").mkdir()
    for n in range(13):
        (tmp_path / f"folder/{n:02}.jpg").write_bytes(picture(n))
    settings = {"shuffle": True, "transforms": STEPS, "fields": ("image",), "pixel_cache": 0}
    with load(tmp_path / "table", 4, **settings) as ours:
        assert ours.classes == CLASSES
        with load(tmp_path / "folder", 4, **settings) as theirs:
            for _ in range(2):  # The second epoch decodes only the crops, by the first one's marks.
                assert_same(list(ours), list(theirs))


@needs_compiler
@pytest.mark.parametrize("writing", TABLES)
def test_the_gpu_route_takes_the_stored_jpegs(tmp_path, writing):
    write_photos(tmp_path, [9, 4], writing)
    found = assert_same_batches(tmp_path, 4, shuffle=True, transforms=STEPS)
    assert (found["gpu_records"], found["cpu_records"]) == (13, 0)


@pytest.mark.parametrize("writing", TABLES)
def test_bad_records_are_named(tmp_path, writing):
    columns = photos(range(8))
    columns["image"][2]["bytes"], columns["label"][5] = b"no picture", None
    path = write_table(tmp_path / "rows", columns, writing, FEATURES)
    with load(path, 4) as loader, pytest.raises(BadRecordError, match=r"rows\[2\].*in image"):
        list(loader)
    with load(path, 4, on_error="skip", fields=("label", "image")) as loader:
        assert numbers(loader) == [0, 1, 3, 4, 6, 7]
        assert "rows[5]" in str(loader.stats()["bad_records"])


def test_a_column_that_nobody_asks_for_is_not_read(tmp_path):
    path = write_table(tmp_path / "rows", photos(range(5)), features=FEATURES)
    with path.open("r+b") as file:
        file.seek(parquet.read_metadata(path).row_group(0).column(0).dictionary_page_offset)
        file.write(bytes(200))
    for data in (path, DatasetSpec(sources=[path]), DatasetSpec(zip=[path], max_pixels=99)):
        with load(data, 5, fields=("label", "the_text")) as loader:
            assert numbers(loader) == list(range(5))
    with load(path, 5) as loader, pytest.raises(DatasetError, match="damaged"):
        list(loader)


def test_lists_reach_the_trainer_also_padded_and_in_buckets(tmp_path):
    rows = {"ids": [[n] * (n % 3) for n in range(6)], "words": [["a"] * (n % 2) for n in range(6)]}
    path = write_table(tmp_path / "rows", {**rows, "when": np.arange(6).astype("M8[ms]")})
    with load(path, 2) as loader:
        batches = list(loader)
    assert [row.tolist() for batch in batches for row in batch.ids] == rows["ids"]
    assert [row for batch in batches for row in batch.words] == rows["words"]
    assert batches[1].when.tolist() == np.arange(2, 4).astype("M8[ms]").tolist()
    with load(path, 3, ragged="pad", pad_value=-1) as loader:
        assert next(iter(loader)).ids.tolist() == [[-1, -1], [1, -1], [2, 2]]
    spec = write(tmp_path / "tokens", "sequences")
    with load(spec, None, batches=LengthBuckets(12), ragged="pad") as loader:
        assert all(batch.tokens.size <= 12 for batch in loader)
        assert sorted(numbers(loader)) == list(range(COUNT))


def test_inspect(tmp_path):
    write_photos(tmp_path, [3], split="train"), write_photos(tmp_path, [2], split="test")
    np.arange(9, dtype=np.uint16).tofile(tmp_path / "tokens")

    def inspect(*arguments):
        command = [sys.executable, "-m", "dataserver", "inspect", "--check", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout

    shown = inspect(tmp_path, "--set", "split=test")
    assert "image: image" in shown and "class 0, class 1" in shown and "test-00000" in shown
    shown = inspect(tmp_path / "tokens", "--set", "dtype=uint16", "--set", "window=4")
    assert "tokens: uint16, shape (4,)" in shown


def test_columns_that_start_with_an_underscore_or_a_digit_keep_their_names(tmp_path):
    columns = {"_1": [1], "_2": [2], "_id": [3], "1x1": [4], "x": [5]}
    with Loader(write_table(tmp_path / "t", columns), 1, workers=1) as loader:
        (batch,) = loader
    for one in (batch, pickle.loads(pickle.dumps(batch))):
        assert {name: getattr(one, name).tolist() for name in columns} == columns
        assert {name: x.tolist() for name, x in one._asdict().items()} == columns
    assert repr(batch._replace(_1=7)).startswith("Batch(_1=7, _2=array([2]), _id=")
