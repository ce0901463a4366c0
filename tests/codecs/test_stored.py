"""Files with more than 8-bit RGB give their stored samples, or say what they leave out."""

import io
import random
import sys

import imagecodecs
import numpy as np
import PIL.Image
import pillow_heif
import pytest
import tifffile

from dataserver.codecs import heif, notes
from dataserver.codecs.base import Box
from dataserver.codecs.images import ImageMemory, all_pixels, open_image
from dataserver.codecs.masks import as_stored
from dataserver.codecs.stored import reopened
from dataserver_client.errors import BadRecordError
from support.data import image_file, picture
from support.deep_images import samples, tiff, tiff_of_array
from support.reading import as_array
from support.routes import assert_same

LAYOUTS = [
    {},
    {"planar": True},
    {"byteorder": ">", "compression": "zlib", "predictor": True, "rowsperstrip": 8},
    {"planar": True, "byteorder": ">", "compression": "lzw", "tile": (16, 16)},
    {"bigtiff": True, "byteorder": ">", "tile": (16, 32)},
]


@pytest.fixture(autouse=True)
def no_notes():
    notes.pending.clear()


def stored(content, exif_orientation=False):
    return all_pixels(reopened(open_image(as_array(content), exif_orientation)))


def as_rgb(content, exif_orientation=False):
    return all_pixels(open_image(as_array(content), exif_orientation))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_a_tiff_gives_its_samples_however_they_lie(dtype):
    for bands in (1, 2, 3, 8):
        pixels = samples(dtype, bands)
        for layout in LAYOUTS:
            file = open_image(as_array(tiff(pixels, **layout)))
            assert_same(all_pixels(reopened(file)), pixels)
            assert_same(reopened(file).pixels(Box(15, 7, 19, 11)), pixels[7:18, 15:34])
            assert np.array_equal(all_pixels(as_stored(file)), pixels)
    assert not notes.pending


@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_depth_a_tiff_gives_high_bytes_and_a_note(layout):
    for bands, photometric in ((3, "rgb"), (3, "minisblack"), (1, "minisblack"), (1, "miniswhite")):
        notes.pending.clear()
        pixels = samples(bands=bands)
        high = np.broadcast_to((pixels >> 8).astype(np.uint8), (*pixels.shape[:2], 3))
        served = as_rgb(tiff(pixels, photometric=photometric, **layout))
        assert_same(served, ~high if photometric == "miniswhite" else high)
        assert notes.pending == {notes.CUT_TO_8_BITS}


def test_bands_beyond_rgb_are_not_dropped_without_a_note():
    for layout in LAYOUTS:
        notes.pending.clear()
        pixels = samples("u1", 4)
        content = tiff(pixels, photometric="rgb", extrasamples=[0], **layout)
        assert_same(as_rgb(content), pixels[..., :3])
        assert notes.pending == {notes.DROPPED_BANDS}
        assert_same(stored(content), pixels)


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [(samples(bands=8), "8 band"), (samples("i1", 1), "int8"), (samples("f4"), "float32")],
    ids=["bands", "signed", "floats"],
)
def test_what_has_no_rgb_form_names_the_setting(pixels, cause):
    with pytest.raises(BadRecordError, match=f'{cause}.*depth="stored"'):
        as_rgb(tiff(pixels))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_upright_whichever_library_reads_it(orientation):
    pixels, tags = samples(), [(274, "H", 1, orientation)]
    by_pillow = as_rgb(tiff(pixels, extratags=tags))
    planar = tiff(pixels, planar=True, extratags=tags)
    assert_same(as_rgb(planar, exif_orientation=True), by_pillow)
    assert_same((stored(planar) >> 8).astype(np.uint8), by_pillow)


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, {"compression": "zlib"}])
def test_pages_are_bands_or_are_noted(options):
    pixels = samples("u1", 5)
    content = tiff_of_array(pixels.transpose(2, 0, 1), **options)
    assert_same(stored(content), pixels)
    assert not notes.pending
    assert_same(as_rgb(content)[..., 0], pixels[..., 0])
    assert notes.pending == {notes.DROPPED_PAGES}
    notes.pending.clear()
    assert_same(all_pixels(as_stored(open_image(as_array(content)))), pixels[..., :1])
    assert notes.pending == {notes.DROPPED_PAGES}


