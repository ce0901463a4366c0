"""The geometric steps give the same bytes on the GPU route, and their targets come along."""

import numpy as np
import pytest

from dataserver import native
from dataserver_client import DatasetSpec, Loader
from dataserver_client import transforms as T
from dataserver_client.usercode.provenance import with_source
from support.arrays import write_pictures
from support.data import image_file, picture
from support.routes import assert_same_batches, assert_same_pixels, needs_compiler

pytestmark = [
    needs_compiler,
    pytest.mark.skipif(native.MODE == "python", reason="needs the extension"),
]

SIZES = [(50, 38), (24, 90), (64, 64), (18, 20), (80, 30), (42, 46)]
PICTURES = [picture(n, *size) for n, size in enumerate(SIZES)]
FILES = [image_file(pixels) for pixels in PICTURES]
STEPS = [
    T.Pad((1, -2, 3, 4), 7),
    T.Pad((-3, 30, 5, -1), padding_mode="reflect"),
    T.CenterCrop((41, 33), 5),
    T.CenterCrop(45, padding_mode="edge"),
    T.Letterbox((31, 40), 114),
    T.RandomShortestSize([20, 70], 90, "bicubic"),
    T.ScaleJitter((40, 40), (0.5, 2)),
    T.ResizeKeepRatio(30, 1, "random"),
    T.RandomResizedCrop(24, interpolation=["nearest", "bilinear", "bicubic"]),
    T.RandomRotation(180, fill=9),
    T.RandomRotation((90, 90), "bicubic", expand=True),
    with_source(T.RandomRotation(70, "bilinear", expand=True, center=(3, 9)), "v2.RandomRotation"),
    T.RandomAffine(0, (0.3, 0.3), (0.5, 2)),
    T.RandomAffine(30, (0.2, 0.1), (0.7, 1.3), 10, "bicubic", 200),
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_a_step_has_the_cpu_s_bytes(step):
    assert_same_pixels([*FILES, PICTURES[0]], [step])
    assert_same_pixels(FILES[:2], [T.Views([step], [T.RandomVerticalFlip(), step])], color="gray")


@pytest.mark.parametrize("seed", range(12))
def test_so_have_several_in_a_row(seed):
    steps = [STEPS[n] for n in np.random.default_rng(seed).choice(len(STEPS), 3)]
    frame = T.Letterbox(32, (1, 2, 3))
    assert_same_pixels(FILES, [*steps, frame, T.Normalize(), T.Pad(1, 0.5)], seed=seed)


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    """Its masks have half the size of its images."""
    folder = tmp_path_factory.mktemp("annotated")
    for n, pixels in enumerate(PICTURES):
        write_pictures(folder, {f"i/{n}.jpg": pixels, f"m/{n}.png": pixels[::2, ::2, 0] // 32})
    corners = np.sort(np.random.default_rng(0).uniform(0, 1, (len(SIZES), 5, 2, 2)), axis=2)
    corners *= np.array(SIZES)[:, None, None]
    parts = {"image": folder / "i", "mask": folder / "m", "points": corners}
    parts |= {"boxes": corners.reshape(-1, 5, 4), "labels": np.tile(np.arange(5), (len(SIZES), 1))}
    kinds = {"mask": "class_mask", "boxes": "boxes", "points": "keypoints"}
    with Loader([0], workers=1, timeout=60) as loader:  # It keeps one daemon for all the tests.
        len(loader)
        yield DatasetSpec(zip=parts, kinds=kinds)


TURN = T.RandomAffine(40, (0.2, 0.2), mask_fill=-100)
DETECTION = [T.CenterCrop(40), TURN, T.RandomCrop(24), T.SanitizeBoundingBoxes(3), T.Normalize()]


@pytest.mark.parametrize(
    "steps", [DETECTION, [T.Views(DETECTION, [T.ScaleJitter(40), T.Letterbox(32)])]]
)
def test_targets_come_with_the_same_values(annotated, steps):
    counts = assert_same_batches(annotated, 3, transforms=steps, timeout=100)
    assert counts["gpu_records"] == len(SIZES)


def test_rows_that_the_worker_finishes_keep_their_targets(annotated):
    steps = [T.Resize(300), T.Pad(2), *DETECTION]
    small = {"decode_memory": "1MiB"}
    counts = assert_same_batches(annotated, 3, gpu_only=small, transforms=steps, timeout=100)
    assert "memory" in str(counts["cpu_reasons"])
