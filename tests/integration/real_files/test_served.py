"""Files written by other people's tools, through one daemon. The facts are their README's."""

import bz2
import io

import h5py
import numpy as np
import pytest
from PIL import Image

from dataserver_client import BadRecordError, DatasetError
from support.arrays import assert_same

pytestmark = pytest.mark.slow

# Records, shape, first key, greatest label and sum of labels.
RAW_DATUMS = {
    "lmdb/eyes/train_lmdb": (359, (3, 39, 39), "00000000_1/1430.jpg", 1, 130),
    "lmdb/space/train_lmdb": (380, (3, 32, 32), "00000000_N1806147014_1.png", 1, 325),
    "lmdb/characters/test_lmdb": (1000, (1, 20, 20), "00000000_6\\248.jpg", 31, 10892),
    "lmdb/cats-cars/test_lmdb": (8, (3, 256, 256), "00000000_c7.jpg", 1, 4),
    "lmdb/artworks/train_lmdb": (38, (3, 28, 28), "00000000_wiertz001.jpg", 1, 13),
    "leveldb/mnist-test-leveldb": (10_000, (1, 28, 28), "00000000", 9, 44434),
}
REFUSED = {
    "lmdb/road-32bit/validation_lmdb": r"\b32-bit",
    "lmdb/empty/cifar10_train_lmdb": "is empty: it has 0 records",
}
# Records, the range of widths and of heights, and the first label.
LAYOUTS = {
    "lmdb/mmocr/imgs.lmdb": (10, (35, 119), (17, 78), "GRAND"),
    "lmdb/mmocr/label.lmdb": (10, None, None, "GRAND"),
    "lmdb/mmocr/old-label.lmdb": (10, None, None, "GRAND"),
    "lmdb/chinese-amounts/lmdb": (10, (100, 100), (32, 32), "壹萬元整"),
    "lmdb/radar/val": (28, (701, 1701), (251, 251), "13"),
    "lmdb/basicsr/gt.lmdb": (2, (240, 492), (360, 480), None),
    "lmdb/basicsr/lq.lmdb": (2, (60, 123), (90, 120), None),
}
BROKEN = "lmdb/mmocr/broken.lmdb"
ORACLES = {"raw_lmdb": 3, "raw_leveldb": 3, "gray_lmdb": 1, "jpg_lmdb": 3, "png_lmdb": 3}


def everything(daemon, name, **options):
    """The whole dataset as one batch."""
    with daemon.loader(name, 10_000, **options) as loader:
        (batch,) = loader
    return batch


def test_no_database_is_left_untested(served):
    tested = {*RAW_DATUMS, *REFUSED, *LAYOUTS, BROKEN, *(f"caffe-oracle/{x}" for x in ORACLES)}
    assert {name for name in served if name.startswith(("lmdb", "leveldb", "caffe"))} == tested


@pytest.mark.parametrize("name", RAW_DATUMS)
def test_raw_datums(daemon, name):
    count, shape, first_key, greatest, total = RAW_DATUMS[name]
    image, label, key = everything(daemon, name, fields=("image", "label", "key"))
    assert (image.shape, image.dtype, label.dtype) == ((count, *shape), np.uint8, np.int64)
    assert (key[0], label.min(), label.max(), label.sum()) == (first_key, 0, greatest, total)


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_give_the_true_reason(daemon, name):
    with pytest.raises(DatasetError, match=REFUSED[name]):
        everything(daemon, name)


@pytest.mark.parametrize("name", ["raw_lmdb", "raw_leveldb"])
def test_batches_are_caffes_own(daemon, data, name):
    expected = np.load(data / "caffe-oracle/cases/plain.npz")
    with daemon.loader(f"caffe-oracle/{name}", 4, last="wrap") as loader:
        batches = [batch for _ in range(2) for batch in loader][:4]
    assert_same(np.float32([batch.image for batch in batches]), expected["data"])
    assert_same(np.float32([batch.label for batch in batches]), expected["label"])


@pytest.mark.parametrize("name", ORACLES)
def test_convert_imageset_in_each_form(daemon, data, name):
    lines = (data / "caffe-oracle/list.txt").read_text().splitlines()
    image, label = everything(daemon, f"caffe-oracle/{name}")
    assert image.shape == (11, ORACLES[name], 40, 48)
    assert label.tolist() == [int(line.split()[-1]) for line in lines]
    if name == "png_lmdb":
        assert_same(image, everything(daemon, "caffe-oracle/raw_lmdb", color="rgb").image)