@pytest.mark.parametrize(("kind", "said"), [(1, set()), (0, {notes.UNLIKE_PAGES})])
def test_a_smaller_page_is_noted_unless_it_is_a_thumbnail(kind, said):
    pixels, file = samples(bands=1), io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(pixels[..., 0])
        writer.write(pixels[::2, ::2, 0], subfiletype=kind)
    assert_same(stored(file.getvalue()), pixels)
    assert notes.pending == said


def test_a_stack_with_tags_for_one_page_is_noted():
    stored(tiff_of_array(samples(bands=5).transpose(2, 0, 1), imagej=True, truncate=True))
    assert notes.pending == {notes.UNLIKE_PAGES}


def test_an_array_that_tifffile_wrote_row_by_row_keeps_its_shape():
    pixels = samples(bands=8)
    assert_same(stored(tiff_of_array(pixels)), pixels)
    assert notes.pending == {notes.BANDS_LAST}


@pytest.mark.parametrize(
    ("shape", "options", "is_last", "said"),
    [
        ((21, 37, 40), {"metadata": {"axes": "YXC"}}, True, set()),
        ((21, 37, 8), {"metadata": None}, True, {notes.BANDS_LAST}),
        ((21, 21, 31), {}, True, {notes.BANDS_LAST}),
        ((21, 37, 20), {}, False, {notes.BANDS_FIRST}),
        ((21, 21, 31), {"metadata": {"axes": "ZYX"}}, False, set()),
        ((31, 21, 21), {}, False, set()),
    ],
)
def test_where_the_bands_of_tifffiles_pages_are(shape, options, is_last, said):
    array = samples(bands=shape[2], size=shape[:2])
    expected = array if is_last else array.transpose(1, 2, 0)
    assert_same(stored(tiff_of_array(array, **options)), expected)
    assert notes.pending == said


