"""Loaders with batches=AspectBuckets and LengthBuckets, and where they find the sizes."""

import json
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from dataserver.datasets.catalog import open_dataset
from dataserver.datasets.measured import measured
from dataserver.sources.base import fetch
from dataserver.sources.registry import Opener
from dataserver_client import (
    AspectBuckets,
    BadRecordError,
    DatasetSpec,
    LengthBuckets,
    Loader,
    UsageError,
)
from dataserver_client import transforms as T
from dataserver_client.protocol.messages import Measure
from support.daemon import digest
from support.data import image_file, picture, write_folder, write_values

LENGTHS = [1 + n * 37 % 60 for n in range(90)]
TEXTS = {"text": ["x" * length for length in LENGTHS], "length": np.array(LENGTHS)}


class Tokens:
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, n):
        ones = [1] * LENGTHS[n]
        return {"input_ids": ones, "attention_mask": np.array(ones), "name": "a", "label": n}


class Pictures:
    def __len__(self):
        return 12

    def __getitem__(self, n):
        return Image.new("RGB", (30, 20) if n % 2 else (20, 30)), n


def records(data, batches, **options):
    with Loader(data, batches=batches, shuffle=True, fields=("record",), **options) as loader:
        found = [batch.record.tolist() for batch in loader]
        assert len(found) == len(loader)
        return found


def test_a_batch_holds_images_of_one_bucket(daemon):
    seen, steps = [], set()
    for rank in range(3):
        options = {"rank": rank, "world_size": 3, "fields": ("image", "record"), "ragged": "list"}
        with daemon.loader("photos", 4, batches=AspectBuckets(), shuffle=True, **options) as loader:
            steps.add(len(loader))
            for images, numbers in loader:
                ratios = [image.shape[2] / image.shape[1] for image in images]
                assert len(set(np.digitize(ratios, AspectBuckets().boundaries))) == 1
                seen.append(numbers.tolist())
    assert steps == {len(seen) / 3} and max(map(len, seen)) == 4
    assert sorted(np.concatenate(seen)) == list(range(50))


def test_every_source_of_lengths_gives_the_same_batches(tmp_path):
    expected = records(TEXTS, LengthBuckets(200, by=LENGTHS))
    assert all(len(batch) * max(LENGTHS[n] for n in batch) <= 200 for batch in expected)
    assert records(TEXTS, LengthBuckets(200)) == expected
    assert records(TEXTS, LengthBuckets(200, by="length")) == expected
    assert records(Tokens(), LengthBuckets(200)) == expected
    assert records(Tokens(), LengthBuckets(200, by="attention_mask")) == expected
    database = write_values(tmp_path / "db", map(bytes, LENGTHS))
    assert records(database, LengthBuckets(200), format="raw") == expected


def test_every_source_of_shapes_gives_the_same_batches():
    shapes = np.array([(20, 30) if n % 2 else (30, 20) for n in range(12)])
    expected = records(Pictures(), AspectBuckets(4))
    assert [len({n % 2 for n in batch}) for batch in expected] == [1] * 4
    assert records(Pictures(), AspectBuckets(4, by=0)) == expected
    assert records({"shape": shapes}, AspectBuckets(4, by="shape")) == expected
    assert records({"shape": shapes}, AspectBuckets(4, by=shapes)) == expected
    assert records({"shape": shapes}, AspectBuckets(4, by=shapes[:, 1] / shapes[:, 0])) == expected


def test_a_subset_and_a_limit_on_rows():
    found = records(TEXTS, LengthBuckets(200, by=LENGTHS), batch_size=3, records=slice(5, 40))
    assert sorted(np.concatenate(found)) == list(range(5, 40)) and max(map(len, found)) == 3