@pytest.mark.parametrize("name", LAYOUTS)
def test_other_layouts(daemon, name):
    count, widths, heights, first_label = LAYOUTS[name]
    with daemon.loader(name, 1) as loader:
        batches = list(loader)
    assert len(batches) == count
    assert getattr(batches[0], "label", [None]) == [first_label]
    if widths:
        rows, across = zip(*(batch.image.shape[2:] for batch in batches), strict=True)
        assert ((min(across), max(across)), (min(rows), max(rows))) == (widths, heights)
    else:
        assert batches[0].filename == ["1223731.jpg"]


def test_a_cut_off_picture_is_named(daemon):
    assert everything(daemon, BROKEN, fields=["label"]).label == ["broken"]
    with pytest.raises(BadRecordError, match=r"000000001.*Truncated"):
        everything(daemon, BROKEN)


def test_every_image_is_decoded_or_refused_by_name(daemon, data):
    folder, decoded = data / "images", set()
    options = {"fields": ("image", "key"), "layout": "NHWC", "on_error": "skip"}
    with daemon.loader("images", 1, **options) as loader:
        for images, keys in loader:
            for pixels, key in zip(images, keys, strict=True):
                with Image.open(folder / key) as original:
                    if original.mode.startswith("I"):
                        expected = np.dstack([np.asarray(original) // 256] * 3)
                    else:
                        original.info.pop("transparency", None)
                        expected = np.asarray(original.convert("RGB"))
                assert np.array_equal(pixels, expected), key
                decoded.add(key)
        refused = {bad["key"]: bad["reason"] for bad in loader.stats()["bad_records"]}
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    assert decoded | refused.keys() == files
    assert "12-bit" in refused.pop("libjpeg-turbo/monkey12.jpg")
    assert "floats" in refused.pop("pillow/10ct_32bit_128.tiff")
    damaged = {key for key in files if key.startswith("pngsuite-damaged/")}
    assert refused.keys() == damaged - {"pngsuite-damaged/xcsn0g01.png"}


def test_hdf5_files(daemon, served):
    names = [name for name in served if name.endswith(".h5")]
    assert len(names) == 6
    for name in names:
        with daemon.loader(name, 10_000) as loader, h5py.File(served[name]["path"]) as file:
            (batch,) = loader
            found = batch._asdict() | dict(loader.constants)
            assert found.keys() == set(file)
            for field, values in found.items():
                assert_same(values, file[field][()])


def test_npy(daemon):
    (mean,) = everything(daemon, "hdf5/ilsvrc_2012_mean.npy")
    assert (mean.shape, mean.dtype) == ((3, 256, 256), np.float64)
    assert mean.mean(axis=(1, 2)).round(2).tolist() == [104.01, 116.67, 122.68]


def test_scans(daemon, data):
    with daemon.loader("ptycho/PETRAIII_P25_Near_Field_Ptycho.cxi", 200) as loader:
        ((frames, position),) = loader
        assert np.count_nonzero(loader.constants["mask"]) == 5
    assert (frames.shape, frames.dtype, position.shape) == ((200, 100, 100), np.int32, (200, 3))
    assert (frames.min(), frames.max(), frames.sum()) == (0, 29176, 1_933_520_759)
    assert everything(daemon, "ptycho/minimal.cxi").data.shape == (1, 50, 100)
    star = "ptycho/siemens-star-small.npz.bz2"
    stored = np.load(io.BytesIO(bz2.decompress((data / star).read_bytes())))
    with daemon.loader(star, 516) as loader:
        (batch,) = loader
        assert_same(loader.constants["probe"], stored["probe"])
    assert_same(batch.data, stored["data"][0])
    assert_same(batch.scan, stored["scan"][0])


def test_lists(daemon):
    with daemon.loader("lists/cats-cars-test_files.txt", 8, fields=("label", "key")) as loader:
        ((label, key),) = loader
    packed = everything(daemon, "lmdb/cats-cars/test_lmdb", fields=("label", "key"))
    assert_same(label, packed.label)
    assert key == [name.partition("_")[2] for name in packed.key]
    samples = everything(daemon, "lists/caffe-sample_data_list.txt")
    assert_same(samples.data, np.arange(4800, dtype="f4").reshape(20, 8, 6, 5))
    assert everything(daemon, "lists/caffe-solver_data_list.txt").targets.shape == (8, 1)