def netpbm(pixels, plain=False):
    height, width, bands = pixels.shape
    head = b"P%d\n# made here\n%d %d\n4095\n" % (2 + bands // 3 + 3 * (not plain), width, height)
    text = " ".join(map(str, pixels.ravel())).encode()
    return head + (text if plain else pixels.astype(">u2").tobytes())


def jpeg2000(pixels, bits=None):
    return imagecodecs.jpeg2k_encode(pixels, reversible=True, bitspersample=bits, planar=False)


DEEP_FILES = {
    **{f"png-{n}": (samples(bands=n), imagecodecs.png_encode) for n in (1, 2, 3, 4)},
    **{f"netpbm-{n}": (samples(bands=n, bits=12), netpbm) for n in (1, 3)},
    "plain-netpbm": (samples(bits=12), lambda x: netpbm(x, plain=True)),
    **{f"jpeg2000-{n}": (samples(bands=n), jpeg2000) for n in (1, 3, 6)},
    **{
        f"jpeg2000-{n}-bits": (samples(bands=1, bits=n), lambda x, n=n: jpeg2000(x, n))
        for n in (9, 10, 12)
    },
    "signed-jpeg2000": (samples("i2", 1), jpeg2000),
    "jpeg": (
        samples(bands=1, bits=12),
        lambda x: imagecodecs.jpeg8_encode(x, lossless=True, bitspersample=12),
    ),
    "avif": (
        samples(bits=10),
        lambda x: imagecodecs.avif_encode(x, 100, bitspersample=10, speed=10),
    ),
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_other_formats_keep_their_depth_or_say_that_they_do_not(name):
    pixels, encode = DEEP_FILES[name]
    content = bytes(encode(pixels))
    assert_same(stored(content), pixels)
    assert not notes.pending
    if name in ("jpeg", "jpeg2000-6"):
        with pytest.raises(BadRecordError, match='depth="stored"'):
            as_rgb(content)
    else:
        assert as_rgb(content).dtype == np.uint8 and notes.pending == {notes.CUT_TO_8_BITS}


def test_without_imagecodecs_png_is_read_and_the_rest_names_the_extra(monkeypatch):
    files = {name: bytes(encode(x)) for name, (x, encode) in DEEP_FILES.items() if name != "avif"}
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    for name in ("png-3", "png-4", "jpeg2000-12-bits"):
        assert_same(stored(files[name]), DEEP_FILES[name][0])
    with pytest.raises(BadRecordError, match="extra `tiff`"):
        stored(files["jpeg2000-3"])


@pytest.mark.parametrize("kind", ["png", "tiff"])
@pytest.mark.parametrize(
    ("mode", "served"), [("1", "L"), ("L", "L"), ("P", "RGB"), ("LA", "LA"), ("RGBA", "RGBA")]
)
def test_narrow_files_keep_their_bands_on_the_scale_of_bytes(kind, mode, served):
    image, file = PIL.Image.fromarray(picture(0, 9, 7)).convert(mode), io.BytesIO()
    image.save(file, kind)
    assert_same(stored(file.getvalue()), np.atleast_3d(image.convert(served)))


def test_a_deep_png_turns_by_its_exif_tag():
    pixels, exif = samples(bands=1), PIL.Image.Exif()
    exif[0x112] = 6
    assert_same(stored(image_file(pixels[..., 0], "png", exif=exif), True), np.rot90(pixels, -1))


def test_damaged_deep_files_give_whole_pixels_or_a_bad_record(monkeypatch):
    monkeypatch.setattr("dataserver.codecs.images.MAX_PIXELS", 100_000)
    monkeypatch.setattr("dataserver.codecs.images._memory", ImageMemory(1 << 26, lambda: 1 << 26))
    draw, pixels = random.Random(0), samples(bands=5, size=(8, 8))
    files = [tiff(pixels, **layout) for layout in LAYOUTS]
    for sound in (*files, imagecodecs.png_encode(samples(size=(8, 8))), netpbm(samples(bits=12))):
        with pytest.raises(BadRecordError):
            stored(sound[:-40])
        for _ in range(60):
            content = bytearray(sound)
            content[draw.randrange(300)] = draw.randrange(256)
            try:
                image = reopened(open_image(as_array(content)))
                assert all_pixels(image).shape[1::-1] == image.size
            except BadRecordError:
                continue


def heic(pixels, mode="RGB", **options):
    file = io.BytesIO()
    image = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    image.save(file, quality=-1, chroma=444, matrix_coefficients=0, **options)
    return file.getvalue()


@pytest.mark.parametrize("exif_orientation", [False, True])
def test_a_heic_is_turned_upright_once(exif_orientation):
    pixels, exif = picture(0, 96, 64), PIL.Image.Exif()
    exif[0x112] = 6
    assert_same(as_rgb(heic(pixels, exif=exif.tobytes()), exif_orientation), np.rot90(pixels, -1))
    assert not notes.pending


def test_a_heic_keeps_its_ten_bits():
    pixels = samples(bits=10, size=(64, 64))
    content = heic(pixels << 6, "RGB;16")
    assert_same(stored(content), pixels)
    assert as_rgb(content).dtype == np.uint8 and notes.pending == {notes.CUT_TO_8_BITS}


def test_a_heic_without_the_extra_says_what_to_install(monkeypatch):
    heif.register_heif.cache_clear()
    monkeypatch.setattr(heif, "reads_heif", lambda: False)
    with pytest.raises(BadRecordError, match=r"HEIC.*extra `heif`"):
        as_rgb(b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(99))
