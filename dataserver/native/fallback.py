"""Runs one instruction with Pillow and NumPy. kernels/augment_pixel.h says what each one does."""

from typing import Any

import numpy as np

from dataserver.native.noise import erase
from dataserver_client.common.augmenting import MIXES_CHANNELS
from dataserver_client.common.instructions import Opcode
from dataserver_client.common.schema import Array

_FILTERS = (0, 2, 3)  # Pillow's numbers for nearest, bilinear and bicubic
_ENHANCERS = {
    Opcode.BRIGHTNESS: "Brightness",
    Opcode.CONTRAST: "Contrast",
    Opcode.SATURATION: "Color",
    Opcode.SHARPNESS: "Sharpness",
}
_LEAST_WEIGHT = 1e-4


def apply_to_array(pixels: Array, instruction: Any) -> Array:
    """`pixels` is (height, width, channels) and stays as it is.

    It must be uint8, unless the instruction is to blur or erase.
    """
    from PIL import Image

    op = int(instruction["op"])
    if op == Opcode.SKIP:
        return pixels
    if op == Opcode.GAUSSIAN_BLUR:
        return _blurred(pixels, instruction["ints"][:2].tolist(), float(instruction["reals"][0]))
    if op == Opcode.ERASE:
        erase(pixels := pixels.copy(), instruction)
        return pixels
    if op in MIXES_CHANNELS:
        order = -1 if instruction["ints"][1] else 1
        colours = pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., ::order]
        result = apply_to_pil(Image.fromarray(np.ascontiguousarray(colours)), instruction)
        return np.atleast_3d(np.asarray(result))[..., ::order]
    planes = [Image.fromarray(np.ascontiguousarray(x)) for x in pixels.transpose(2, 0, 1)]
    return np.dstack([apply_to_pil(x, instruction, channel) for channel, x in enumerate(planes)])


def apply_to_pil(image: Any, instruction: Any, first_channel: int = 0) -> Any:
    """What torchvision or timm does to a PIL image of any mode. It neither blurs nor erases."""
    from PIL import Image, ImageEnhance, ImageFilter, ImageOps

    op, ints = Opcode(instruction["op"]), instruction["ints"].tolist()
    reals = instruction["reals"].tolist()
    if op in _ENHANCERS:
        return getattr(ImageEnhance, _ENHANCERS[op])(image).enhance(reals[0])
    match op:
        case Opcode.HUE if image.mode in ("L", "1", "I", "F"):
            return image
        case Opcode.HUE:
            hue, *others = image.convert("HSV").split()
            hue = hue.point([(level + ints[0]) % 256 for level in range(256)])
            return Image.merge("HSV", (hue, *others)).convert(image.mode)
        case Opcode.GRAY:
            channels = ints[0] or len(image.getbands())
            if channels not in (1, 3):
                raise ValueError(f"the image has {channels} channels")
            return image.convert("L").convert("L" if channels == 1 else "RGB")
        case Opcode.SOLARIZE:
            return ImageOps.solarize(image, ints[0])
        case Opcode.INVERT:
            return ImageOps.invert(image)
        case Opcode.SOLARIZE_ADD if image.mode not in ("L", "RGB"):
            return image
        case Opcode.SOLARIZE_ADD:
            return image.point(lambda level: min(level + ints[0], 255) if level < 128 else level)
        case Opcode.POSTERIZE:
            return ImageOps.posterize(image, ints[0]) if ints[0] else image.point(lambda _: 0)
        case Opcode.AUTOCONTRAST:
            return ImageOps.autocontrast(image)
        case Opcode.EQUALIZE:
            return ImageOps.equalize(image)
        case Opcode.BOX_BLUR:
            return image.filter(ImageFilter.GaussianBlur(reals[0]))
        case Opcode.AFFINE:
            levels = instruction["ints"][2:].tobytes()
            fill = [levels[(first_channel + n) % ints[1]] for n in range(len(image.getbands()))]
            size, colour = tuple(instruction["size"].tolist()), tuple(fill)
            return image.transform(
                size,
                Image.Transform.AFFINE,
                reals,
                _FILTERS[ints[0]],
                fillcolor=colour if len(fill) > 1 else fill[0],
            )
    raise ValueError(f"{op.name} is not an instruction for a PIL image")


def _blurred(pixels: Array, radii: list[int], sigma: float) -> Array:
    values: Any = pixels.astype(np.float64 if pixels.dtype == np.float64 else np.float32)
    for radius in reversed(radii):  # down and then across, with the axes swapped after each
        weights = _gaussian_weights(radius, sigma)
        reach, length = len(weights) - 1, len(values)
        padded = np.pad(values, ((reach, reach), (0, 0), (0, 0)), "reflect")
        values = values * weights[0]
        for step in range(1, reach + 1):
            pair = padded[reach - step :][:length] + padded[reach + step :][:length]
            values += pair * weights[step]
        values = values.swapaxes(0, 1)
    if pixels.dtype.kind != "f":
        values = np.floor(values + np.float32(0.5))
    return np.asarray(values, pixels.dtype)


def _gaussian_weights(radius: int, sigma: float) -> Array:
    """From the middle outwards, by the same arithmetic as `gaussian_weights` in C."""
    small = min(0.5 / max(sigma * sigma, 1e-9), 32.0) / 4096
    ratio = 1 - small * (1 - small * (0.5 - small / 6))
    for _ in range(12):
        ratio *= ratio
    weights, total, weight, square = [1.0], 1.0, ratio, ratio * ratio
    while len(weights) <= radius and weight >= _LEAST_WEIGHT:
        weights.append(weight)
        total += 2 * weight
        ratio *= square
        weight *= ratio
    return np.array(weights, np.float32) / np.float32(total)
