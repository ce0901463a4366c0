"""Random arrays and JPEGs, shared by the extension's fuzzer and its property tests."""

import io
from unittest import mock

import numpy as np
import simplejpeg
from PIL import Image, ImageFile

SAMPLINGS = ["444", "422", "420", "440", "411", "grey"]


def strided(rng, shape, dtype, *, repeats=False):
    """A random array whose last three axes are (height, width, channels), in a random layout.

    It may be planar, mirrored, unaligned or part of a larger array; with `repeats`, an axis may
    have stride zero. Its `base` is exactly as large as it need be, so sanitizers see overruns.
    """
    rank, dtype = len(shape), np.dtype(dtype)
    planar = [*range(rank - 3), rank - 1, rank - 3, rank - 2]
    order = [list(range(rank)), planar, rng.permutation(rank)][rng.choice(3, p=[0.45, 0.45, 0.1])]
    strides, step = [0] * rank, dtype.itemsize * int(rng.choice([1, 2], p=[0.95, 0.05]))
    for axis in reversed(order):
        if not (repeats and rng.random() < 0.05):
            strides[axis] = step * int(rng.choice([1, -1], p=[0.75, 0.25]))
            step *= shape[axis] + (int(rng.integers(1, 9)) if rng.random() < 0.2 else 0)
    reaches = [stride * max(length - 1, 0) for stride, length in zip(strides, shape, strict=True)]
    skew = int(rng.random() < 0.1)
    memory = rng.integers(0, 256, skew + sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
    if rng.random() < 0.3:
        memory[...] = memory // 128 * 255  # hard edges make a bicubic filter overshoot
    start = skew - sum(reach for reach in reaches if reach < 0)
    array = np.ndarray(shape, dtype, memory, start, strides)
    if dtype.kind == "f":
        array[...] = rng.normal(100, 80, shape)
    return array


def memory_after(target, expected):
    """What all the memory under `target` should hold once it, and nothing else, is `expected`."""
    memory = target.base.copy()
    start = target.ctypes.data - target.base.ctypes.data
    np.ndarray(target.shape, target.dtype, memory, start, target.strides)[...] = expected
    return memory


def picture(rng, width, height):
    """Flat, smooth and noisy areas, so that blocks run from empty to full."""
    coarse = Image.fromarray(rng.integers(0, 256, (height // 9 + 1, width // 9 + 1, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), int(rng.choice([0, 2]))))
    noise = rng.normal(0, rng.choice([0, 4, 90]), pixels.shape) * (pixels[..., :1] > 100)
    contrast = rng.choice([0.05, 1, 4])
    return ((pixels - 128.0) * contrast + 128 + noise).clip(0, 255).astype(np.uint8)


def make_jpeg(rng, width, height, sampling, **options):
    """A baseline JPEG. Unless `options` say otherwise, its tables and restarts are random."""
    pixels = picture(rng, width, height)
    quality = options.pop("quality", int(rng.choice([3, 40, 75, 95, 100])))
    if sampling in ("440", "411"):  # Pillow writes neither
        return simplejpeg.encode_jpeg(pixels, quality, colorsubsampling=str(sampling))
    image = Image.fromarray(pixels).convert("L" if sampling == "grey" else "RGB")
    chosen = {
        "subsampling": SAMPLINGS.index(sampling) if sampling != "grey" else int(rng.integers(3)),
        "optimize": rng.random() < 0.5,
        "restart_marker_blocks": int(rng.integers(1, 12)) if rng.random() < 0.3 else 0,
        "keep_rgb": sampling == "444" and rng.random() < 0.2,
    }
    file = io.BytesIO()
    # Pillow's own guess at the room for an optimised file is too small for noise.
    with mock.patch.object(ImageFile, "MAXBLOCK", 8 * pixels.size + 65536):
        image.save(file, "JPEG", quality=quality, **chosen | options)
    return file.getvalue()


def random_box(rng, width, height):
    """(left, top, width, height), often tiny or against an edge."""

    def stretch(size):
        length = int(rng.integers(1, min(size, rng.choice([3, size, size])) + 1))
        anywhere = rng.integers(size - length + 1)
        return int(rng.choice([0, size - length, anywhere, anywhere])), length

    (left, across), (top, down) = stretch(width), stretch(height)
    return left, top, across, down


def check_splice(spliced, whole, box, colorspace="RGB"):
    """Asserts that a splice decodes, without a warning, to that box of the whole image."""
    (small, x, y), (left, top, width, height) = spliced, box
    pixels = simplejpeg.decode_jpeg(small, colorspace)[y : y + height, x : x + width]
    assert np.array_equal(pixels, whole[top : top + height, left : left + width]), box


def mutate(rng, data, start=0):
    """`data` with a few random faults, none before `start`."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        if len(data) <= start:
            break
        at, length = int(rng.integers(start, len(data))), int(rng.integers(1, 9))
        match rng.choice(7, p=[0.5, 0.15, 0.1, 0.07, 0.07, 0.07, 0.04]):
            case 0:
                data[at] ^= 1 << int(rng.integers(8))
            case 1:
                data[at] = int(rng.choice([0, 1, 0x11, 0x7F, 0xD0, 0xD9, 0xFE, 0xFF]))
            case 2:
                data[at : at + length] = rng.bytes(len(data[at : at + length]))
            case 3:
                del data[at : at + length]
            case 4:
                data[at:at] = rng.bytes(length)
            case 5:
                data[at:at] = bytes([0xFF, int(rng.choice([0, 0xD0, 0xD1, 0xD9, 0xFF]))])
            case _:
                del data[at:]
    return bytes(data)
