"""Through a Loader and its embedded daemon."""

import numpy as np
import pytest

from dataserver_client import DatasetSpec, Loader
from dataserver_client import transforms as T
from support.arrays import assert_same, noise, with_palette, write_hdf5, write_pictures
from support.data import write_datums


@pytest.fixture(scope="module", autouse=True)
def one_daemon():
    with Loader({"x": np.arange(2)}, batch_size=2) as loader:
        list(loader)
        yield


def test_arrays_in_memory():
    waves, names = noise((50, 4, 4), "complex64"), [f"n{number}" for number in range(50)]
    arrays = {"wave": waves, "name": names, "probe": waves[0]}
    with Loader(arrays, batch_size=16, shuffle=True, fields=("wave", "name", "record")) as loader:
        assert_same(loader.constants["probe"], waves[0])
        batches = list(loader)
    assert sorted(np.concatenate([batch.record for batch in batches])) == list(range(50))
    for wave, name, record in batches:
        assert_same(wave, waves[record])
        assert name == [names[number] for number in record]


def test_shuffled_chunks_of_several_files(tmp_path):
    frames = noise((300, 20, 20), "int32")
    paths = [
        write_hdf5(tmp_path / str(number), {"x": part}, chunks=(7, 8, 20), compression=kind)
        for number, (part, kind) in enumerate(
            zip(np.split(frames, 2), ["gzip", "lzf"], strict=True)
        )
    ]
    spec = DatasetSpec(sources=paths)
    with Loader(spec, batch_size=128, shuffle=True, fields=("x", "record")) as loader:
        batches = list(loader)
    assert [len(batch.x) for batch in batches] == [128, 128, 44]
    for x, record in batches:
        assert_same(x, frames[record])


def test_images_and_masks_move_together(tmp_path):
    pictures = {f"{number}.png": noise((20, 30), "uint8", number) for number in range(12)}
    masks = {name: with_palette(values) for name, values in pictures.items()}
    spec = DatasetSpec(
        zip={
            "image": write_pictures(tmp_path / "images", pictures),
            "mask": write_pictures(tmp_path / "masks", masks),
        }
    )
    steps = [T.RandomCrop(8), T.RandomHorizontalFlip(), T.Normalize([0.0] * 3, [1.0] * 3)]
    with Loader(spec, batch_size=6, shuffle=True, transforms=steps) as loader:
        batches = [batch for _ in range(3) for batch in loader]
    assert len(batches) == 6
    for image, mask in batches:
        assert_same(mask.reshape(6, 8, 8), np.rint(image[:, 0] * 255).astype(np.uint8))


def test_weighted_mix_of_raw_and_encoded_records(tmp_path):
    planes = noise((80, 3, 6, 6), "uint8")
    sources = [
        write_datums(tmp_path / "raw", planes[:40, ::-1], range(40)),
        write_datums(tmp_path / "png", planes[40:], range(40, 80), encode="png"),
    ]
    with Loader(
        DatasetSpec(sources=sources, weights=[3, 1]), batch_size=80, shuffle=True
    ) as loader:
        ((image, label),) = loader
    assert_same(image, planes[label])
    assert np.count_nonzero(label < 40) == 60


def test_pictures_of_unequal_size_with_one_array_each(tmp_path):
    pictures = [noise((8 + n % 5, 9, 3), "uint8", n) for n in range(40)]
    path = write_hdf5(tmp_path / "x", {f"image{n}": x for n, x in enumerate(pictures)})
    options = {"transforms": [T.CenterCrop(8)], "layout": "NHWC", "fields": ("image", "record")}
    with Loader(path, 16, kinds={"image": "image"}, shuffle=True, **options) as loader:
        batches = list(loader)
    assert sum(len(batch.record) for batch in batches) == 40
    for batch in batches:
        for image, record in zip(*batch, strict=True):
            top = round((record % 5) / 2)
            assert_same(image, pictures[record][top : top + 8, :8])
