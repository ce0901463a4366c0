import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from dataserver.codecs.images import all_pixels, open_image
from dataserver.codecs.masks import as_stored
from support.arrays import assert_same, noise, with_palette
from support.reading import as_array

VALUES = noise((5, 8), "uint8")


def stored(content, exif_orientation=False):
    return all_pixels(as_stored(open_image(as_array(content), exif_orientation)))


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(row, width, bits, color_type=0):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, 1, bits, color_type, 0, 0, 0),
        b"IDAT": zlib.compress(b"\0" + row),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


@pytest.mark.parametrize("kind", ["png", "bmp", "tiff", "gif"])
def test_palette_indices(kind):
    assert_same(stored(saved(with_palette(VALUES), kind, optimize=False)), VALUES[..., None])


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        *((kind, VALUES) for kind in ("png", "tiff", "ppm", "bmp")),
        *((kind, VALUES * np.uint16(601)) for kind in ("png", "tiff", "ppm")),
        *((kind, VALUES > 50) for kind in ("png", "tiff", "bmp")),
        ("tiff", VALUES * np.int32(-70_000)),
        ("tiff", VALUES / np.float32(7)),
        ("png", noise((5, 8, 4), "uint8")),
    ],
)
def test_samples(kind, values):
    expected = np.atleast_3d(values.astype(np.uint8) if values.dtype == bool else values)
    assert_same(stored(saved(PIL.Image.fromarray(values), kind)), expected)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        (png(bytes([0b00011011]), 4, 2), [0, 1, 2, 3]),
        (png(bytes([0x0F, 0x72]), 4, 4), [0, 15, 7, 2]),
        (b"P5 4 1 20\n\0\1\x13\x14", [0, 1, 19, 20]),
        (b"P2 4 1 20\n0 1 19 20\n", [0, 1, 19, 20]),
        (b"P5 2 1 1000\n\0\1\x03\xe7", [1, 999]),
        (b"P4 4 1\n\xb0", [1, 0, 1, 1]),
        (b"P1 4 1\n1 0 1 1\n", [1, 0, 1, 1]),
    ],
)
def test_narrow_samples_are_not_stretched(content, values):
    assert stored(content).ravel().tolist() == values


def test_several_channels_of_16_bits_are_kept():
    values = stored(png(bytes(range(1, 7)), 1, 16, color_type=2))
    assert_same(values, np.array([[[0x102, 0x304, 0x506]]], np.uint16))


def test_a_mask_turns_as_its_image_would():
    exif = PIL.Image.Exif()
    exif[0x112] = 6
    content = saved(with_palette(VALUES), "png", exif=exif)
    assert_same(stored(content, exif_orientation=True), np.rot90(VALUES, -1)[..., None])
