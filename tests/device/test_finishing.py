"""A device pads and mixes the images that it decodes or normalises, with the workers' bytes."""

import dataclasses

import numpy as np
import pytest

from dataserver_client import AspectBuckets, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from dataserver_client.device import kernels
from dataserver_client.device.emulated import EmulatedDevice
from dataserver_client.options import Options
from support.data import image_file, picture, write_folder
from support.routes import assert_same, assert_same_batches, needs_compiler

pytestmark = [needs_compiler, pytest.mark.slow]

CROP = T.RandomResizedCrop((13, 18))
EITHER = T.RandomChoice([T.MixUp(), T.CutMix(), [T.CutMix(), T.MixUp(alpha=0.2)], []])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One file is no JPEG, one has no header, and one is cut short, which only decoding shows."""
    folder = write_folder(tmp_path_factory.mktemp("photos"), 18, classes=3)
    files = sorted(folder.rglob("*.jpg"))
    files[1].write_bytes(image_file(picture(1, 30, 90), "png"))
    files[6].write_bytes(b"no picture")
    files[13].write_bytes(files[13].read_bytes()[:-300])
    with Loader(folder, workers=1) as keeps_the_daemon:
        len(keeps_the_daemon)
        yield folder


@pytest.fixture(params=["gpu", "cpu"])
def route(request):
    return {"gpu_only": {"decode": request.param}}


@pytest.fixture
def launched(monkeypatch):
    seen, launch = set(), EmulatedDevice.launch

    def noting(self, kernel, *arguments):
        seen.add(kernel)
        launch(self, kernel, *arguments)

    monkeypatch.setattr(EmulatedDevice, "launch", noting)
    return seen


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"on_error": "skip"}),
        ("float16", {"on_error": "replace", "layout": "NHWC"}),
        ("float32", {"on_error": "skip", "ragged": "list", "color": "gray"}),
    ],
)
def test_mixing(folder, route, launched, dtype, options):
    steps = [CROP, T.Normalize(0.5, 0.2, dtype=dtype), EITHER]
    assert_same_batches(folder, 4, 2, transforms=steps, shuffle=True, **route, **options)
    assert kernels.MIX_ROWS in launched


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([T.Normalize(0.5, 0.2)], {"pad_value": (-1, 0.1, 2)}),
        ([T.Normalize(dtype="float16")], {"pad_value": (3, 2, 1), "layout": "NHWC"}),
    ],
)
def test_padding(folder, route, launched, steps, options):
    options = {"ragged": "pad", "on_error": "skip", "batches": AspectBuckets(4, [1]), **options}
    assert_same_batches(folder, None, transforms=steps, **route, **options)
    assert kernels.FILL_MARGINS in launched


def test_bytes_and_views_are_padded_and_cut(folder, launched):
    options = {"on_error": "replace", "layout": "NHWC"}
    views = [T.Views([T.Resize(16)], [CROP])]
    assert_same_batches(folder, 5, transforms=views, ragged="pad", pad_value=114, **options)
    assert_same_batches(folder, 5, transforms=[T.Views([CROP], [CROP]), T.CutMix()], **options)
    assert {kernels.FILL_MARGINS, kernels.MIX_ROWS} <= launched


def test_masks_are_padded_by_the_workers(tmp_path, route):
    images = write_folder(tmp_path / "image", 4, classes=0)
    (tmp_path / "mask").mkdir()
    for n in range(4):
        mask = np.full((48 + n * 11 % 32, 48 + n * 7 % 40), n, np.uint8)
        (tmp_path / "mask" / f"{n:06d}.png").write_bytes(image_file(mask, "png"))
    spec = DatasetSpec(zip={"image": images, "mask": tmp_path / "mask"})
    options = {"ragged": "pad", "pad_value": {"mask": 255}, "transforms": [T.Normalize()]}
    assert_same_batches(spec, 3, **route, **options)


@pytest.mark.parametrize(
    "options", [{"ragged": "pad"}, {"transforms": [CROP, T.Normalize(), EITHER]}]
)
def test_a_batch_with_no_record_left_has_the_same_fields(folder, route, options):
    options = {"records": [0, 6, 2], "on_error": "skip", **route["gpu_only"], **options}
    with Loader(folder, device="emulated", **options) as loader:
        first, none, _ = loader
    assert none._fields == first._fields and {len(column) for column in none} == {0}


def test_a_client_that_cannot_mix_gets_finished_batches(folder, monkeypatch, launched):
    options = {"transforms": [CROP, T.Normalize(), T.MixUp()], "records": [0, 2, 3]}
    recipe = Options.recipe
    monkeypatch.setattr(
        Options, "recipe", lambda *given: dataclasses.replace(recipe(*given), finishes=False)
    )
    with (
        Loader(folder, 3, **options) as host,
        Loader(folder, 3, device="emulated", **options) as old,
    ):
        assert_same(list(old), list(host))
    assert not launched


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": [T.Normalize(), T.CutMix()]}, "only records of one size"),
        ({"transforms": [CROP, T.MixUp()]}, "Put Normalize before"),
        ({"ragged": "pad", "pad_value": -1}, "cannot be padded with -1"),
    ],
)
def test_mistakes_are_the_same_on_a_device(folder, route, options, message):
    loader = Loader(folder, 3, device="emulated", **route["gpu_only"], **options)
    with loader, pytest.raises(UsageError, match=message):
        next(iter(loader))
