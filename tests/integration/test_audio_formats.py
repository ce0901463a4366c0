"""The same sounds from a folder, a table, shards and Parquet, alone and combined."""

import json
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from dataserver_client import DatasetSpec, Loader
from dataserver_client import transforms as T
from support.reading import fingerprint
from support.sounds import sound, write_sounds

NAMES = ["cat/0.flac", "cat/1.wav", "dog/2.flac", "dog/3.wav"]
SOUNDS = [sound(length, seed=n) for n, length in enumerate([3000, 500, 4000, 2500])]
LABELS = [0, 0, 1, 1]
WINDOWS = np.stack([np.pad(x, [(0, 0), (0, 2000)])[:, 100:2100] for x in SOUNDS])
STEPS = [T.Window(samples=2000, start=100)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("audio")
    folder = write_sounds(root / "folder", dict(zip(NAMES, SOUNDS, strict=True)))
    rows = [f"folder/{name},{label}\n" for name, label in zip(NAMES, LABELS, strict=True)]
    (root / "table.csv").write_text("path,label\n" + "".join(rows))
    with tarfile.open(root / "shard.tar", "w") as tar:
        for number, label in enumerate(LABELS):
            write_sounds(root, {"member.flac": SOUNDS[number]})
            (root / "member.cls").write_text(str(label))
            for suffix in ("flac", "cls"):
                tar.add(root / f"member.{suffix}", f"{number}.{suffix}")
    files = [{"bytes": (folder / name).read_bytes(), "path": name} for name in NAMES]
    features = json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})
    table = pa.table({"audio": files, "label": LABELS}, metadata={"huggingface": features})
    parquet.write_table(table, root / "hub.parquet")
    return root


def only_batch(spec, steps=STEPS):
    with Loader(spec, 8, transforms=steps, output="numpy") as loader:
        (batch,) = loader
        return batch


@pytest.mark.parametrize("name", ["folder", "table.csv", "shard.tar", "hub.parquet"])
def test_every_format_gives_the_same_batch(root, name):
    batch = only_batch(root / name)
    assert batch._fields == ("audio", "audio_length", "label")
    np.testing.assert_array_equal(batch.audio, WINDOWS)
    assert (batch.audio_length.tolist(), batch.label.tolist()) == ([2000, 400, 2000, 2000], LABELS)


def test_sources_of_different_formats(root):
    batch = only_batch(DatasetSpec(sources=[root / "shard.tar", root / "hub.parquet"]))
    np.testing.assert_array_equal(batch.audio, np.concatenate([WINDOWS] * 2))
    assert batch.label.tolist() == LABELS * 2


def test_a_zip_of_two_folders_has_one_window(root, tmp_path):
    inverted = write_sounds(tmp_path, {name: -x for name, x in zip(NAMES, SOUNDS, strict=True)})
    spec = DatasetSpec(zip={"noisy": root / "folder", "clean": inverted})
    batch = only_batch(spec, [T.RandomWindow(0.05)])
    assert batch._fields == ("noisy", "noisy_length", "clean", "clean_length")
    assert batch.noisy.any()
    np.testing.assert_array_equal(batch.noisy, -batch.clean)


def test_the_fingerprint_is_pinned():
    arrays = {"audio": np.arange(200, dtype=np.int16).reshape(2, 100)}
    assert (
        fingerprint(None, arrays=arrays, kinds={"audio": "audio"})
        == "b78ce6f5e6e55d91722783c2b001df3c"
    )
