"""The built-in transforms and the padding, against torch and torchvision themselves."""

import io

import numpy as np
import pytest
from PIL import Image

from dataserver.codecs.images import open_image
from dataserver_client import transforms as T
from fuzz.samples import picture
from support.schedules import job
from support.transforming import assert_same_boxes, placed, transformed

torch = pytest.importorskip("torch")
vision = pytest.importorskip("torchvision.transforms")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def validation_error(data):
    theirs = vision.CenterCrop(224)(vision.Resize(256)(Image.open(io.BytesIO(data)).convert("RGB")))
    image = open_image(np.frombuffer(data, np.uint8))
    ((ours,),) = transformed([T.Resize(256), T.CenterCrop(224)], image=[image])
    return np.abs(ours.astype(int) - np.asarray(theirs)).max()


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (256, 256), (90, 61), (1201, 259)])
def test_resize_and_center_crop_are_within_two_levels(size):
    file = io.BytesIO()
    Image.fromarray(picture(np.random.default_rng(size), *size)).save(file, "JPEG")
    assert validation_error(file.getvalue()) <= 2


def test_resize_and_center_crop_on_real_photographs(real_data):
    errors = [validation_error(path.read_bytes()) for path in real_data.glob("photos/*.JPEG")]
    assert len(errors) >= 100 and max(errors) <= 2


def test_resize_chooses_the_same_sizes():
    for width, height, short, spare in np.random.default_rng(0).integers(8, 70, (300, 4)).tolist():
        most = short + spare if spare % 2 else None
        theirs = vision.Resize(short, max_size=most)(Image.new("L", (width, height))).size
        assert tuple(placed(T.Resize(short, max_size=most), (width, height), [0]).size[0]) == theirs


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("stored", ["u1", "f4"])
def test_normalize_is_equal(dtype, stored):
    levels = np.arange(256).reshape(16, 16, 1).repeat(3, axis=2).astype(stored)
    theirs = vision.Normalize(MEAN, STD)(vision.ToTensor()(levels)).to(getattr(torch, dtype))
    ((ours,),) = transformed([T.Normalize(MEAN, STD, dtype=dtype)], image=levels[None])
    assert torch.equal(torch.from_numpy(ours).view(theirs.dtype).permute(2, 0, 1), theirs)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(
    ("padding", "size"), [(2, (11, 13)), ((1, 3), (13, 11)), ((1, 2, 3, 4), (13, 13))]
)
def test_padding_is_equal(mode, padding, size):
    pixels = np.random.default_rng(0).integers(0, 256, (7, 9, 3), np.uint8)
    arguments = {"padding": padding, "fill": (1, 2, 3), "padding_mode": mode}
    ((ours,),) = transformed([T.RandomCrop(size, **arguments)], image=pixels[None])
    assert np.array_equal(ours, vision.RandomCrop(size, **arguments)(Image.fromarray(pixels)))


@pytest.mark.parametrize("size", [(500, 375), (32, 32), (900, 100)])
def test_random_resized_crop_has_the_same_distribution(size):
    torch.manual_seed(0)
    image, ours = Image.new("L", size), T.RandomResizedCrop(8)
    drawn = [
        vision.RandomResizedCrop.get_params(image, ours.scale, ours.ratio) for _ in range(4000)
    ]
    assert_same_boxes(placed(ours, size, range(40_000)).box, np.array(drawn)[:, [1, 0, 3, 2]])


@pytest.mark.parametrize(("length", "world"), [(1003, 4), (2, 7), (12, 3)])
def test_pad_is_the_distributed_samplers(length, world):
    for rank, steps in enumerate(job(length, 5, world, "pad")):
        sampler = torch.utils.data.DistributedSampler(range(length), world, rank, shuffle=False)
        assert [record for step in steps for record in step.records] == list(sampler)
