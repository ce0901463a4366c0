import io

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dataserver.codecs.images import all_pixels, open_image
from dataserver.native import extension, jpeg_marks, jpeg_splice
from fuzz.samples import SAMPLINGS, check_splice, make_jpeg, mutate, picture, random_box

BOX = (20, 20, 10, 10)
sides = st.integers(1, 40) | st.integers(1, 200)


def sample(sampling="420", **options):
    options = {"quality": 90, "restart_marker_blocks": 0, "keep_rgb": False} | options
    return make_jpeg(np.random.default_rng(1), 96, 80, sampling, **options)


def check_boxes(rng, data, marks, count, colorspace="RGB"):
    """Every box must splice exactly, unless it is most of the image."""
    whole = simplejpeg.decode_jpeg(data, colorspace)
    height, width, _ = whole.shape
    for _ in range(count):
        box = random_box(rng, width, height)
        if spliced := jpeg_splice(data, marks, *box):
            check_splice(spliced, whole, box, colorspace)
        else:
            assert (box[2] + 64) * (box[3] + 32) > 0.9 * width * height


@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    width=sides,
    height=sides,
    sampling=st.sampled_from(SAMPLINGS),
    colorspace=st.sampled_from(["RGB", "BGR", "GRAY"]),
)
def test_a_splice_equals_the_full_decode(c_mode, seed, width, height, sampling, colorspace):
    rng = np.random.default_rng(seed)
    data = make_jpeg(rng, width, height, sampling)
    check_boxes(rng, data, jpeg_marks(data), 8, colorspace)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("size", [65, 66, 68, 69])
def test_each_pixel_of_the_diagonal_alone(c_mode, sampling, size):
    pixels = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    data = simplejpeg.encode_jpeg(pixels, 95, colorsubsampling=sampling.replace("grey", "Gray"))
    marks, whole = jpeg_marks(data), simplejpeg.decode_jpeg(data)
    for i in range(size):
        check_splice(jpeg_splice(data, marks, i, i, 1, 1), whole, (i, i, 1, 1))


def test_a_jump_that_the_optimised_table_has_no_code_for(c_mode):
    ramp = np.arange(256, dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(ramp[:, None].repeat(64, axis=1)).save(file, "JPEG", quality=100, optimize=True)
    data, box = file.getvalue(), (8, 130 + 60, 8, 8)
    check_splice(jpeg_splice(data, jpeg_marks(data), *box), simplejpeg.decode_jpeg(data), box)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_damaged_file_gets_no_marks_or_the_same_pixels(c_mode, sampling):
    rng, marked = np.random.default_rng(0), 0
    for _ in range(10):
        sound = make_jpeg(rng, 70, 50, sampling)
        for _ in range(100):
            data = mutate(rng, sound)
            if marks := jpeg_marks(data):
                check_boxes(rng, data, marks, 1)
                marked += 1
    assert 50 < marked < 950


def test_no_truncation_gets_marks(c_mode):
    data = sample(quality=20)
    assert not any(jpeg_marks(data[:end]) for end in range(len(data)))


def insert(data, segment):
    return data[:2] + segment[:2] + len(segment).to_bytes(2) + segment[2:] + data[2:]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data + b"trailing \xff\xd8 bytes",
        lambda data: insert(data, b"\xff\xfecomment"),
        lambda data: insert(data, b"\xff\xe1Exif\0\0" + sample("444")),
        lambda data: insert(data, b"\xff\xe2ICC_PROFILE\0\1\1profile"),
    ],
)
def test_harmless_extras_keep_the_fast_route(c_mode, change):
    data = change(sample())
    check_splice(jpeg_splice(data, jpeg_marks(data), *BOX), simplejpeg.decode_jpeg(data), BOX)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-2] + bytes(20) + data[-2:],
        lambda data: data[:-2] + data[2:],
        lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2"),
        lambda data: data.replace(b"\xff\xdb", b"\0\xff\xdb", 1),
        lambda data: data.replace(b"\xff\xd1", b"\xff\xd2", 1),
        lambda data: data.replace(b"\xff\xd1", b"", 1),
        lambda data: insert(data, b"\xff\xe2ICC_PROFILE\0\1\2half a profile"),
    ],
)
def test_what_a_decoder_may_warn_about_gets_no_marks(c_mode, change):
    data = sample(restart_marker_blocks=3)
    assert jpeg_marks(data)
    assert jpeg_marks(change(data)) is None


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {"format": "PNG"}), ("CMYK", {}), ("RGB", {"progressive": True})],
)
def test_other_kinds_of_file_get_no_marks(c_mode, mode, options):
    file = io.BytesIO()
    image = Image.fromarray(picture(np.random.default_rng(0), 64, 64)).convert(mode)
    image.save(file, **{"format": "JPEG"} | options)
    assert jpeg_marks(file.getvalue()) is None


def test_marks_may_be_unaligned_but_must_be_the_files_own(c_mode):
    data = sample()
    marks = jpeg_marks(data)
    unaligned = np.frombuffer(b"\0" + marks, np.uint8)[1:]
    check_splice(jpeg_splice(data, unaligned, *BOX), simplejpeg.decode_jpeg(data), BOX)
    for wrong in b"", marks[:-1], marks + b"\0", jpeg_marks(sample(quality=89)):
        assert jpeg_splice(data, wrong, *BOX) is None


@pytest.mark.parametrize(
    "box",
    [(0, 0, 96, 80), (-1, 0, 5, 5), (0, 0, 0, 5), (92, 0, 5, 5), (0, 76, 5, 5), (2**62,) * 4],
)
def test_no_splice_of_everything_or_of_a_box_outside(c_mode, box):
    data = sample()
    assert jpeg_splice(data, jpeg_marks(data), *box) is None


def test_without_the_extension_there_are_no_marks(monkeypatch):
    monkeypatch.setattr(extension, "compiled", None)
    assert jpeg_marks(sample()) is None
    assert jpeg_splice(sample(), b"", *BOX) is None


@pytest.mark.skipif(not extension.compiled, reason="the extension is not in use")
@pytest.mark.parametrize(("folder", "least_marked"), [("photos", 480), ("images", 20)])
def test_real_files(real_data, folder, least_marked):
    rng, marked = np.random.default_rng(0), 0
    for path in sorted(path for path in (real_data / folder).rglob("*") if path.is_file()):
        data = path.read_bytes()
        if marks := jpeg_marks(data):
            check_boxes(rng, data, marks, 3)
            marked += 1
    assert marked >= least_marked


@pytest.mark.skipif(not extension.compiled, reason="the extension is not in use")
def test_a_damaged_photograph_with_marks_is_one_that_the_full_route_accepts_alike(real_data):
    rng, spliced_count = np.random.default_rng(0), 0
    for path in sorted((real_data / "photos").glob("*.JPEG")):
        data = np.frombuffer(mutate(rng, path.read_bytes()), np.uint8)
        if marks := jpeg_marks(data):
            image = open_image(data)
            box = random_box(rng, *image.size)
            if spliced := jpeg_splice(data, marks, *box):
                check_splice(spliced, all_pixels(image), box)
                spliced_count += 1
    assert spliced_count > 50