def test_a_state_resumes_with_the_same_bytes_on_any_world_size(daemon):
    def loader(**options):
        steps = [T.RandomResizedCrop(16)]
        options = {"batches": AspectBuckets(3), "shuffle": True, "transforms": steps, **options}
        return daemon.loader("photos", **options)

    with loader() as first:
        first.set_epoch(4)
        batches = iter(first)
        next(batches), next(batches)
        saved = json.loads(json.dumps(first.state_dict()))
        rest = list(map(digest, batches))
    with pickle.loads(pickle.dumps(loader())) as again:
        again.load_state_dict(saved)
        assert list(map(digest, again)) == rest
    with loader(rank=1, world_size=2) as half:
        half.load_state_dict(saved)
        assert list(map(digest, half))[:-1] == rest[1 : (len(rest) - 1) // 2 * 2 : 2]
    for other in (AspectBuckets(4), AspectBuckets(3, [1]), AspectBuckets(3, by=np.ones(50)), None):
        with loader(batches=other) as changed, pytest.raises(UsageError, match="saved with"):
            changed.load_state_dict(saved)


def test_a_record_without_a_size_is_left_to_the_error_policy(tmp_path):
    folder = write_folder(tmp_path, 12, classes=0)
    (folder / "000005.jpg").write_bytes(b"no picture")
    options = {"batches": AspectBuckets(4, [1]), "fields": ("image", "record"), "ragged": "list"}
    with Loader(folder, on_error="skip", **options) as loader:
        assert sorted(n for batch in loader for n in batch.record) == [*range(5), *range(6, 12)]
    with Loader(folder, on_error="replace", **options) as loader:
        wide = [[image.shape[2] >= image.shape[1] for image in batch.image] for batch in loader]
        assert sum(map(len, wide)) == 12 and all(len(set(batch)) == 1 for batch in wide)
    with Loader(folder, **options) as loader, pytest.raises(BadRecordError, match="000005"):
        list(loader)


def test_a_later_run_reads_no_file_until_the_data_changes(tmp_path):
    def measure():
        """The aspect ratios, and how many files were read for them."""
        with Opener() as opener:
            dataset = open_dataset(DatasetSpec(folder), opener)
            dataset, numbers = measured(dataset, Measure("aspect"), opener.sources), np.arange(6)
            raw = [fetch(read.source, read.entries) for read in dataset.reads(numbers)]
            return dataset.decoder()(numbers, raw)["size"].tolist(), sum(map(len, raw))

    folder = write_folder(tmp_path / "images", 6, classes=0, size=(40, 20))
    assert [measure(), measure()] == [([2] * 6, 6), ([2] * 6, 0)]
    with os.scandir(os.environ["DATASERVER_CACHE_DIR"] + "/sizes") as files:
        kept = max(files, key=lambda file: file.stat().st_mtime_ns)
    with open(kept, "r+b") as file:
        file.write(np.float64(7).tobytes())
    assert measure() == ([2] * 6, 1)
    (folder / "000000.jpg").write_bytes(image_file(picture(0, 20, 40)))
    assert measure() == ([0.5, 2, 2, 2, 2, 2], 6)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (lambda: LengthBuckets(50), {}, "Raise that to 60"),
        (lambda: LengthBuckets(0), {}, "max_tokens must be"),
        (lambda: LengthBuckets(99, by="txet"), {}, "text"),
        (lambda: LengthBuckets(99, by=[1, 2]), {}, "by has 2 sizes"),
        (lambda: LengthBuckets(99, by=[1, np.nan]), {}, "record 1 the size nan"),
        (lambda: LengthBuckets(99, by=len), {}, "by must be a field's name"),
        (lambda: LengthBuckets(99), {"last": "wrap"}, '"even" or "drop"'),
        (lambda: LengthBuckets(99), {"queue": "q"}, "leave out queue"),
        (lambda: LengthBuckets(99), {"resident": True}, "needs batches=Clustered"),
        (lambda: AspectBuckets(), {}, "needs a batch_size"),
        (lambda: AspectBuckets(2), {"batch_size": 3}, "different batch sizes"),
        (lambda: AspectBuckets(2, 3), {}, "boundaries must be"),
        (lambda: AspectBuckets(2), {}, "not clear which of the fields"),
        (lambda: AspectBuckets(2, by="text"), {}, "which 'text' does not"),
    ],
)
def test_bad_arguments_are_named(batches, options, message):
    with pytest.raises(UsageError, match=message):
        records(TEXTS, batches(), **options)
