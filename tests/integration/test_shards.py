"""All that a folder has holds for shards."""

import gzip
import json
import struct
import zipfile

import cramjam
import numpy as np
import pytest

import dataserver_client.transforms as T
from dataserver import native
from dataserver_client import BadRecordError, DataChangedError, DatasetSpec, Loader
from support import shards
from support.daemon import Daemon, command, digests
from support.routes import assert_same_batches, needs_compiler
from support.shards import picture, samples, write_shards, write_tar

pytestmark = pytest.mark.slow

LENGTHS = [9, 1, 14, 3, 6, 2, 8, 4]
COUNT = sum(LENGTHS)
CROP = [T.RandomResizedCrop(16), T.RandomHorizontalFlip()]
FORMATS = ["tar", "tgz", "classes.tar", "zip", "tfrecord", "rec", "mds"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The same records in each format. A record's label is its number."""
    root = tmp_path_factory.mktemp("shards")
    files = [picture(n) for n in range(COUNT)]
    write_shards(root / "tar", LENGTHS)
    write_shards(root / "tgz", LENGTHS, ".tgz", "w:gz")
    members = [(f"{n:03}/a.jpg", file) for n, file in enumerate(files)]
    for name, file in members:
        (root / "folder" / name).parent.mkdir(parents=True)
        (root / "folder" / name).write_bytes(file)
    write_tar(root / "classes.tar", members[::-1])
    shards.write_zip(root / "zip", members[::-1], zipfile.ZIP_DEFLATED)
    examples = [shards.example({"image": [x], "label": [n]}) for n, x in enumerate(files)]
    shards.write_tfrecord(root / "tfrecord", examples, gzip.compress)
    shards.write_recordio(root / "rec", enumerate(files))
    rows = [[file, struct.pack("<q", n)] for n, file in enumerate(files)]
    columns = {"image": ("jpeg", None), "label": ("int", 8)}
    shards.write_mds(root / "mds", columns, [rows[:9], rows[9:]], "zstd", cramjam.zstd.compress)
    with Loader(root / "folder", 1, workers=1):  # It keeps one daemon up for all the tests.
        yield root


def labels(loader):
    with loader:
        return [batch.label.tolist() for batch in loader]


def flat(batches):
    return [label for batch in batches for label in batch]


@pytest.mark.parametrize(("cache", "size"), [("marks", "0"), ("pixels", "64MB")])
def test_shuffled_crops_are_the_folders_through_each_cache(root, cache, size):
    settings = {"shuffle": True, "transforms": CROP, "fields": ("image", "label")}
    served = [f"{name.replace('.', '_')}={root / name}" for name in ("folder", *FORMATS)]
    with Daemon(*served, "--workers=1", f"--pixel-cache={size}") as daemon:
        with daemon.loader("folder", 16, **settings) as loader:
            expected = digests(loader, 3)
        for name in FORMATS:
            before = daemon.status()["caches"][cache]["hits"]
            with daemon.loader(name.replace(".", "_"), 16, **settings) as loader:
                assert digests(loader, 3) == expected, name
            assert daemon.status()["caches"][cache]["hits"] > before or native.MODE == "python", (
                name
            )


@needs_compiler
@pytest.mark.parametrize("name", FORMATS)
def test_the_gpu_route_decodes_every_picture(root, name):
    stats = assert_same_batches(root / name, 16, shuffle=True, transforms=CROP)
    assert (stats["gpu_records"], stats["cpu_records"]) == (COUNT, 0)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("name", ["tar", "tgz"])
def test_equal_steps_and_an_exact_resume_on_another_world_size(root, name, shuffle):
    def loader(rank, world_size):
        settings = {"shuffle": shuffle, "rank": rank, "world_size": world_size, "last": "even"}
        return Loader(root / name, 6 // world_size, fields=("label",), workers=1, **settings)

    whole = labels(loader(0, 1))
    assert sorted(flat(whole)) == list(range(COUNT)) != flat(whole)
    with loader(0, 2) as first:
        batches = iter(first)
        next(batches), next(batches)
        state = first.state_dict()
    ranks = [loader(rank, 3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(state)
    steps = zip(*map(labels, ranks), strict=True)
    assert [sorted(flat(step)) for step in steps] == [sorted(step) for step in whole[2:]]


def test_blocks_follow_the_shards_that_must_be_unpacked(root):
    for data in (root / "tgz", DatasetSpec(sources=[root / "tgz"], max_pixels=10_000)):
        order = flat(labels(Loader(data, 8, shuffle="blocks", fields=("label",), workers=1)))
        units = np.searchsorted(np.cumsum(LENGTHS), order, "right").tolist()
        assert any(len(set(units[:n])) == len(set(units[n:])) == 4 for n in range(COUNT))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_weighted_mix_of_shards_and_a_folder(root, shuffle):
    sources = [DatasetSpec(root / "tgz/*.tgz", select=["image", "label"]), root / "folder"]
    spec = DatasetSpec(sources=sources, weights=[3, 1])
    with Loader(spec, 2 * COUNT, shuffle=shuffle, fields=("label", "key"), workers=1) as loader:
        (batch,) = loader
    assert sum("/" not in key for key in batch.key) in (70, 71)
    assert [int(key.partition("/")[0]) for key in batch.key] == batch.label.tolist()


def test_a_list_of_shards_is_a_path(root):
    paths = [root / "tar/train-003.tar", str(root / "tgz/train-001.tgz")]
    assert labels(Loader(paths, 8, workers=1)) == [[24, 25, 26, 9]]


def test_bad_records_are_named_and_can_be_skipped(root, tmp_path):
    members = dict(samples(range(5))) | {"000001.jpg": b"not a picture"}
    del members["000003.cls"]
    path = write_tar(tmp_path / "a.tar", members.items())
    with pytest.raises(BadRecordError, match="000001"):
        labels(Loader(path, 2, workers=1))
    assert flat(labels(Loader(path, 5, on_error="skip", workers=1))) == [0, 2, 4]


def test_a_changed_shard_ends_the_loader_and_the_next_sees_the_new_one(root, tmp_path):
    (path,) = write_shards(tmp_path, [4])
    with Loader(tmp_path, 2, workers=1) as loader:
        assert len(list(loader)) == 2
        write_tar(path, samples([5, 6, 7, 8]))
        with pytest.raises(DataChangedError, match=r"train-000\.tar"):
            for _ in range(100):
                assert flat(batch.label for batch in loader) == [0, 1, 2, 3]
    assert labels(Loader(tmp_path, 4, workers=1)) == [[5, 6, 7, 8]]


def test_inspect_takes_a_pattern(root):
    shown = json.loads(command("inspect", f"{root}/tar/train-{{000..002}}.tar", "--json").stdout)
    assert (shown["format"], shown["records"], shown["facts"]) == ("webdataset", 24, {"shards": 3})
