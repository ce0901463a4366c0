"""A Python dataset given to Loader may return what open_image gave it."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from dataserver import native, open_image
from dataserver.codecs.jpeg import HAS_SIMPLEJPEG
from dataserver_client import Loader, UsageError
from dataserver_client import transforms as T
from support.data import image_file, picture
from support.routes import assert_same, assert_same_batches, needs_compiler

pytestmark = pytest.mark.slow

TURNED = Image.Exif()
TURNED[0x112] = 6
FILES = [image_file(picture(n, 70 + 3 * n, 60), exif=TURNED) for n in range(5)]
FILES += [image_file(picture(5, 64, 64)[..., 0]), image_file(picture(6, 64, 50), "png")]
FILES += [image_file(picture(7, 64, 64), progressive=True)]
CROP = [T.RandomResizedCrop(24), T.RandomHorizontalFlip()]
STEPS = [*CROP, T.RandAugment(), T.Normalize(0.5, 0.2), T.RandomErasing()]

needs_extension = pytest.mark.skipif(
    native.MODE == "python" or not HAS_SIMPLEJPEG, reason="the workers decode every JPEG"
)


def pillows(content):
    return Image.open(io.BytesIO(content)).convert("RGB")


class Opened:
    def __init__(self, sample, opener=open_image, files=FILES):
        self.sample, self.opener, self.files = sample, opener, files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.sample(self.opener(self.files[index]), index)


def pair(image, index):
    return image, index


def floats(image, index):
    return np.array(image, np.float32), index


def with_mask(image, index):
    mask = Image.fromarray(picture(index, *image.size)[..., 0])
    return {"inputs": {"image": image, "again": image.transpose(0)}, "mask": mask}


@pytest.fixture(scope="module", autouse=True)
def daemon():
    with Loader({"x": np.arange(2)}, workers=1, timeout=60) as loader:
        len(loader)
        yield


def served(dataset, **settings):
    with Loader(dataset, 8, timeout=60, **settings) as loader:
        return list(loader)


@pytest.mark.parametrize(
    ("sample", "settings"),
    [
        (pair, {"transforms": STEPS}),
        (pair, {"transforms": [T.Python(ImageOps.exif_transpose), T.Views(CROP, CROP)]}),
        (with_mask, {"transforms": CROP, "color": "bgr"}),
        (lambda image, _: image.resize((9, 9)), {}),
    ],
)
def test_the_batches_are_those_of_pillows_images(sample, settings):
    assert_same(served(Opened(sample), **settings), served(Opened(sample, pillows), **settings))


@needs_compiler
@needs_extension
@pytest.mark.parametrize(
    ("sample", "settings", "on_gpu"),
    [
        (pair, {"transforms": STEPS}, 6),
        (pair, {"transforms": [T.Views(CROP, CROP), T.Normalize(dtype="float16")]}, 6),
        (with_mask, {"transforms": CROP, "color": "bgr", "layout": "NHWC"}, 0),
        (lambda image, _: {"a": image, "b": 1}, {"transforms": CROP, "fields": ["a"]}, 6),
        (lambda image, _: np.array(image), {"transforms": STEPS}, 0),
        (lambda image, _: [image.convert("RGBA")], {"transforms": [T.Views(CROP)]}, 0),
        (lambda image, _: image.convert("L").convert("I;16"), {"transforms": CROP}, 0),
        (lambda _, index: index, {}, 0),
        (pair, {"transforms": [T.Normalize()], "ragged": "pad"}, 6),
        (pair, {"transforms": [*STEPS, T.MixUp(num_classes=8)]}, 6),
        (floats, {"transforms": [*CROP, T.CutMix(num_classes=8)]}, 0),
        (floats, {"transforms": CROP[1:], "ragged": "pad"}, 0),
    ],
)
def test_a_gpu_gives_the_same_batches(sample, settings, on_gpu):
    decode = assert_same_batches(Opened(sample), 4, timeout=60, **settings)
    assert (decode["route"], decode["gpu_records"]) == ("gpu", on_gpu)


@needs_compiler
@needs_extension
def test_a_dataset_catches_a_damaged_files_error_on_either_route():
    def tolerant(content):
        try:
            return open_image(content)
        except OSError:
            return Image.new("RGB", (9, 9), "red")

    files = [FILES[0], FILES[1][:-400], FILES[2], FILES[-1][:-400]]
    assert_same_batches(Opened(pair, tolerant, files), 2, transforms=CROP, timeout=60)
    assert_same_batches(Opened(pair, files=files), 2, transforms=CROP, on_error="skip", timeout=60)


@needs_compiler
def test_a_gpu_cannot_decode_for_a_collate_fn():
    with pytest.raises(UsageError, match="collate_fn"):
        len(Loader(Opened(pair), collate_fn=list, device="emulated", decode="gpu"))
