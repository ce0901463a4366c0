"""The table of torchvision's and timm's transforms, called steps here, and of their built-ins.

`Loader`, the drop-in's daemon route and `accelerate` all read it. Classes are known by name, so
nothing here imports torch.
"""

import dataclasses
import enum
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from dataserver_client import transforms as T
from dataserver_client.errors import UsageError
from dataserver_client.usercode import patches
from dataserver_client.usercode.pickles import label_of
from dataserver_client.usercode.provenance import ALIASED, with_source

FLIPS = ("RandomHorizontalFlip", "RandomVerticalFlip")
COLORS = (
    *("ColorJitter", "Grayscale", "RandomGrayscale", "GaussianBlur", "RandomAdjustSharpness"),
    *("RandomSolarize", "RandomPosterize", "RandomAutocontrast", "RandomEqualize", "RandomInvert"),
)
POLICIES = ("RandAugment", "TrivialAugmentWide", "AutoAugment")
CHANGE_NOTHING = ("ToPureTensor", "Identity")
TO_BYTES = ("ToImage", "PILToTensor", "timm.MaybePILToTensor")
TO_IMAGE_NOTE = (
    "it follows ToImage, and gives the pixels that torchvision gives for a PIL image, which differ "
    "a little from those for a tensor"
)
# This is the type of a step's input. "image" is the uint8 tensor that ToImage made, and "bytes" is
# any other uint8 tensor.
Holds: TypeAlias = Literal["pil", "image", "bytes", "floats"]

_EXACT_ON_BYTES = (*FLIPS, "CenterCrop", "RandomCrop", "Pad", "RandomInvert", "RandomPosterize")


class Role(enum.Enum):
    MOVES = enum.auto()  # it moves the pixels of a PIL image
    RECOLORS = enum.auto()  # it changes their values, and may move them too
    CONTAINS = enum.auto()  # it calls the steps that it holds
    CONVERTS = enum.auto()  # it turns a PIL image into a tensor
    BY_LEVEL = enum.auto()  # each result depends only on one value and its channel
    ERASES = enum.auto()


class NoBuiltIn(Exception):
    """Says why no built-in gives the pixels of a step."""


class KnownStep(NamedTuple):
    role: Role
    build: Callable[[Any], T.Transform] | None = None


def name_of(step: object) -> str:
    """Return a name such as "Resize", or "" for a subclass, which may do anything."""
    kind = type(step)
    module, name = kind.__module__, kind.__name__
    if getattr(sys.modules.get(module), name, None) is not kind:
        return ""
    if module.startswith("timm.data."):
        return f"timm.{name}"
    if (module, name) == ("torch.nn.modules.container", "Sequential"):
        return name
    return name if module.startswith("torchvision.transforms.") else ""


def role_of(step: object) -> Role | None:
    known = _TABLE.get(name_of(step))
    return known.role if known else None


def is_v2(step: object) -> bool:
    return type(step).__module__.startswith("torchvision.transforms.v2")


def members_of(container: Any) -> Sequence[Any]:
    return list(container) if name_of(container) == "Sequential" else container.transforms


def unwrapped(step: Any) -> Any:
    """Return the original transform, if `step` is a result of `accelerate`."""
    while type(step).__module__ == "dataserver.inprocess.compose":
        step = step.__wrapped__
    return step


def is_timms_own(function: Any) -> bool:
    home = sys.modules.get("timm.data.auto_augment")
    return getattr(home, getattr(function, "__name__", ""), None) is function


def leaves(step: Any) -> Iterator[Any]:
    """The steps in any of torchvision's containers, or else the step itself."""
    step = unwrapped(step)
    if role_of(step) is Role.CONTAINS and not name_of(step).startswith("timm."):
        for member in members_of(step):
            yield from leaves(member)
    else:
        yield step


def source_name(step: object) -> str:
    name = name_of(step)
    return name if name.startswith("timm.") else f"{'v2' if is_v2(step) else 'v1'}.{name}"


