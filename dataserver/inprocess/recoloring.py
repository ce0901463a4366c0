"""Imitates the steps that change pixel values.

Each function draws what its step would draw, and records instructions on a LazyImage. Operations
that move pixels are left to the libraries' own code, which calls the LazyImage's methods.
"""

import functools
import math
import random
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

from dataserver.inprocess.lazy_image import LazyImage, as_lazy
from dataserver_client.common.instructions import Opcode
from dataserver_client.usercode import known_steps
from dataserver_client.usercode.known_steps import NoBuiltIn

Recolorer: TypeAlias = Callable[[Any, LazyImage], Any]
# Each operation's magnitudes, and whether they may be negated.
_Space: TypeAlias = dict[str, tuple[list[float] | None, bool]]

_JITTERS = (Opcode.BRIGHTNESS, Opcode.CONTRAST, Opcode.SATURATION, Opcode.HUE)
# The keys are the names in torchvision's policies and of timm's functions, in lower case.
_OPERATIONS = {
    "brightness": Opcode.BRIGHTNESS,
    "color": Opcode.SATURATION,
    "contrast": Opcode.CONTRAST,
    "sharpness": Opcode.SHARPNESS,
    "posterize": Opcode.POSTERIZE,
    "solarize": Opcode.SOLARIZE,
    "solarize_add": Opcode.SOLARIZE_ADD,
    "autocontrast": Opcode.AUTOCONTRAST,
    "auto_contrast": Opcode.AUTOCONTRAST,
    "equalize": Opcode.EQUALIZE,
    "invert": Opcode.INVERT,
    "gaussian_blur": Opcode.BOX_BLUR,
}
_FACTORS = (Opcode.BRIGHTNESS, Opcode.SATURATION, Opcode.CONTRAST, Opcode.SHARPNESS)
# The libraries make these results from a new image, which has none of the old one's `info`.
_LOSE_INFO = (Opcode.BRIGHTNESS, Opcode.CONTRAST, Opcode.HUE, Opcode.GRAY)
_SOMETIMES = {
    "RandomGrayscale": (Opcode.GRAY, ""),
    "RandomInvert": (Opcode.INVERT, ""),
    "RandomAutocontrast": (Opcode.AUTOCONTRAST, ""),
    "RandomEqualize": (Opcode.EQUALIZE, ""),
    "RandomPosterize": (Opcode.POSTERIZE, "bits"),
    "RandomSolarize": (Opcode.SOLARIZE, "threshold"),
    "RandomAdjustSharpness": (Opcode.SHARPNESS, "sharpness_factor"),
}
# The arguments that must be in the range that the built-ins take.
_CHECKED = (
    *("bits", "threshold", "sharpness_factor", "kernel_size", "sigma"),
    *("brightness", "contrast", "saturation", "hue"),
)
_TIMM_KEYWORDS = {"fillcolor", "resample"}
_MOST_REMEMBERED = 256

_has_built_in: dict[str, bool] = {}
_spaces: dict[Any, _Space] = {}


def recolorer(name: str, step: Any) -> Recolorer | None:
    """Return the function that imitates a step, or None if the step must run as it is."""
    own = vars(step)
    if arguments := [own[each] for each in _CHECKED if each in own]:
        key = f"{name}{arguments}"
        if (is_taken := _has_built_in.get(key)) is None:
            if len(_has_built_in) >= _MOST_REMEMBERED:
                _has_built_in.clear()
            is_taken = _has_built_in[key] = _is_taken(step)
        if not is_taken:
            return None
    return _RECOLORERS.get(name)


def _is_taken(step: Any) -> bool:
    try:
        known_steps.built_in(step)
    except NoBuiltIn:
        return False
    return True


def _changed(image: LazyImage, opcode: Opcode, amount: float = 0) -> LazyImage:
    whole = {Opcode.HUE: amount * 255, Opcode.SOLARIZE: min(math.ceil(amount), 256)}
    ints = [int(whole.get(opcode, amount))] if opcode not in _FACTORS else []
    return image.with_instruction(opcode, ints, [amount], keeps_info=opcode not in _LOSE_INFO)


def _sometimes(opcode: Opcode, argument: str, step: Any, image: LazyImage) -> LazyImage:
    drawn = sys.modules["torch"].rand(1)
    # Comparing the tensor rounds `p` to its precision, which these steps do and the others don't.
    drawn = drawn if known_steps.is_v2(step) or opcode is Opcode.GRAY else drawn.item()
    if not drawn < step.p:
        return image
    return _changed(image, opcode, getattr(step, argument) if argument else 0)


def _grayscale(step: Any, image: LazyImage) -> Any:
    return _changed(image, Opcode.GRAY) if step.num_output_channels == 3 else step(image)


def _color_jitter(step: Any, image: LazyImage) -> LazyImage:
    order, *factors = step.get_params(step.brightness, step.contrast, step.saturation, step.hue)
    for number in order.tolist():
        if factors[number] is not None:
            image = _changed(image, _JITTERS[number], factors[number])
    return image


