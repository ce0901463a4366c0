"""The extension's instructions against the fallback, which is Pillow wherever Pillow can do it."""

import functools
import math
import statistics

import numpy as np
import pytest
from PIL import Image

from dataserver import native
from dataserver.native.noise import noise
from dataserver_client.common.augmenting import FILTERS, affine_packed, packed, unpacked
from dataserver_client.common.instructions import Opcode
from fuzz.samples import memory_after, strided
from support.arrays import assert_same
from support.augmenting import (
    AUGMENTING,
    after,
    picture,
    random_instruction,
    random_matrix,
    random_program,
)


def by_fallback(pixels, *program):
    return functools.reduce(native.apply_to_array, unpacked(program), pixels)


@pytest.mark.parametrize("op", AUGMENTING, ids=lambda op: op.name)
def test_each_instruction_gives_the_fallbacks_bytes(c_mode, op):
    rng = np.random.default_rng(op)
    for _ in range(400 if op == Opcode.AFFINE else 60):
        pixels = picture(rng, rng.choice([1, 3, 3]))
        made, shape = random_instruction(rng, op, pixels.shape)
        assert_same(after(pixels, made, shape=shape), by_fallback(pixels, made))


def test_programs_run_between_any_layouts_and_write_nothing_else(any_mode):
    rng = np.random.default_rng(0)
    for _ in range(120):
        shape = (*rng.integers(1, 45, 2).tolist(), int(rng.choice([1, 3, 3, 5])))
        program, result = random_program(rng, shape, rng.integers(6))
        source = strided(rng, (2, *shape), "u1", repeats=True)
        target, before = strided(rng, (2, *result), "u1"), source.copy()
        expected = memory_after(target, np.stack([by_fallback(x, *program) for x in source]))
        native.run_instructions(source, target, unpacked(program)[:, None].repeat(2, axis=1))
        assert_same(target.base, expected)
        assert_same(source, before)


@functools.cache
def every_color():
    numbers = np.arange(1 << 24, dtype="<u4").view(np.uint8)
    pixels = numbers.reshape(4096, 4096, 4)[..., :3]
    made = packed(Opcode.HUE, (4096, 4096), [-37])
    return pixels, made, by_fallback(pixels, made)


def test_the_hue_of_every_color_turns_as_in_pillow(c_mode):
    pixels, made, expected = every_color()
    assert np.array_equal(after(pixels, made), expected)


def test_large_smooth_images_are_filtered_as_in_pillow(c_mode):
    """They have many values so near a whole number that single precision cannot settle them."""
    rng = np.random.default_rng(3)
    for kernel in ["bilinear", "bicubic"] * 15:
        pixels = np.asarray(Image.fromarray(picture(rng, 3, (60, 40))).resize((250, 160)))
        made = affine_packed(random_matrix(rng, 250, 160), (250, 160), kernel, [7])
        assert_same(after(pixels, made), by_fallback(pixels, made))


def test_blue_first_gives_the_same_colors(any_mode):
    pixels = picture(np.random.default_rng(1), 3, (40, 9))
    for op in (Opcode.CONTRAST, Opcode.SATURATION, Opcode.HUE, Opcode.GRAY):
        rgb, bgr = (packed(op, (40, 9), [3, order], [1.6]) for order in (0, 1))
        assert_same(after(pixels[..., ::-1], bgr)[..., ::-1], after(pixels, rgb))


def test_a_blur_of_any_width_leaves_a_flat_image_as_it_is(any_mode):
    for level, sigma in [(255, 1e-30), (255, 0.7), (1, 3), (254, 200), (255, 1e300)]:
        pixels = np.full((3, 40, 1), level, np.uint8)
        assert_same(after(pixels, packed(Opcode.GAUSSIAN_BLUR, (40, 3), [511, 9], [sigma])), pixels)


def test_noise_is_normal_and_the_same_everywhere(any_mode):
    values = noise((200_000,), 5, 6)
    assert int(values.view(np.uint32).sum(dtype=np.uint64)) == 425_895_820_008_453
    shares = np.array([1e-3, 0.02, 0.3, 0.5, 0.9, 0.999])
    expected = [statistics.NormalDist().inv_cdf(share) for share in shares]
    assert np.abs(np.quantile(values, shares) - expected).max() < 0.06
    assert abs(values.std() - 1) < 0.005
    for other in (np.roll(values, 1), noise(values.shape, 6, 6), noise(values.shape, 5, 7)):
        assert abs(np.corrcoef(values, other)[0, 1]) < 0.01


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "bool", "float32"])
def test_affine_moves_any_dtype_as_pillow_does(any_mode, dtype):
    rng = np.random.default_rng(2)
    for _ in range(30):
        source = picture(rng, rng.choice([1, 2, 30])).astype(dtype)
        kernel = rng.choice(list(FILTERS)) if dtype in ("uint8", "float32") else "nearest"
        matrix = random_matrix(rng, *source.shape[1::-1])
        fill = rng.integers(0, 99, source.shape[2]).astype(dtype)
        target = np.empty((1, source.shape[2], 11, 19), dtype).transpose(0, 2, 3, 1)
        native.affine(source[None], target, [matrix], kernel, fill)
        for channel, value in enumerate(fill.tolist()):
            plane = source[..., channel].astype(np.uint8 if dtype == "uint8" else np.float32)
            moved = Image.fromarray(plane).transform(
                (19, 11), 0, matrix, Image.Resampling[kernel.upper()], fillcolor=value
            )
            assert_same(target[0, ..., channel], np.asarray(moved).astype(dtype))


@pytest.mark.parametrize(
    "made",
    [
        packed(Opcode.RESTORE, (4, 4)),
        packed(99, (4, 4)),
        packed(Opcode.HUE, (4, 4)),  # of two channels
        packed(Opcode.BRIGHTNESS, (4, 4), reals=[math.nan]),
        packed(Opcode.GAUSSIAN_BLUR, (4, 4), [512, 1], [1]),
        packed(Opcode.ERASE, (4, 4), [2, 0, 3, 1, 0, 1]),
        packed(Opcode.ERASE, (4, 4), [0, 0, 1, 1, 0, 3]),
        affine_packed([1, 0, 0, 0, 1, 0], (5, 4), "nearest", [0]),
        affine_packed([1, 0, 0, 0, 1, 0], (2, 8), "nearest", [0]),
        affine_packed([1, 0, 0, 0, 1, math.inf], (4, 4), "bilinear", [0]),
        affine_packed([1, 0, 0, 0, 1, 0], (4, 4), "nearest", []),
    ],
    ids=lambda made: str(made[0]),
)
def test_the_extension_refuses_an_instruction_that_does_not_fit(c_mode, made):
    with pytest.raises(ValueError, match="not sound"):
        after(np.zeros((4, 4, 2), np.uint8), made)
