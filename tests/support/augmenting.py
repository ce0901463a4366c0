"""Images for the tests of augmentations, and ways to see and run an op's instructions."""

import numpy as np

from dataserver import native
from dataserver.ops.base import Draws, Op
from dataserver_client.common.augmenting import (
    FILTERS,
    MIXES_CHANNELS,
    affine_packed,
    packed,
    unpacked,
)
from dataserver_client.common.instructions import Opcode

AUGMENTING = [op for op in Opcode if Opcode.BRIGHTNESS <= op <= Opcode.ERASE]


def picture(rng, channels=3, size=None):
    """Noise, flat patches or a narrow range of levels, since each rounds in its own way."""
    width, height = size or rng.choice([1, 2, 3, 5, 8, 17, 32, 33, 47, 70], 2)
    pixels = rng.integers(0, 256, (height, width, channels), dtype=np.uint8)
    match rng.integers(3):
        case 0:
            return pixels.repeat(4, 0).repeat(3, 1)[:height, :width].copy()
        case 1:
            return pixels // rng.integers(2, 40, dtype=np.uint8) + rng.integers(99, dtype=np.uint8)
    return pixels


def sampled(transform, size, positions, seed=0):
    """The instructions that the first transform of a list gives, as (rows, steps)."""
    op, positions = Op.of(transform, (0,)), np.asarray(positions)
    sizes = np.tile(size, (len(positions), 1))
    return np.stack(op.sample_params(Draws(positions, seed).of(op), sizes), axis=1)


def after(pixels, *program, shape=None):
    """What these packed instructions make of one image."""
    target = np.empty(shape or pixels.shape, np.uint8)
    native.run_instructions(pixels[None], target[None], unpacked(program)[:, None])
    return target


def assert_same_spread(ours, theirs):
    """Kolmogorov and Smirnov's test, at about 1 in 10,000."""
    a, b = np.sort(ours), np.sort(theirs)
    levels = np.concatenate([a, b])
    gaps = a.searchsorted(levels, "right") / len(a) - b.searchsorted(levels, "right") / len(b)
    assert np.abs(gaps).max() < 2.2 * np.sqrt(1 / len(a) + 1 / len(b))


def random_matrix(rng, width, height):
    """Of each kind that Pillow, or the extension, treats in a way of its own."""
    a, b = rng.normal(0, 0.4, 2).tolist()
    x, y = rng.normal(0, [width / 3, height / 3]).tolist()
    kinds = [
        (1, a, 0, 0, 1, 0),
        (1, 0, 0, a, 1, 0),
        (1, 0, x, 0, 1, 0),
        (1, 0, 0, 0, 1, y),
        (1, 0, round(x), 0, 1, round(y)),
        (1 + a, 0, x, 0, 1 + b, y),
        (0.1, 0, 0.35, 0, 1 / 3, 0),  # whose running sums round differently from products
        (-1, 0, width, 0, -1, height),
        (0, -1, width, 1, 0, 0),
        (1 + a, b, x, -b, 1 - a, y),
        (0.5, 0.25, 0, -0.25, 0.5, 1),
        (0.7, 40_000, -20_000 + x, 0, 1, 0),  # too far for fixed point
    ]
    return kinds[rng.integers(len(kinds))]


def random_instruction(rng, op, shape):
    """A packed instruction for an image of (height, width, channels), and its result's shape."""
    height, width, channels = shape
    size, bgr = (width, height), int(rng.integers(2))

    def whole(least, most):
        return int(rng.integers(least, most + 1))

    match op:
        case Opcode.AFFINE:
            size = size if rng.random() < 0.7 else (whole(1, 80), whole(1, 80))
            fill = rng.integers(0, 256, rng.choice([1, channels])).tolist()
            kernel = rng.choice(list(FILTERS))
            made = affine_packed(random_matrix(rng, width, height), size, kernel, fill)
            return made, (size[1], size[0], channels)
        case Opcode.GRAY:
            wanted = int(rng.choice([0, 1, 3]))
            return packed(op, size, [wanted, bgr]), (height, width, wanted or channels)
        case Opcode.ERASE:
            left, top, count = whole(0, width), whole(0, height), int(rng.choice([1, channels]))
            box = left, top, whole(0, width - left), whole(0, height - top)
            ints = *box, whole(0, 2), count, whole(0, 2**31 - 1), whole(0, 2**31 - 1)
            return packed(op, size, ints, rng.uniform(0, 256, count).tolist()), shape
    ints = {
        Opcode.HUE: [whole(-127, 127), bgr],
        Opcode.SOLARIZE: [rng.choice([0, 256, whole(0, 256)])],
        Opcode.SOLARIZE_ADD: [whole(0, 128)],
        Opcode.POSTERIZE: [whole(0, 8)],
        Opcode.GAUSSIAN_BLUR: [whole(0, 12), rng.choice([whole(0, 12), 90])],
    }.get(op, [0, bgr])
    return packed(op, size, ints, [rng.choice([1, 0.5, rng.uniform(0.01, 3), 20])]), shape


def random_program(rng, shape, steps):
    """Packed instructions for one image, and the shape that they end in."""
    program = []
    for _ in range(steps):
        ops = [op for op in AUGMENTING if shape[2] in (1, 3) or op not in MIXES_CHANNELS]
        made, shape = random_instruction(rng, rng.choice([Opcode.SKIP, *ops]), shape)
        program.append(made)
    return program, shape
