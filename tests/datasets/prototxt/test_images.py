import io

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from dataserver.codecs.base import ArrayImage, Box
from dataserver.codecs.images import all_pixels
from dataserver.codecs.opencv import OpenCvImage, OpenCvResizedImage
from dataserver_client.errors import BadRecordError, DatasetError
from support.data import datum_class, image_file, picture, write_values
from support.nets import tops_of, transformed
from support.prototxt import layer, write_net
from support.reading import as_array, opened

RGB = picture(0, 24, 16)


def encoded_net(folder, files, transform=""):
    values = [datum_class()(data=file, encoded=True).SerializeToString() for file in files]
    if not (folder / "db").exists():
        write_values(folder / "db", values)
    return write_net(folder, layer("db", transform))


def planes(pixels):
    return np.atleast_3d(pixels).transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("stored", "transform", "order"),
    [
        ([0], "", [0]),
        ([0], "force_color: true", [0, 0, 0]),
        ([0, 1, 2], "", [2, 1, 0]),
        ([0, 1, 2, 3], "", [2, 1, 0, 3]),
        ([0, 1, 2, 3], "force_color: true", [2, 1, 0]),
        ([0, 3], "", [0, 0, 0, 3]),
        ([0, 3], "force_gray: true", [0]),
    ],
)
def test_channels_of_encoded_records(tmp_path, stored, transform, order):
    pixels = np.dstack([RGB, picture(1, 24, 16)[..., 0]])
    net = encoded_net(tmp_path, [image_file(pixels[..., stored], "png")], transform)
    assert np.array_equal(tops_of(net)["data"], [planes(pixels[..., order])])


def test_grey_among_colour_is_bad_until_colour_is_forced(tmp_path):
    files = [image_file(RGB[..., 0]), image_file(RGB), image_file(RGB)]
    with opened(encoded_net(tmp_path, files)) as dataset:
        assert transformed(dataset, [1, 2])["data"].shape == (2, 3, 16, 24)
        with pytest.raises(BadRecordError, match="set force_color"):
            transformed(dataset, [0])
    forced = tops_of(encoded_net(tmp_path, files, "force_color: true"))
    assert forced["data"].shape == (3, 3, 16, 24)


def test_sixteen_bits_need_a_forced_colour(tmp_path):
    files = [image_file(RGB[..., 0].astype(np.uint16) * 257, "png")]
    with pytest.raises(DatasetError, match="more than 8 bits"):
        tops_of(encoded_net(tmp_path, files))
    forced = tops_of(encoded_net(tmp_path, files, "force_gray: true"))
    assert np.array_equal(forced["data"][0, 0], RGB[..., 0])


@pytest.mark.parametrize("stray", [b"", b"junk"])
def test_grey_of_a_jpeg_is_its_y_plane(stray):
    saturated = np.where(RGB > 120, 255, 0).astype(np.uint8)
    file = image_file(saturated).replace(b"\xff\xda", stray + b"\xff\xda", 1)
    with Image.open(io.BytesIO(file)) as image:
        image.draft("YCbCr", None)
        y = np.asarray(image)[..., :1]
    assert np.array_equal(all_pixels(OpenCvImage(as_array(file), "gray")), y)
    assert not np.array_equal(np.asarray(Image.open(io.BytesIO(file)).convert("L")), y[..., 0])


@pytest.mark.parametrize(("mode", "options"), [("RGB", {"keep_rgb": True}), ("CMYK", {})])
def test_grey_of_a_jpeg_with_no_y_plane_is_mixed_from_rgb(mode, options):
    file = io.BytesIO()
    Image.fromarray(RGB).convert(mode).save(file, "JPEG", **options)
    rgb = np.asarray(Image.open(file).convert("RGB"))
    grey = all_pixels(OpenCvImage(as_array(file.getvalue()), "gray"))
    assert np.array_equal(grey[..., 0], (rgb @ [4899, 9617, 1868] + 8192) >> 14)