def require_unpatched(step: Any) -> None:
    try:
        patches.require_unpatched_object(step)
    except patches.NeedsPython:
        raise NoBuiltIn(f"{label_of(step)} has been patched or hooked") from None


def translated(step: Any, holds: Holds) -> list[T.Transform]:
    """Return the built-ins for a step that does not convert the image, or raise NoBuiltIn."""
    step = unwrapped(step)
    name, role, label = name_of(step), role_of(step), label_of(step)
    if role is None:
        raise NoBuiltIn(f"{label} has no built-in counterpart")
    require_unpatched(step)
    if name == "Identity":
        return []
    if role is Role.CONTAINS and not name.startswith("timm."):
        return _with_members(step, holds)
    if role in (Role.CONVERTS, Role.BY_LEVEL):
        raise NoBuiltIn(f"{label} has no built-in counterpart at this place in the list")
    if role is Role.ERASES:
        if holds != "floats" and not (is_v2(step) or (name, holds) == ("RandomErasing", "bytes")):
            raise NoBuiltIn(f"{label} does not follow a conversion to floats")
    elif (
        holds != "pil" and name not in FLIPS and not (holds == "image" and is_alike_on_bytes(step))
    ):
        raise NoBuiltIn(f"{label} follows the conversion to a tensor")
    aliased = () if getattr(step, "antialias", True) else (ALIASED,)
    return [with_source(built_in(step), source_name(step), *aliased)]


def _with_members(step: Any, holds: Holds) -> list[T.Transform]:
    name, members = name_of(step), members_of(step)
    if type(members) not in (list, tuple) and type(members).__name__ != "ModuleList":
        raise NoBuiltIn(f"{name} does not hold a plain list")
    branches = [translated(member, holds) for member in members]
    joined = [transform for branch in branches for transform in branch]
    try:
        if name == "RandomApply":
            return [T.RandomApply(joined, step.p)]
        if name == "RandomChoice":
            return [T.RandomChoice(branches, step.p)]
    except UsageError as error:
        raise NoBuiltIn(f"{name} has arguments that no built-in takes: {error}") from None
    if name == "RandomOrder":
        raise NoBuiltIn(f"{name} has no built-in counterpart")
    return joined


def differs_on_bytes(step: Any) -> bool:
    """Whether its pixels for a PIL image may differ from those for ToImage's tensor."""
    return any(
        role_of(each) in (Role.MOVES, Role.RECOLORS) and name_of(each) not in _EXACT_ON_BYTES
        for each in leaves(step)
    )


def built_in(step: Any) -> T.Transform:
    """Return the built-in that does to an RGB PIL image what this step does, or raise NoBuiltIn."""
    known = _TABLE.get(name_of(step))
    if known is None or known.build is None:
        raise NoBuiltIn(f"{label_of(step)} has no built-in counterpart")
    try:
        return known.build(step)
    except (
        UsageError,
        patches.NeedsPython,
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
    ) as error:
        raise NoBuiltIn(f"{label_of(step)} has arguments that no built-in takes: {error}") from None


def keeps_bytes(step: Any) -> bool:
    """Whether it leaves a tensor of uint8 as it is."""
    name = name_of(step)
    return name in CHANGE_NOTHING or (name == "ToDtype" and str(step.dtype) == "torch.uint8")


def is_alike_on_bytes(step: Any) -> bool:
    """Whether a step does to ToImage's uint8 tensor about what it does to a PIL image."""
    if not is_v2(step) or role_of(step) not in (Role.MOVES, Role.RECOLORS):
        return False
    if hasattr(step, "antialias"):  # torch's "nearest" takes other pixels than Pillow's
        kernel = getattr(step.interpolation, "value", step.interpolation)
        return step.antialias is True and kernel in ("bilinear", "bicubic", 2, 3)
    has_one_fill = list(getattr(step, "_fill", ["others"])) == ["others"]
    return has_one_fill and not getattr(step, "expand", False)


