"""Runs instructions on a batch of images. kernels/augment_pixel.h says what each one does."""

import numpy as np

from dataserver.native import extension
from dataserver.native.fallback import apply_to_array
from dataserver.native.resampler import Interpolation, rounded_like
from dataserver_client.common.augmenting import FILL_BYTES, FILTERS
from dataserver_client.common.instructions import INSTRUCTION, Opcode, instructions
from dataserver_client.common.schema import Array, Indices


def run_instructions(source: Array, target: Array, program: Array) -> None:
    """Take each image of `source` (N, H, W, C) through its instructions, into `target`.

    Both are uint8, with any strides, and the target has the shape of the results. `program` has
    the shape (steps, N).
    """
    if not source.dtype == target.dtype == np.uint8 or not source.ndim == target.ndim == 4:
        raise ValueError("source and target must be uint8, and (N, height, width, C)")
    if program.dtype != INSTRUCTION or not program.shape[1:] == (len(source),) == (len(target),):
        raise ValueError("the program must be instructions of the shape (steps, N)")
    if extension.compiled:
        extension.compiled.run_instructions(source, target, program.tobytes())
        return
    for row, pixels in enumerate(source if target.size else ()):
        for instruction in program[:, row]:
            pixels = apply_to_array(pixels, instruction)
        if pixels.shape != target.shape[1:]:
            raise ValueError("an image's instructions do not end in the target's shape")
        target[row] = pixels


def affine_instructions(
    matrices: Array, sizes: Indices, interpolation: Interpolation, fill: Array | None = None
) -> Array:
    """One AFFINE instruction for each row. `fill` is repeated over the bytes of a pixel."""
    levels = b"\0" if fill is None else fill.tobytes()
    if fill is not None and levels == fill.flat[:1].tobytes() * fill.size:
        levels = levels[: fill.itemsize]
    if not 1 <= len(levels) <= FILL_BYTES:
        raise ValueError(f"the fill must take from 1 to {FILL_BYTES} bytes")
    made = instructions(Opcode.AFFINE, sizes)
    made["reals"], made["ints"][:, :2] = matrices, (FILTERS[interpolation], len(levels))
    made["ints"][:, 2:] = np.frombuffer(levels.ljust(FILL_BYTES, b"\0"), "<i4")
    return made


def affine(
    source: Array,
    target: Array,
    matrices: Array,
    interpolation: Interpolation,
    fill: Array | None = None,
) -> None:
    """Pillow's affine `Image.transform` of each channel, from (N, H, W, C) to (N, h, w, C).

    A row of `matrices` (N, 6) takes a point of the target to the source. What lies outside gets
    `fill`, which is one value or one for each channel, or zero. The arrays have one dtype and any
    strides. Types other than uint8 are filtered in float32; integers are then rounded and clipped.
    """
    if interpolation not in FILTERS:
        raise ValueError(f"interpolation must be one of {sorted(FILTERS)}: {interpolation!r}")
    if source.dtype != target.dtype:
        raise ValueError(f"the source is {source.dtype} but the target is {target.dtype}")
    if source.ndim != 4 or target.ndim != 4 or source.shape[::3] != target.shape[::3]:
        raise ValueError("source and target must be (N, height, width, C), with N and C alike")
    matrices = np.asarray(matrices, np.float64)
    if matrices.shape != (len(source), 6) or not np.isfinite(matrices).all():
        raise ValueError("the matrices must be finite, with the shape (N, 6)")
    fill = np.asarray(0 if fill is None else fill, source.dtype).ravel()
    if len(fill) not in (1, source.shape[3]):
        raise ValueError("fill must have one value, or one a channel")
    if not target.size:
        return
    sizes = np.broadcast_to(target.shape[2:0:-1], (len(source), 2))
    if source.dtype == np.uint8 and len(fill) <= FILL_BYTES:
        program = affine_instructions(matrices, sizes, interpolation, fill)
        run_instructions(source, target, program[None])
        return
    for channel, value in enumerate(np.resize(fill, (source.shape[3], 1))):
        planes = source[..., channel, None], target[..., channel, None]
        if interpolation == "nearest" or source.dtype == np.uint8:
            # Nearest pixels are only moved, so each byte of a value can be a channel.
            program = affine_instructions(matrices, sizes, interpolation, value)
            run_instructions(planes[0].view(np.uint8), planes[1].view(np.uint8), program[None])
            continue
        for plane, result, matrix in zip(*planes, matrices.tolist(), strict=True):
            _filter_floats(plane[..., 0], result[..., 0], matrix, interpolation, float(value[0]))


def _filter_floats(
    plane: Array, target: Array, matrix: list[float], interpolation: str, fill: float
) -> None:
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    kernel, size = Image.Resampling[interpolation.upper()], (target.shape[1], target.shape[0])
    moved = image.transform(size, Image.Transform.AFFINE, matrix, kernel, fillcolor=fill)
    target[...] = rounded_like(np.asarray(moved), target)
