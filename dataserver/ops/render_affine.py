"""Makes the pixels of an AffineStage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver import native
from dataserver.ops.geometry import AffineStage, Keywords
from dataserver.ops.rows import Allocator, DecodeTimer, OutputRows, images_of, whole_pixels
from dataserver.usercode.call import blaming_record
from dataserver.usercode.traits import (
    CODED_MODES,
    NATIVE_MODES,
    PLAIN,
    TENSOR,
    Traits,
    as_input,
    as_pil,
    pixels_of_pil,
)
from dataserver_client.common.schema import Array, Column
from dataserver_client.usercode.provenance import is_from_v2


def render_affine(
    column: Column,
    stage: AffineStage,
    allocate: Allocator,
    clock: DecodeTimer,
    is_mask: bool,
    traits: Sequence[Traits],
) -> Column:
    kernel: Any = "nearest" if is_mask else stage.interpolation
    sizes = stage.size[:, ::-1].tolist()
    alike = sizes.count(sizes[0]) == len(sizes)
    if isinstance(column, np.ndarray) and alike and not any(x.form for x in traits):
        target = allocate((len(column), *sizes[0], column.shape[3]), column.dtype)
        native.affine(column, target, stage.matrices, kernel, stage.padding.value(column, is_mask))
        return target
    output = OutputRows(len(column), allocate if alike else None)
    for row, image in enumerate(images_of(column)):
        pixels, own = whole_pixels(image, clock), traits[row] if traits else PLAIN
        target = output.next_row((*sizes[row], pixels.shape[2]), pixels.dtype)
        if not target.size:  # The stack of masks is empty.
            continue
        fill, matrix = stage.padding.value(pixels, is_mask), stage.matrices[row]
        if stage.source and own.form == TENSOR and kernel != "bicubic":
            moved = warp_tensor(as_input(pixels, "tensor"), stage, row, kernel, fill.tolist())
            if moved.shape[1:] == target.shape[:2]:  # torch may round an expanded size differently.
                target[...] = moved.numpy().transpose(1, 2, 0)
                continue
        is_coded = own.mode in ("1", *CODED_MODES)  # Unlike a resize, this keeps the mode "1".
        is_special = is_coded or (stage.source and own.mode not in NATIVE_MODES)
        if is_special and not is_mask:
            # Pillow rotates by right angles without interpolating. That matters, because
            # interpolating would round the colours of transparent pixels.
            is_exact = _is_transposed(stage.rows[row], pixels)
            image, size = as_pil(pixels, own), sizes[row][::-1]
            target[...] = _warp_pil(image, matrix, size, "nearest" if is_exact else kernel, fill)
        else:
            native.affine(pixels[None], target[None], matrix[None], kernel, fill)
    return output.column()


def warp_tensor(tensor: Any, stage: AffineStage, row: int, kernel: str, fill: list[float]) -> Any:
    """torch samples a tensor in its own way, which differs from Pillow's along the edges."""
    from torchvision.transforms import InterpolationMode, functional, v2

    module, keywords = v2.functional, stage.rows[row]
    if stage.source and not is_from_v2(stage.source):
        module = functional
    warp = module.rotate if "expand" in keywords else module.affine
    with blaming_record():
        return warp(tensor, interpolation=InterpolationMode(kernel), fill=fill, **keywords)


def _is_transposed(keywords: Keywords, pixels: Array) -> bool:
    if "expand" not in keywords or keywords["center"]:
        return False
    fits_upright = keywords["expand"] or pixels.shape[0] == pixels.shape[1]
    return not keywords["angle"] % (90 if fits_upright else 180)


def _warp_pil(image: Any, matrix: Array, size: Sequence[int], kernel: str, fill: Array) -> Array:
    from PIL import Image

    resampling, color = Image.Resampling[kernel.upper()], tuple(fill.tolist())
    with blaming_record():
        moved = image.transform(
            tuple(size),
            Image.Transform.AFFINE,
            matrix.tolist(),
            resampling,
            fillcolor=color if color[1:] else color[0],
        )
    return pixels_of_pil(moved)
