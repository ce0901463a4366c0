"""What a Python step does to a record's geometry, and what it must be given.

torchvision's classes are known by name, so nothing here imports torch.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from dataserver.usercode.traits import ARRAY, TENSOR

_PACKAGE = "torchvision.transforms."
_CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}
# These move pixels, and even in v2 take no mask, box or keypoint.
_IMAGES_ONLY = {
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix", "FiveCrop", "TenCrop"),
}
# These move images of different sizes in the same way.
_ANY_SIZE = {"RandomHorizontalFlip", "RandomVerticalFlip", "Resize"}
_MOVING = {
    *_IMAGES_ONLY,
    *_ANY_SIZE,
    *("CenterCrop", "RandomCrop", "RandomResizedCrop", "RandomIoUCrop", "Pad", "RandomZoomOut"),
    *("RandomRotation", "RandomAffine", "RandomPerspective", "ElasticTransform"),
    *("ScaleJitter", "RandomShortestSize", "RandomResize"),
}
_FOR_PIL = {"ToTensor", "PILToTensor", "Lambda"}
_FOR_TENSORS = {"ToPILImage", "Normalize", "ConvertImageDtype", "ToDtype"}


def _bases(step: object) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__ if kind.__module__.startswith(_PACKAGE)}


def _is_own(step: object) -> bool:
    return type(step).__module__.startswith(_PACKAGE)


def is_v2(step: object) -> bool:
    return any(kind.__module__.startswith(f"{_PACKAGE}v2") for kind in type(step).__mro__)


def _members(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        if _bases(step) & _CONTAINERS:
            yield from _members(step.transforms)
        elif _is_sequential(step):
            yield from _members(list(step))
        else:
            yield step


def _is_sequential(step: object) -> bool:
    return type(step).__name__ == "Sequential" and type(step).__module__.startswith("torch.")


def takes_sample(step: Any) -> bool:
    """Whether it is a v2 step, or written for v2's Compose as `forward(image, target)` is."""
    return any(is_v2(member) or needs_several(member) for member in _members([step]))


def needs_several(step: Any) -> bool:
    try:
        parameters = inspect.signature(getattr(step, "forward", step)).parameters.values()
    except (TypeError, ValueError):
        return False
    return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters) > 1


def moving(steps: Sequence[Any]) -> list[Any]:
    """The steps that are known to move pixels."""
    return [step for step in _members(steps) if _bases(step) & _MOVING]


def moves_only_images(step: Any) -> bool:
    return not is_v2(step) or bool(_bases(step) & _IMAGES_ONLY)


def needs_one_size(step: Any) -> bool:
    turns_on_centre = "RandomRotation" in _bases(step) and step.center is None and not step.expand
    return not (turns_on_centre or _bases(step) & _ANY_SIZE)


def opaque(steps: Sequence[Any]) -> list[Any]:
    """The steps that are a user's own, and so may do anything."""
    return [step for step in _members(steps) if not _is_own(step) or "Lambda" in _bases(step)]


def converts(step: Any) -> bool:
    return bool(_bases(step) & {"ToImage", "ToPILImage", "ToTensor"})


def forms_taken(steps: Sequence[Any]) -> tuple[str, ...]:
    """Return the forms of image that these steps take as they are, without a PIL image."""
    members = list(_members(steps))
    first = _bases(members[0]) if members else set()
    if "ToPILImage" in first:
        return ARRAY, TENSOR
    for step in members:
        if _bases(step) & _FOR_TENSORS:
            break
        if not _is_own(step) or _bases(step) & _FOR_PIL:
            return ()
    return (TENSOR,)
