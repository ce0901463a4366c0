"""The augmentations give the CPU route's bytes on the emulated device's kernels."""

import io

import numpy as np
import pytest
from PIL import Image

from dataserver.ops.base import Op
from dataserver.ops.instruction_op import InstructionOp
from dataserver_client import Loader
from dataserver_client import transforms as T
from dataserver_client.common.augmenting import unpacked
from dataserver_client.common.instructions import Opcode
from dataserver_client.errors import UsageError
from dataserver_client.protocol.packets import CpuReason
from dataserver_client.transforms.policies import TIMM_OPERATIONS
from support.augmenting import AUGMENTING, picture, random_instruction
from support.data import write_folder
from support.routes import (
    assert_same,
    assert_same_batches,
    assert_same_pixels,
    needs_compiler,
    on_cpu,
    on_kernels,
)

pytestmark = [needs_compiler, pytest.mark.slow]

JITTER = T.ColorJitter(0.8, 0.8, 0.8, 0.3)
CROP = T.RandomResizedCrop((20, 37))
NOISE = T.RandomErasing(0.8, value="random")
TIMM = T.TimmRandAugment([(name, 0.9, 7) for name in TIMM_OPERATIONS], 4, magnitude_std=2)
SIMCLR = [
    CROP,
    T.RandomApply([JITTER], 0.8),
    T.RandomGrayscale(),
    T.RandomApply([T.GaussianBlur(9)]),
]


def files(count=12):
    rng, made = np.random.default_rng(0), []
    for n in range(count):
        Image.fromarray(picture(rng, 3, (45 + n, 50 - n))).save(file := io.BytesIO(), "JPEG")
        made.append(file.getvalue())
    return made


class _GivenOp(InstructionOp):
    """Runs the instructions that stand in for its transform, one for each row."""

    def sample_params(self, draws, sizes):
        return [unpacked([self.given[position] for position in draws.positions])]


@pytest.mark.parametrize("op", AUGMENTING, ids=lambda op: op.name)
def test_each_instruction_with_any_arguments(op, monkeypatch):
    rng = np.random.default_rng(op)
    monkeypatch.setitem(Op._by_transform, T.RandomInvert, _GivenOp)
    mixes = op in (Opcode.CONTRAST, Opcode.SATURATION, Opcode.HUE, Opcode.GRAY)
    for channels in (1, 3) if mixes else (1, 3, 4):
        images, given = [], []
        while len(images) < (40 if op == Opcode.AFFINE else 8):
            pixels = picture(rng, channels)
            made, shape = random_instruction(rng, op, pixels.shape)
            if shape == pixels.shape:
                images.append(pixels)
                given.append(made)
        monkeypatch.setattr(_GivenOp, "given", given, raising=False)
        assert_same_pixels(images, [T.RandomInvert()])


@pytest.mark.parametrize("color", ["rgb", "bgr", "gray"])
@pytest.mark.parametrize(
    "steps",
    [
        [T.Views(SIMCLR, [*SIMCLR, T.RandomSolarize(128)]), T.Normalize(0.4, 0.2)],
        [T.RandAugment(3, 20, interpolation="bicubic", fill=9), CROP, T.TrivialAugmentWide()],
        [CROP, T.AutoAugment(), TIMM, T.Normalize(), T.TimmRandomErasing(0.8, mode="pixel")],
        [T.Grayscale(), JITTER, T.Views([NOISE], [T.Grayscale(3), CROP, T.RandomEqualize()])],
        [T.RandomRotation(90, "bilinear", True, fill=7), T.RandomAffine(0, scale=(0.5, 2))],
    ],
    ids=["views", "policies", "timm", "grey", "turns"],
)
def test_recipes(steps, color):
    assert_same_pixels(files(), steps, color=color)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats_are_erased_and_blurred(dtype):
    steps = [CROP, T.Normalize(0.4, 0.2, dtype=dtype), T.RandomErasing(value=(0.1, -3, 1e3)), NOISE]
    assert_same_pixels(files(), steps)
    if dtype != "bfloat16":
        assert_same_pixels(files(), [*steps, T.GaussianBlur((7, 3)), T.GaussianBlur(3)])


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomApply([CROP, JITTER]), T.RandomCrop(12), T.Normalize()],
        [T.RandomChoice([T.CenterCrop(9), [T.Pad(3), T.RandomApply([CROP])], T.GaussianBlur(5)])],
        [CROP, T.RandomChoice([[T.Normalize(), T.Resize(9)], [JITTER, T.Normalize(0.5)]])],
        [T.Views([T.RandomApply([T.RandomRotation(30, expand=True)])], [CROP])],
    ],
)
def test_branches_that_hold_geometric_steps(steps):
    assert_same_pixels(files(), steps)


def test_a_branch_that_changes_the_channels_of_some_rows_is_finished_on_the_host():
    steps = [T.RandomApply([T.Grayscale()])]
    made = on_kernels(files(), steps)
    assert set(made.reasons.tolist()) == {CpuReason.STEP}
    assert_same(made.images, on_cpu(files(), steps))


def test_whole_loaders(tmp_path):
    photos = write_folder(tmp_path, 12)
    steps = [*SIMCLR, T.RandomApply([T.RandomVerticalFlip()]), TIMM, T.Normalize(), NOISE]
    decoded = assert_same_batches(photos, 5, transforms=steps, color="bgr")
    assert (decoded["gpu_records"], decoded["cpu_records"]) == (12, 0)
    steps = [T.RandomApply([abs])]
    with pytest.raises(UsageError, match="abs runs Python"):
        list(Loader(photos, transforms=steps, device="emulated", decode="gpu"))