def _same_arguments(name: str) -> Callable[..., T.Transform]:
    """Builds the built-in of this name from the step's attributes of the same names."""

    def build(step: Any, **given: Any) -> T.Transform:
        kind = T.Transform._by_name[name]
        own = vars(step)
        arguments = {x.name: own[x.name] for x in dataclasses.fields(kind) if x.name in own}
        if "fill" in arguments:
            arguments["fill"] = _fill(step)
        if "_log_ratio" in own:
            _check_ratio(step)
        return kind(**(arguments | given))

    return build


def _fill(step: Any) -> Any:
    fill = step.fill
    if hasattr(step, "_fill"):  # v2 reads only this form of it.
        if list(step._fill) != ["others"]:
            raise ValueError("its fill is a dict")
        fill = step._fill["others"]
    return 0 if fill is None else fill


def _check_ratio(step: Any) -> None:
    """v2 draws from a copy that it made of `ratio`, so an edit reaches only half of its code."""
    torch = sys.modules["torch"]
    if not torch.equal(step._log_ratio, torch.log(torch.tensor(step.ratio))):
        raise ValueError("its ratio has been changed since it was made")


def _random_crop(step: Any) -> T.Transform:
    padding = step.padding
    if padding is not None and is_v2(step):
        left, right, top, bottom = padding
        padding = (left, top, right, bottom)
    if step.pad_if_needed and step.padding_mode not in ("constant", "edge"):
        raise ValueError(
            "with pad_if_needed, only the constant and edge padding modes are supported"
        )
    return _same_arguments("RandomCrop")(step, padding=padding)


def _posterize(step: Any) -> T.Transform:
    if not step.bits:
        raise ValueError("releases of Pillow differ on whether they take bits=0")
    return _same_arguments("RandomPosterize")(step)


def _auto_augment(step: Any) -> T.Transform:
    if (step._policies if is_v2(step) else step.policies) != step._get_policies(step.policy):
        raise ValueError("its policy has been changed since it was made")
    return _same_arguments("AutoAugment")(step)


def mixer(step: Any) -> T.Transform | None:
    """The built-in for v2's MixUp or CutMix, or for a choice of them. It works on a batch."""
    name = name_of(step)
    if not all(name_of(each) in ("MixUp", "CutMix") for each in leaves(step)):
        return None
    require_unpatched(step)
    if name in ("RandomApply", "RandomChoice"):
        members = list(map(mixer, step.transforms))
        return getattr(T, name)(members, step.p) if members and None not in members else None
    if name not in ("MixUp", "CutMix"):
        return None
    is_default = getattr(step._labels_getter, "__name__", "") == "_find_labels_default_heuristic"
    getter = "default" if is_default else step._labels_getter
    transform: T.Transform = getattr(T, name)(step.alpha, step.num_classes, getter)
    return transform


def _timm_resize(step: Any) -> T.Transform:
    if step.random_scale_prob > 0 or step.random_aspect_prob > 0:
        raise ValueError("it has a random scale or aspect ratio")
    return _same_arguments("ResizeKeepRatio")(step)


def _timm_erasing(step: Any) -> T.Transform:
    least, most = map(math.exp, step.log_aspect_ratio)
    mode = "pixel" if step.per_pixel else "rand" if step.rand_color else "const"
    if step.device != "cpu":
        raise ValueError(f"its device is {step.device!r}, not 'cpu'")
    return _same_arguments("TimmRandomErasing")(step, min_aspect=least, max_aspect=most, mode=mode)


def _timm_rand_augment(step: Any) -> T.Transform:
    weights = None if step.choice_weights is None else list(step.choice_weights)
    ops = list(map(_timm_operation, step.ops))
    return T.TimmRandAugment(ops, step.num_layers, weights, **_timm_settings(step.ops))


