"""`depth="stored"` holds for every format of image files, and all the way to the batch."""

import imagecodecs
import numpy as np
import PIL.Image
import pytest

from dataserver.cli.description import description_of
from dataserver.codecs.images import all_pixels
from dataserver.tools.mean import write_mean
from dataserver.tools.pack import pack
from dataserver_client import DatasetSpec, Loader
from dataserver_client import transforms as T
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from support import shards
from support.data import image_file, picture, write_datums
from support.deep_images import samples, tiff, write_files
from support.reading import decode, fingerprint, load, opened
from support.routes import assert_same, assert_same_batches, needs_compiler
from support.tables import write_table
from support.videos import encoded, moving_pictures, video_bytes

TILES = [samples(bands=5, seed=n) for n in range(4)]
FILES = [tiff(x, planar=n % 2, compression="zlib", tile=(16, 16)) for n, x in enumerate(TILES)]
NAMED = [(f"a/{n:03}.tif", content) for n, content in enumerate(FILES)]


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("tiles"), FILES)


def as_list(folder):
    write_files(folder / "a", FILES)
    (folder / "list.txt").write_text("".join(f"{name} 1\n" for name, _ in NAMED))
    return folder / "list.txt"


WRITERS = {
    "folder": lambda x: write_files(x, FILES),
    "list": as_list,
    "webdataset": lambda x: shards.write_tar(x / "a.tar", [(a[2:], b) for a, b in NAMED]),
    "archive": lambda x: shards.write_zip(x / "a.zip", NAMED),
    "tfrecord": lambda x: shards.write_tfrecord(
        x / "a.tfrecord", [shards.example({"image": [content]}) for content in FILES]
    ),
    "parquet": lambda x: write_table(
        x / "a.parquet", {"image": [{"bytes": b, "path": a} for a, b in NAMED], "label": [0] * 4}
    ),
}


@pytest.mark.parametrize("format", WRITERS)
def test_every_format_keeps_the_samples(format, tmp_path):
    path = WRITERS[format](tmp_path)
    with opened(path, depth="stored") as dataset:
        field = dataset.schema[0]
        assert (field.kind, field.dtype, field.color) == ("image", "uint16", None)
        dataset.prepare()
        assert_same(decode(dataset)[field.name], TILES)
        assert dataset.fingerprint != fingerprint(path)


def test_the_fingerprint_is_pinned(tmp_path):
    write_files(tmp_path, [b"P5 2 1 4095\n\x01\x02\x03\x04"], "pgm")
    assert fingerprint(tmp_path, depth="stored") == "19a180d9733dfa68c05d09b897249c29"


def test_mixes_and_zips_keep_them_and_masks_stay_masks(tiles, tmp_path):
    assert_same(load(None, sources=[tiles, tiles], depth="stored")["image"], TILES * 2)
    indices = samples("u1", 1)
    mask = PIL.Image.fromarray(indices[..., 0])
    mask.putpalette(bytes(reversed(range(256))) * 3)
    for number in range(4):
        mask.save(tmp_path / f"{number:03}.png")
    for settings in (
        {"zip": {"image": tiles, "mask": tmp_path}, "depth": "stored"},
        {
            "zip": {
                k: DatasetSpec(x, depth="stored") for k, x in (("image", tiles), ("mask", tmp_path))
            }
        },
    ):
        columns = load(None, **settings)
        assert_same(columns["image"], TILES)
        assert_same(all_pixels(columns["mask"][0]), indices)


@pytest.mark.parametrize(
    "other", [samples("u1", 5), samples(bands=4), samples("f4", 5)], ids=["u1", "bands", "f4"]
)
def test_unlike_files_never_share_a_batch(other, tiles, tmp_path):
    with opened(write_files(tmp_path / "a", [*FILES, tiff(other)]), depth="stored") as dataset:
        assert_same(decode(dataset, range(4))["image"], TILES)
        with pytest.raises(BadRecordError, match="usual images have 5 bands of uint16"):
            decode(dataset, [4])
    with pytest.raises(DatasetError, match="cannot share a batch"):
        load(None, sources=[tiles, write_files(tmp_path / "b", [tiff(other)])], depth="stored")


def test_grey_files_among_colour_ones_are_repeated(tmp_path):
    grey, color = samples(bands=1), samples()
    write_files(tmp_path, map(imagecodecs.png_encode, (grey, grey, color)), "png")
    assert_same(load(tmp_path, depth="stored")["image"], [grey.repeat(3, 2)] * 2 + [color])


def test_it_changes_nothing_for_stored_pixels(tmp_path):
    write_datums(tmp_path / "db", [picture(n, 8, 8) for n in range(2)], [0, 1])
    assert fingerprint(tmp_path / "db", depth="stored") == fingerprint(tmp_path / "db")


