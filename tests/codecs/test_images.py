import io
import random
import struct
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps

from dataserver.codecs.base import Box
from dataserver.codecs.images import all_pixels, open_image
from dataserver.codecs.jpeg import JpegImage
from dataserver_client.errors import BadRecordError
from support.data import image_file, picture
from support.reading import as_array

PICTURE = picture(1, 45, 31)
KINDS = [
    *(("jpeg", mode) for mode in ("RGB", "L", "CMYK")),
    *(("png", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    *((kind, "RGB") for kind in ("webp", "tiff", "bmp", "gif", "ppm", "avif", "jpeg2000")),
]


def saved(kind, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(PICTURE).convert(mode).save(file, kind, **options)
    return file.getvalue()


def decoded(content, **options):
    return all_pixels(open_image(as_array(content), **options))


def by_pillow(content):
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.mark.parametrize(("kind", "mode"), KINDS)
def test_pixels_equal_pillows(kind, mode):
    content = saved(kind, mode)
    image = open_image(as_array(content))
    assert image.size == (45, 31)
    expected = by_pillow(content)[2:22, 3:13]
    np.testing.assert_array_equal(image.pixels(Box(3, 2, 10, 20)), expected, strict=True)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("progressive", [False, True])
def test_common_jpegs_take_the_quick_route(subsampling, progressive):
    for width, height in ((1, 1), (2, 9), (3, 3), (5, 2), (45, 31)):
        content = image_file(
            picture(0, width, height), subsampling=subsampling, progressive=progressive
        )
        assert isinstance(open_image(as_array(content)), JpegImage)
        np.testing.assert_array_equal(decoded(content), by_pillow(content))


def test_stray_bytes_in_a_jpeg_are_forgiven():
    content = saved("jpeg")
    stray = content[:-2] + bytes(range(1, 40)) + content[-2:]
    np.testing.assert_array_equal(decoded(stray), decoded(content))


@pytest.mark.parametrize("kind", ["png", "tiff", "ppm"])
def test_sixteen_bits_are_scaled(kind):
    content = image_file(np.array([[0, 255, 0x8080, 0xFFFF]], np.uint16), kind)
    assert decoded(content).tolist() == [[[level] * 3 for level in (0, 0, 128, 255)]]


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_when_asked(kind, orientation):
    tags = Image.Exif()
    tags[0x112] = orientation
    content = saved(kind, exif=tags)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert open_image(as_array(content), True).size == upright.size
    np.testing.assert_array_equal(decoded(content, exif_orientation=True), np.asarray(upright))
    np.testing.assert_array_equal(decoded(content), by_pillow(content))


def test_no_warning_leaks():
    content = saved("png", "P", transparency=bytes([0, 128, 255]))
    with warnings.catch_warnings(record=True, action="always") as seen:
        Image.open(io.BytesIO(content)).convert("RGB")
        assert len(seen) == 1
        decoded(content)
        assert len(seen) == 1


def huge(kind):
    content = bytearray(saved(kind))
    if kind == "jpeg":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, 20_000, 20_000)
    else:
        struct.pack_into("<ii", content, 18, 20_000, 20_000)
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image.*<html>"),
        (saved("eps"), "not an image"),
        (saved("jpeg")[:-200], "truncated"),
        (saved("png")[:-200], "truncated"),
        (saved("jpeg")[:30], "JPEG"),
        (saved("tiff", "F"), "floats"),
        (huge("jpeg"), "20000x20000"),
        (huge("bmp"), "20000x20000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_a_reason(content, reason):
    with pytest.raises(BadRecordError, match=reason):
        decoded(content)


@pytest.mark.parametrize(("kind", "mode"), KINDS)
def test_damaged_files_give_whole_pixels_or_bad_record(kind, mode, monkeypatch):
    monkeypatch.setattr("dataserver.codecs.images.MAX_PIXELS", 100_000)
    draw, sound = random.Random(0), saved(kind, mode)
    for _ in range(60):
        content = bytearray(sound)
        content[draw.randrange(min(len(content), 700))] = draw.randrange(256)
        try:
            image = open_image(as_array(content), True)
            pixels = all_pixels(image)
        except BadRecordError:
            continue
        assert (pixels.shape, pixels.dtype) == ((*image.size[::-1], 3), np.uint8)


def test_every_real_image_is_decoded_or_refused(real_data):
    refused, files = set(), [file for file in (real_data / "images").rglob("*") if file.is_file()]
    for file in files:
        content = file.read_bytes()
        try:
            pixels = decoded(content)
        except BadRecordError:
            refused.add(file.name)
            continue
        original = Image.open(io.BytesIO(content))
        if original.mode.startswith("I"):
            expected = np.dstack([np.asarray(original) // 256] * 3)
        else:
            expected = by_pillow(content)
        np.testing.assert_array_equal(pixels, expected, err_msg=str(file))
    damaged = {file.name for file in (real_data / "images/pngsuite-damaged").iterdir()}
    assert refused == damaged - {"xcsn0g01.png"} | {"monkey12.jpg", "10ct_32bit_128.tiff"}
    assert len(files) > 170
