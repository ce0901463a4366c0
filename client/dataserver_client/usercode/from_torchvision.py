"""Translates a Loader's transforms, such as a torchvision Compose, into built-in transforms.

torchvision's classes are known by name, so nothing here imports torch.
"""

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from dataserver_client import transforms as T
from dataserver_client.common.checks import byte_text
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import MAX_REQUEST_BYTES
from dataserver_client.transforms.to_uint8 import ToUint8
from dataserver_client.usercode import patches
from dataserver_client.usercode.known_steps import (
    CHANGE_NOTHING,
    FLIPS,
    TO_BYTES,
    TO_IMAGE_NOTE,
    Holds,
    NoBuiltIn,
    differs_on_bytes,
    is_v2,
    keeps_bytes,
    members_of,
    mixer,
    name_of,
    require_unpatched,
    role_of,
    source_name,
    translated,
    unwrapped,
)
from dataserver_client.usercode.pickles import label_of, pickle_code
from dataserver_client.usercode.provenance import every_transform, source_of, with_source
from dataserver_client.usercode.slow_routes import FOLLOWS_PYTHON

_SEPARATOR = " > "
_MAX_CODE_BYTES = MAX_REQUEST_BYTES * 9 // 10
# These transforms return the type and dtype that they were given.
_TYPE_KEEPING = {
    *FLIPS,
    *("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "Pad", "RandomErasing"),
    *("RandomRotation", "RandomAffine", "RandomPerspective", "ElasticTransform"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"),
    *("ColorJitter", "Grayscale", "RandomGrayscale", "GaussianBlur", "RandomInvert"),
    *("RandomPosterize", "RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomEqualize", "RandomPhotometricDistort", "RandomChannelPermutation", "JPEG", "RGB"),
    *("RandomShortestSize", "ScaleJitter", "timm.RandomResizedCropAndInterpolation"),
    *("timm.ResizeKeepRatio", "timm.CenterCropOrPad", "timm.RandomCropOrPad", "timm.TrimBorder"),
    *("timm.RandAugment", "timm.AutoAugment", "timm.AugMixAugment", "timm.RandomErasing"),
}
_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
_TO_FLOATS = ("ToTensor", "timm.MaybeToTensor")
FIRST_DRAWING = (*FLIPS, "RandomCrop", "RandomResizedCrop", "Views")
# These attributes of a transform are only for `routes`, and do not reach the daemon.
_REASONS, _NOTE = "_reasons", "_note"


def transform_list(transforms: Any) -> tuple[T.Transform, ...]:
    """Return our transforms for any list or Compose of transforms, their dicts and callables."""
    steps = list(flattened(transforms))
    translation = _Translation(any(map(name_of, steps)))
    for number, step in enumerate(steps):
        translation.add(step, steps[number + 1 :] if callable(step) else ())
    found = translation.finished()
    # The daemon's socket would silently drop a larger request.
    size = sum(len(each._code.pickled) for each in every_transform(found) if each._code)
    if size > _MAX_CODE_BYTES:
        raise UsageError(
            f"the Python transforms take {byte_text(size)} when pickled, and the limit is "
            f"{byte_text(_MAX_CODE_BYTES)}. Make them load their data on first use"
        )
    return found


def routes(transforms: Any) -> list[dict[str, Any]]:
    """List each transform's name, its route ("built-in" or "python"), and any reason or note."""
    found: list[dict[str, Any]] = []
    for transform in transform_list(transforms):
        route = "python" if transform._runs_python else "built-in"
        if transform._code:
            names, reasons = (
                transform._code.label.split(_SEPARATOR),
                getattr(transform, _REASONS, {}),
            )
            found += [{"name": name, "route": route, **reasons.get(name, {})} for name in names]
        elif isinstance(transform, T.RandomApply) and transform.p == 1:
            found += routes(transform.transforms)
        else:
            found.append({"name": type(transform).__name__, "route": route})
            if transform._nested:
                key = "views" if isinstance(transform, T.Views) else "branches"
                found[-1][key] = [routes(each) for each in transform._nested]
            if hasattr(transform, _NOTE):
                found[-1]["note"] = getattr(transform, _NOTE)
    return found


def image_routes(transforms: Sequence[T.Transform]) -> list[dict[str, Any]]:
    """List the routes of the transforms of images, and not of functions of a whole sample."""
    leaves = every_transform(transforms)
    return routes([x for x in leaves if getattr(x, "input", "") != "sample"])


def is_albumentations(step: object) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(step).__mro__)


@dataclasses.dataclass(frozen=True)
class FunctionChain:
    """Calls its steps one after another, as a Compose does."""

    steps: Sequence[Any]

    def __call__(self, value: Any) -> Any:
        for step in self.steps:
            value = step(value)
        return value


class _Translation:
    """Translates steps in order. It tracks the image's type, which decides what a step does.

    A transform's place in the list seeds its random draws, and saved states replay those. The first
    release ran most steps as Python, and gave neighbouring Python steps a single place. To keep the
    later built-ins in their places, such neighbours are wrapped in a RandomApply of probability 1,
    but only if one of those later built-ins is random.
    """

    def __init__(self, is_torchvision: bool) -> None:
        self._python_source = ("Compose",) if is_torchvision else ()
        self._places: list[list[T.Transform]] = []
        self._is_open = False  # The last place holds steps that used to run as Python.
        self._last_drawing = -1  # This is the last place of a random built-in of the first release.
        # The first release ran all of torchvision's steps from here on as Python.
        self._was_python = False
        self._waiting: list[Any] = []  # neighbouring steps that will run as one T.Python
        self._reasons: dict[str, dict[str, str]] = {}
        self._input = "pil"  # This is the input of the first waiting step.
        self._holds: Holds | Literal["unknown"] = "pil"
        self._least = (1, 1)  # An image has at least this height and width.

    def add(self, step: Any, later: Sequence[Any]) -> None:
        if not callable(step):
            self._add_ours(T.from_dict(step))
        elif isinstance(step, type) and _is_transform_class(step):
            raise UsageError(f"{step.__name__} is a class. Write {step.__name__}(...)")
        elif is_albumentations(step):
            self._add_ours(T.Python(step, "sample"))
        else:
            try:
                if mixing := mixer(step):
                    self._add_ours(mixing)
                else:
                    self._add_known(step)
            except NoBuiltIn as reason:
                self._add_python(step, later, str(reason))

    def finished(self) -> tuple[T.Transform, ...]:
        self._flush()
        found: list[T.Transform] = []
        for number, place in enumerate(self._places):
            is_held = len(place) != 1 and number < self._last_drawing
            found += [T.RandomApply(place, 1)] if is_held else place
        return tuple(found)

    def _flush(self) -> None:
        if steps := self._waiting:
            code = pickle_code(FunctionChain(steps), _SEPARATOR.join(map(label_of, steps)))
            python = with_source(T.Python(code, self._input), *self._python_source)
            python._set(**{_REASONS: self._reasons})
            self._waiting, self._reasons = [], {}
            self._share_place([python])

    def _share_place(self, transforms: list[T.Transform]) -> None:
        if not self._is_open:
            self._places.append([])
        self._places[-1] += transforms
        self._is_open, self._least = True, (1, 1)

    def _add_ours(self, transform: T.Transform) -> None:
        self._flush()
        if isinstance(transform, T.Normalize):
            if self._places and not self._is_open and _only_scales(self._places[-1][0]):
                scaling = source_of(self._places.pop()[0])  # Normalize divides by 255 itself
                if own := source_of(transform):
                    transform = with_source(dataclasses.replace(transform), *scaling, *own)
            self._holds = "floats"
        elif self._holds == "unknown":
            self._holds = "pil"
        if type(transform).__name__ in FIRST_DRAWING and not self._was_python:
            self._last_drawing = len(self._places)
        self._places.append([transform])
        self._is_open, self._least = False, transform._least_size(self._least)

    def _add_known(self, step: Any) -> None:
        """Raise NoBuiltIn if the step must run as Python."""
        name, holds = name_of(step), self._holds
        if holds == "unknown":
            raise NoBuiltIn(f"{label_of(step)} {FOLLOWS_PYTHON}")
        if name:
            require_unpatched(step)
        if name in TO_BYTES and holds == "pil":
            self._flush()
            self._holds, self._is_open = "image" if name == "ToImage" else "bytes", False
        elif name in _TO_FLOATS and holds == "pil":
            self._add_ours(
                with_source(T.Normalize(), source_name(step).replace("timm.Maybe", "v1."))
            )
        elif holds in ("image", "bytes") and _scales(step):
            self._add_ours(with_source(T.Normalize(), source_name(step)))
        elif holds == "floats" and _scales(step):
            self._note_conversion(step)
        elif holds == "floats" and name == "Normalize":
            self._add_ours(with_source(_normalize(step), source_name(step)))
        elif holds in ("image", "bytes") and name == "ToDtype" and keeps_bytes(step):
            self._flush()
            self._share_place([with_source(ToUint8(step.scale), source_name(step))])
            self._was_python = True
        elif name not in CHANGE_NOTHING:
            self._add_translated(step, holds)

    def _add_translated(self, step: Any, holds: Holds) -> None:
        name, transforms = name_of(step), translated(step, holds)
        if name in FLIPS or (holds == "pil" and self._was_built_in(name, transforms)):
            self._add_ours(transforms[0])
            return
        try:
            patches.require_unpatched_steps()
        except patches.NeedsPython as reason:
            raise NoBuiltIn(str(reason)) from None
        if holds == "image" and differs_on_bytes(step):
            for transform in every_transform(transforms):
                transform._set(**{_NOTE: TO_IMAGE_NOTE})
        self._flush()
        self._share_place(transforms)

    def _was_built_in(self, name: str, transforms: list[T.Transform]) -> bool:
        if name == "CenterCrop":  # In the first release it could not pad.
            return all(map(operator.le, transforms[0]._size(), self._least))
        return name in ("Resize", "RandomResizedCrop", "RandomCrop")

    def _note_conversion(self, step: Any) -> None:
        """Converting floats again changes nothing that began as uint8, so it adds no transform."""
        last = [place for place in self._places if place and isinstance(place[0], T.Normalize)][-1]
        if source_of(last[0]):
            last[0] = with_source(last[0], source_name(step))

    def _add_python(self, step: Any, later: Sequence[Any], reason: str) -> None:
        if not self._waiting:
            self._input = "pil" if self._holds == "pil" else "tensor"
        self._waiting.append(step)
        if role_of(step):
            self._reasons[label_of(step)] = {"reason": reason}
        elif is_v2(step) and (name := label_of(step)) == T.SanitizeBoundingBoxes.__name__:
            self._reasons[name] = {"reason": f"only dataserver's own {name} is built in"}
        self._least = (1, 1)
        if _keeps_type(step):
            return
        following = next((other for other in later if not _keeps_type(other)), None)
        if name_of(following) == "ToTensor" and not is_v2(following):
            self._holds = "pil"  # ToTensor takes only a PIL image or an array.
        elif name_of(step) == "ToImage" and self._holds == "unknown":
            self._holds = "bytes"
        else:
            self._holds = "unknown"


def _normalize(step: Any) -> T.Normalize:
    try:
        return T.Normalize(step.mean, step.std)
    except UsageError as error:
        raise NoBuiltIn(str(error)) from None


def _only_scales(transform: T.Transform) -> bool:
    source = source_of(transform) if isinstance(transform, T.Normalize) else ()
    return bool(source) and not any(name.endswith(".Normalize") for name in source)


def flattened(step: Any) -> Iterator[Any]:
    step = unwrapped(step)
    if name_of(step) in ("Compose", "Sequential"):
        step = members_of(step)
    if (
        isinstance(step, Iterable)
        and not isinstance(step, str | bytes | Mapping)
        and not callable(step)
    ):
        for member in step:
            yield from flattened(member)
    else:
        yield step


def _is_transform_class(kind: type) -> bool:
    libraries = ("torchvision.transforms.", "albumentations.")
    return issubclass(kind, T.Transform) or kind.__module__.startswith(libraries)


def _keeps_type(step: Any) -> bool:
    name = name_of(step)
    return all(map(_keeps_type, step.transforms)) if name in _CONTAINERS else name in _TYPE_KEEPING


def _scales(step: Any) -> bool:
    name = name_of(step)
    converts = name == "ConvertImageDtype" or (name == "ToDtype" and step.scale)
    return bool(converts) and str(step.dtype) == "torch.float32"