def _timm_auto_augment(step: Any) -> T.Transform:
    policy = [list(map(_timm_operation, each)) for each in step.policy]
    return T.TimmAutoAugment(policy, **_timm_settings([op for each in step.policy for op in each]))


def _timm_operation(op: Any) -> tuple[str, float, float]:
    if name_of(op) != "timm.AugmentOp":
        raise ValueError(f"it holds a {label_of(op)}")
    patches.require_unpatched_object(op)
    home = sys.modules[type(op).__module__]
    functions = op.aug_fn, op.level_fn
    is_listed = functions == (home.NAME_TO_OP[op.name], home.LEVEL_TO_ARG[op.name])
    if not is_listed or not all(is_timms_own(getattr(x, "func", x)) for x in functions if x):
        raise ValueError(f"its {op.name} is not timm's own")
    if op.kwargs.keys() != {"fillcolor", "resample"} or not isinstance(
        op.kwargs["fillcolor"], tuple
    ):
        raise ValueError(f"its {op.name} has the arguments {op.kwargs}")
    return op.name, op.prob, op.magnitude


def _timm_settings(ops: Sequence[Any]) -> dict[str, Any]:
    first, *others = (
        {
            "magnitude_std": max(op.magnitude_std, 0),
            "magnitude_max": op.magnitude_max,
            "interpolation": op.kwargs["resample"],
            "fill": op.kwargs["fillcolor"],
            **{x: op.hparams[x] for x in ("translate_const", "translate_pct") if x in op.hparams},
        }
        for op in ops
    )
    if any(other != first for other in others):
        raise ValueError("its operations have different settings")
    return first


def _alike(role: Role, *names: str) -> dict[str, KnownStep]:
    return {name: KnownStep(role, _same_arguments(name)) for name in names}


def _only(role: Role, *names: str) -> dict[str, KnownStep]:
    return dict.fromkeys(names, KnownStep(role))


_TABLE = {
    **_alike(Role.MOVES, *FLIPS, "Resize", "RandomResizedCrop", "CenterCrop", "Pad"),
    **_alike(Role.MOVES, "RandomRotation", "RandomAffine", "RandomShortestSize", "ScaleJitter"),
    "RandomCrop": KnownStep(Role.MOVES, _random_crop),
    **_alike(Role.RECOLORS, *COLORS, "RandAugment", "TrivialAugmentWide"),
    "RandomPosterize": KnownStep(Role.RECOLORS, _posterize),
    "AutoAugment": KnownStep(Role.RECOLORS, _auto_augment),
    **_alike(Role.ERASES, "RandomErasing"),
    **_only(Role.CONTAINS, "Compose", "Sequential", "RandomApply", "RandomChoice", "RandomOrder"),
    **_only(Role.CONVERTS, "ToTensor", "PILToTensor", "ToImage"),
    **_only(Role.BY_LEVEL, "Normalize", "ToDtype", "ConvertImageDtype", *CHANGE_NOTHING),
    "timm.RandomResizedCropAndInterpolation": KnownStep(
        Role.MOVES, _same_arguments("RandomResizedCrop")
    ),
    "timm.ResizeKeepRatio": KnownStep(Role.MOVES, _timm_resize),
    "timm.CenterCropOrPad": KnownStep(Role.MOVES, _same_arguments("CenterCrop")),
    "timm.TrimBorder": KnownStep(Role.MOVES, lambda step: T.Pad(-step.border_size)),
    **_only(Role.MOVES, "timm.RandomCropOrPad"),
    "timm.RandAugment": KnownStep(Role.CONTAINS, _timm_rand_augment),
    "timm.AutoAugment": KnownStep(Role.CONTAINS, _timm_auto_augment),
    **_only(Role.RECOLORS, "timm.AugmentOp"),
    "timm.RandomErasing": KnownStep(Role.ERASES, _timm_erasing),
    **_only(Role.CONVERTS, "timm.MaybeToTensor", "timm.MaybePILToTensor", "timm.ToTensor"),
}
