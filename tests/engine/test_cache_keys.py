"""What one job has left in a cache never shows in the batches of a job that differs."""

import numpy as np
import pytest

from dataserver import native
from dataserver.sources import index
from dataserver_client import DatasetSpec
from dataserver_client import transforms as T
from support.data import image_file, picture, write_datums
from support.stepping import Client

RECORDS = [0, 1, 2, 3]


def kept_images(engine, use, client):
    """Asks twice, and checks that the second answer came by way of the cache."""
    first = client.get(RECORDS).columns["image"]
    hits = engine.cache.hits[use]
    np.testing.assert_array_equal(client.get(RECORDS).columns["image"], first)
    assert engine.cache.hits[use] == hits + len(RECORDS)
    return first


@pytest.mark.parametrize(
    "recipes",
    [
        [{"color": color} for color in ("rgb", "bgr", "gray", None)],
        [{"transforms": [step]} for step in (T.Resize(48), T.Resize(24), T.CenterCrop(24))],
        [{"transforms": [T.Resize(40, way)]} for way in ("bilinear", "nearest")],
    ],
    ids=["colour", "fixed steps", "their arguments"],
)
def test_pixels_are_kept_apart_by_what_was_done_to_them(cached, uncached, photos, recipes):
    for recipe in recipes:
        np.testing.assert_array_equal(
            kept_images(cached, "pixels", Client(cached, photos, **recipe)),
            Client(uncached, photos, **recipe).get(RECORDS).columns["image"],
        )


def test_databases_with_one_fingerprint_share_nothing(cached, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_HASHED_BYTES", 0)  # as if large: only the ends are sampled
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3, 16, 16), np.uint8)
    fingerprints = set()
    for name, images in (("one", pixels), ("other", pixels[[0, 2, 1, 3]])):
        path = write_datums(tmp_path / name, images, [0] * 4, encode="bmp")
        client = Client(cached, DatasetSpec(path), color="rgb")
        fingerprints.add(client.opened.fingerprint)
        np.testing.assert_array_equal(kept_images(cached, "pixels", client), images)
    assert len(fingerprints) == 1


@pytest.mark.parametrize("use", ["pixels", "marks"])
def test_one_field_never_gets_what_was_kept_for_another(cached, uncached, tmp_path, use):
    if use == "marks" and native.MODE == "python":
        pytest.skip("marks need the extension")
    engine, names = cached if use == "pixels" else uncached, ("left", "right")
    for side, name in enumerate(names):
        (tmp_path / name).mkdir()
        for record in RECORDS:
            content = image_file(picture(2 * record + side, 320, 240), quality=90)
            (tmp_path / name / f"{record}.jpg").write_bytes(content)
    spec = DatasetSpec(zip={name: tmp_path / name for name in names})
    crop = [T.RandomCrop(32)]
    expected = Client(uncached, spec, crop).get(RECORDS).columns
    for name in names:
        client = Client(engine, spec, crop, fields=(name,))
        for _ in range(2):
            hits = engine.cache.hits[use]
            np.testing.assert_array_equal(client.get(RECORDS).columns[name], expected[name])
        assert engine.cache.hits[use] == hits + len(RECORDS)