def _gaussian_blur(step: Any, image: LazyImage) -> Any:
    radii = [side // 2 for side in step.kernel_size]
    if len(radii) != 2 or radii[0] >= image.width or radii[1] >= image.height:
        return step(image)  # It raises torchvision's error.
    sigma = step.get_params(step.sigma[0], step.sigma[1])
    return image.with_instruction(Opcode.GAUSSIAN_BLUR, radii, [sigma], keeps_info=False)


def _below(count: int) -> int:
    return int(sys.modules["torch"].randint(count, ()))


def _space(step: Any, bins: int, image: LazyImage) -> _Space:
    """Return each operation's magnitudes, from the step's own table."""
    table, (width, height) = getattr(step, "_AUGMENTATION_SPACE", {}), image.size
    key = type(step), bins, width, height, *table.items()
    if (space := _spaces.get(key)) is None:
        if table:
            made = {x: (make(bins, height, width), signed) for x, (make, signed) in table.items()}
        else:
            is_trivial = known_steps.name_of(step) == "TrivialAugmentWide"
            made = step._augmentation_space(bins, *[] if is_trivial else [(height, width)])
        if len(_spaces) >= _MOST_REMEMBERED:
            _spaces.clear()
        space = _spaces[key] = {
            name: (values.tolist() if getattr(values, "ndim", 0) else None, signed)
            for name, (values, signed) in made.items()
        }
    return space


def _signed(step: Any, magnitude: float, is_signed: bool) -> float:
    if not is_signed:
        return magnitude
    is_negated = (
        sys.modules["torch"].rand(()).item() <= 0.5 if known_steps.is_v2(step) else _below(2)
    )
    return -magnitude if is_negated else magnitude


def _operate(step: Any, image: LazyImage, name: str, magnitude: float) -> Any:
    opcode, is_v2 = _OPERATIONS.get(name.lower()), known_steps.is_v2(step)
    if opcode in _FACTORS:
        magnitude += 1
    elif opcode is Opcode.SOLARIZE and is_v2:
        magnitude *= 255
    if opcode is not None:
        return _changed(image, opcode, magnitude)
    if is_v2:
        apply, fill = step._apply_image_or_video_transform, step._fill
    else:
        apply, fill = sys.modules[type(step).__module__]._apply_op, step.fill
    return as_lazy(apply(image, name, magnitude, interpolation=step.interpolation, fill=fill))


def _rand_augment(step: Any, image: LazyImage) -> LazyImage:
    space = list(_space(step, step.num_magnitude_bins, image).items())
    for _ in range(step.num_ops):
        name, (values, is_signed) = space[_below(len(space))]
        magnitude = _signed(step, values[step.magnitude], is_signed) if values else 0.0
        image = _operate(step, image, name, magnitude)
    return image


def _trivial_augment(step: Any, image: LazyImage) -> Any:
    space = list(_space(step, step.num_magnitude_bins, image).items())
    name, (values, is_signed) = space[_below(len(space))]
    magnitude = _signed(step, values[_below(len(values))], is_signed) if values else 0.0
    return _operate(step, image, name, magnitude)


def _auto_augment(step: Any, image: LazyImage) -> LazyImage:
    space = _space(step, 10, image)
    if known_steps.is_v2(step):
        for name, chance, level in step._policies[_below(len(step._policies))]:
            if sys.modules["torch"].rand(()) <= chance:
                values, is_signed = space[name]
                magnitude = _signed(step, values[level], is_signed) if values else 0.0
                image = _operate(step, image, name, magnitude)
        return image
    chosen, drawn, signs = step.get_params(len(step.policies))
    for number, (name, chance, level) in enumerate(step.policies[chosen]):
        if drawn[number] <= chance:
            values, is_signed = space[name]
            magnitude = values[level] if values and level is not None else 0.0
            is_negated = is_signed and not signs[number]
            image = _operate(step, image, name, -magnitude if is_negated else magnitude)
    return image


def _timm_operation(step: Any, image: LazyImage) -> Any:
    """timm's own code draws the magnitude, and then calls our function in place of its own."""
    function = step.aug_fn
    name = function.__name__ if known_steps.is_timms_own(function) else ""

    def apply(image: LazyImage, *amounts: Any, **keywords: Any) -> Any:
        opcode, amount = _OPERATIONS.get(name), amounts[0] if amounts else 0
        if name == "desaturate":
            opcode, amount = Opcode.SATURATION, min(1.0, max(0.0, 1.0 - amount))
        elif name == "gaussian_blur_rand":
            opcode, amount = Opcode.BOX_BLUR, random.uniform(0.1, 2.0 * amount)
        elif opcode is None or amount < 0 or len(amounts) > 1 or keywords.keys() - _TIMM_KEYWORDS:
            return function(image, *amounts, **keywords)
        elif opcode is Opcode.POSTERIZE and amount >= 8:
            return image
        return _changed(image, opcode, amount)

    return type(step).__call__(types.SimpleNamespace(**{**vars(step), "aug_fn": apply}), image)


_RECOLORERS: dict[str, Recolorer] = {
    **{name: functools.partial(_sometimes, *each) for name, each in _SOMETIMES.items()},
    "Grayscale": _grayscale,
    "ColorJitter": _color_jitter,
    "GaussianBlur": _gaussian_blur,
    "RandAugment": _rand_augment,
    "TrivialAugmentWide": _trivial_augment,
    "AutoAugment": _auto_augment,
    "timm.AugmentOp": _timm_operation,
}