def test_steps_and_the_cache_keep_the_samples(tiles, caplog):
    steps = [
        T.Pad(2, fill=4000),
        T.CenterCrop((24, 24)),
        T.RandomHorizontalFlip(1.0),
        T.RandomRotation((90, 90)),
        T.Normalize([1000, 2000, 3000, 4000, 5000], 500),
    ]
    padded = np.pad(TILES, ((0, 0), (2, 2), (2, 2), (0, 0)), constant_values=4000)
    turned = np.rot90(padded[:, :24, 8:32][:, :, ::-1], axes=(1, 2))
    expected = (turned.astype(np.float32) - np.arange(1000, 6000, 1000, np.float32)) / 500
    with Loader(tiles, 4, depth="stored", transforms=steps, layout="NHWC", workers=1) as loader:
        for _ in range(3):
            assert_same([batch.image.copy() for batch in loader], [expected])
    assert not caplog.text


def test_a_resize_filters_each_band_in_floats(tiles):
    with Loader(tiles, 4, depth="stored", transforms=[T.Resize((9, 14))], workers=1) as loader:
        served = next(iter(loader)).image[0, 4]
    band = PIL.Image.fromarray(TILES[0][..., 4].astype(np.float32))
    assert_same(served, np.rint(band.resize((14, 9), PIL.Image.BILINEAR)).astype(np.uint16))


def test_steps_for_bytes_refuse_and_means_for_fractions_warn(tiles, caplog):
    settings = {"depth": "stored", "workers": 1}
    with (
        pytest.raises(UsageError, match="ColorJitter needs images of uint8, not of uint16"),
        Loader(tiles, 4, transforms=[T.ColorJitter(0.5)], **settings) as loader,
    ):
        next(iter(loader))
    with Loader(tiles, 4, transforms=[T.Normalize(0.5, 0.25)], **settings) as loader:
        next(iter(loader))
    assert caplog.text.count("Normalize divides only uint8 by 255") == 1


def test_each_loader_is_warned_once_of_a_late_deep_file(tmp_path, caplog):
    files = [image_file(picture(n, 8, 8), "png") for n in range(40)]
    files[37] = files[38] = imagecodecs.png_encode(samples(size=(8, 8)))
    write_files(tmp_path, files, "png")
    for count in (1, 2):  # The second may find every record in the cache.
        with Loader(tmp_path, 2, workers=1) as loader:
            assert [len(list(loader)) for _ in range(2)] == [20, 20]
        assert caplog.text.count("16-bit samples") == count


@needs_compiler
@pytest.mark.parametrize(
    ("dtype", "bands"), [("u2", 3), ("f4", 5), ("u1", 1), ("u1", 4), ("u1", 6)]
)
def test_the_gpu_route_and_padding_give_the_same_bytes(dtype, bands, tmp_path):
    write_files(tmp_path, [tiff(samples(dtype, bands, n, (20 + n, 30))) for n in range(3)])
    steps = [T.RandomHorizontalFlip(), T.Normalize(100, 50)]
    for settings in (
        {"transforms": [T.RandomResizedCrop(16), *steps]},
        {"transforms": steps[:1], "ragged": "pad"},
    ):
        assert_same_batches(DatasetSpec(tmp_path, depth="stored"), 3, **settings)


def test_the_tools_say_when_they_cut_samples(tmp_path, caplog):
    spec = DatasetSpec(write_files(tmp_path / "in", [tiff(samples())]))
    with opened(spec.path) as dataset:
        assert any("16-bit" in note for note in description_of(spec, dataset)["notes"])
    pack(spec, tmp_path / "whole")
    assert not caplog.text
    assert_same(load(tmp_path / "whole", depth="stored")["image"], [samples()])
    pack(spec, tmp_path / "raw", raw=True)
    write_mean(spec, tmp_path / "mean.npy")
    assert "stored as 8-bit RGB" in caplog.text and "16-bit" in caplog.text


def test_video_files_refuse_it_or_warn(tmp_path, tiles):
    videos = write_files(tmp_path, [video_bytes(count=2)] * len(FILES), "mp4")
    with pytest.raises(UsageError, match="does not apply to the video files"):
        fingerprint(videos, depth="stored")
    parts = {"image": tiles, "clip": videos}
    with opened(None, zip=parts, pair_by="order", depth="stored") as dataset:
        assert "video files of clip" in " ".join(dataset.facts["warnings"])


@pytest.mark.parametrize(("pixel_format", "warns"), [("gray16le", True), ("gray", False)])
def test_video_that_is_cut_to_8_bits_gets_a_warning(tmp_path, caplog, pixel_format, warns):
    content = encoded(moving_pictures(2), "matroska", "ffv1", {}, pixel_format)
    with Loader(write_files(tmp_path, [content], "mkv"), 1, frames=2, workers=1) as loader:
        list(loader)
    assert ("more than 8 bits" in caplog.text) is warns