def test_grey_of_other_files():
    def grey(kind, **options):
        red_green_blue = np.eye(3, dtype=np.uint8)[None] * 255
        file = as_array(image_file(red_green_blue, kind, **options))
        return all_pixels(OpenCvImage(file, "gray")).ravel().tolist()

    srgb = PngImagePlugin.PngInfo()
    srgb.add(b"sRGB", b"\0")
    assert grey("bmp") == [76, 150, 29]
    assert grey("png") == [76, 149, 29]
    assert grey("png", pnginfo=srgb) == [147, 200, 95]


@pytest.mark.parametrize("size", [(7, 5), (12, 8), (50, 3), (31, 40), (1, 1)])
def test_resize_is_bilinear_without_antialiasing(size):
    wanted = RGB.astype(float)
    for axis, new in enumerate(size[::-1]):
        old = wanted.shape[axis]
        at = (np.arange(new) + 0.5) * old / new - 0.5
        weights = np.array([np.interp(at, np.arange(old), one) for one in np.eye(old)])
        wanted = np.moveaxis(np.tensordot(wanted, weights, (axis, 0)), -1, axis)
    stretched = OpenCvResizedImage(ArrayImage(RGB[..., ::-1]), size)
    whole = all_pixels(stretched)
    assert np.abs(whole[..., ::-1] - wanted).max() < 1
    x, y = size[0] // 2, size[1] // 2
    assert np.array_equal(stretched.pixels(Box(x, y, size[0] - x, size[1] - y)), whole[y:, x:])


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "pictures").mkdir()
    for seed, name in enumerate(["x_a.png", "x_b c.png"]):
        (tmp_path / "pictures" / name).write_bytes(image_file(picture(seed, 24, 16), "png"))

    def net(content, own=""):
        (tmp_path / "list").write_bytes(content)
        own += ' root_folder: "pictures/x_"'
        return write_net(tmp_path / "models", layer("list", "", own, "ImageData"))

    return net


@pytest.mark.parametrize(
    "content",
    [
        b"a.png 3\nb c.png -7",
        b"a.png   3 \nb c.png -7 \t",
        b"\xef\xbb\xbfa.png 3\r\n\r\nb c.png -7\r\n\r\n",
        "a.png 3\nb c.png -7\n".encode("utf-16"),
    ],
)
def test_list_lines_split_at_their_last_space(listed, content):
    with opened(listed(content), phase="train") as dataset:
        tops = transformed(dataset)
        assert dataset.defaults == {
            "batch_size": 1,
            "last": "wrap",
            "shuffle": False,
            "sharding": "if asked",
        }
        assert "notes" not in dataset.facts
    assert tops["label"].tolist() == [3, -7]
    assert np.array_equal(tops["data"], [planes(picture(n, 24, 16))[::-1] for n in (0, 1)])


def test_odd_labels_are_read_as_atoi_does_with_a_note(listed):
    with opened(listed(b"a.png 1\na.png 2.9\na.png cat\n", "rand_skip: 2")) as dataset:
        assert transformed(dataset)["label"].tolist() == [1, 2, 0]
        skip, label = dataset.facts["notes"]
    assert "rand_skip is ignored" in skip
    assert "line 2 of its list ends in '2.9'" in label


def test_list_settings(listed):
    net = listed(b"a.png 1", "is_color: false new_height: 5 new_width: 9 shuffle: true")
    with opened(net) as dataset:
        assert transformed(dataset)["data"].shape == (1, 1, 5, 9)
        assert dataset.defaults["shuffle"] is True


@pytest.mark.parametrize(
    ("content", "own", "reason"),
    [
        (b"a.png\t1\n", "", r"line 1 of .*x_a.png\\t1.*one space"),
        (b"a.png 1\nz.png 2\n", "", "line 2 of .*x_z.png.*no such file"),
        (b"a.png 1\n\0 2\n", "", "line 2 of .*no such file"),
        (b"a.png 99999999999", "", "beyond 32 bits"),
        (b"\n", "", "lists no images"),
        (b"a.png 1", "new_height: 4", "both new_height and new_width"),
    ],
)
def test_bad_lists(listed, content, own, reason):
    with pytest.raises(DatasetError, match=reason):
        tops_of(listed(content, own))
