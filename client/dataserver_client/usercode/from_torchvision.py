"""Turns what a Loader is given as transforms, such as a torchvision Compose, into our own.

torchvision's classes are known by name, so nothing here imports torch.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from dataserver_client.common.checks import byte_text
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import MAX_REQUEST_BYTES
from dataserver_client.transforms import descriptions as T
from dataserver_client.usercode.pickles import label_of, pickle_code
from dataserver_client.usercode.provenance import ALIASED, every_transform, source_of, with_source

_SEPARATOR = " > "
_MAX_CODE_BYTES = MAX_REQUEST_BYTES * 9 // 10
FLIPS = ("RandomHorizontalFlip", "RandomVerticalFlip")
# These give back the type and dtype that they were given.
_TYPE_KEEPING = {
    *FLIPS,
    *("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "Pad", "RandomErasing"),
    *("RandomRotation", "RandomAffine", "RandomPerspective", "ElasticTransform"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"),
    *("ColorJitter", "Grayscale", "RandomGrayscale", "GaussianBlur", "RandomInvert"),
    *("RandomPosterize", "RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomEqualize", "RandomPhotometricDistort", "RandomChannelPermutation", "JPEG", "RGB"),
}
_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")


def transform_list(transforms: Any) -> tuple[T.Transform, ...]:
    """Accepts transforms, their dicts, callables, and any list or Compose of those."""
    steps = list(flattened(transforms))
    translation = _Translation(any(map(_known_name, steps)))
    for number, step in enumerate(steps):
        translation.add(step, steps[number + 1 :] if callable(step) else ())
    found = translation.finished()
    # The daemon's socket would silently drop a larger request.
    size = sum(len(each._code.pickled) for each in every_transform(found) if each._code)
    if size > _MAX_CODE_BYTES:
        raise UsageError(
            f"the Python transforms hold {byte_text(size)}, and the limit is "
            f"{byte_text(_MAX_CODE_BYTES)}. Have them load their data on first use"
        )
    return found


def routes(transforms: Any) -> list[dict[str, Any]]:
    """Each step's name, and whether it runs as "built-in" or as "python"."""
    found: list[dict[str, Any]] = []
    for transform in transform_list(transforms):
        route = "python" if transform._runs_python else "built-in"
        if transform._code:
            names = transform._code.label.split(_SEPARATOR)
            found += [{"name": name, "route": route} for name in names]
        else:
            found.append({"name": type(transform).__name__, "route": route})
        if transform._nested:
            found[-1]["views"] = [routes(view) for view in transform._nested]
    return found


class NoBuiltIn(Exception):
    """Says why no built-in transform gives the pixels of a torchvision step."""


def geometric_transform(
    step: Any, least: tuple[int, int], fill_of: Callable[[Any], Any] = lambda step: step.fill
) -> T.Transform:
    """The built-in that equals a torchvision crop, resize or flip of a PIL image.

    The image is at least `least` high and wide. Raises NoBuiltIn if there is no such transform.
    """
    name = _known_name(step)
    try:
        if name in FLIPS:
            return T.from_dict({"name": name, "p": step.p})
        if name == "Resize":
            return T.Resize(step.size, step.interpolation, step.max_size)
        if name == "RandomResizedCrop":
            return T.RandomResizedCrop(step.size, step.scale, step.ratio, step.interpolation)
        if name == "RandomCrop":
            padding, mode = step.padding, step.padding_mode
            if padding is not None and _is_v2(step):
                left, right, top, bottom = padding
                padding = (left, top, right, bottom)
            if step.pad_if_needed and mode not in ("constant", "edge"):
                raise ValueError("pad_if_needed would reflect what has been reflected already")
            return T.RandomCrop(step.size, padding, step.pad_if_needed, fill_of(step), mode)
        if name == "CenterCrop":
            crop = T.CenterCrop(step.size)
            height, width = crop._size()
            if height > least[0] or width > least[1]:
                raise NoBuiltIn("CenterCrop may have to pad; put a Resize before it")
            return crop
    except (UsageError, AttributeError, TypeError, ValueError) as error:
        raise NoBuiltIn(f"{name} has arguments that only torchvision takes: {error}") from None
    raise NoBuiltIn(f"step {name} has no built-in counterpart")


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
    """Translates steps in order. It tracks the image's type, which decides what a step does."""

    def __init__(self, is_torchvision: bool) -> None:
        self._python_source = ("Compose",) if is_torchvision else ()
        self._done: list[T.Transform] = []
        self._waiting: list[Any] = []  # neighbouring steps that will run as one T.Python
        self._input = "pil"  # what the first of those is given
        self._holds: Literal["pil", "bytes", "floats", "unknown"] = "pil"
        self._least = (1, 1)  # the height and width that an image has for certain

    def add(self, step: Any, later: Sequence[Any]) -> None:
        if not callable(step):
            self._add_ours(T.from_dict(step))
        elif isinstance(step, type) and _is_transform_class(step):
            raise UsageError(f"{step.__name__} is a class. Write {step.__name__}(...)")
        elif is_albumentations(step):
            self._add_ours(T.Python(step, "sample"))
        elif not self._add_known(step):
            self._add_python(step, later)

    def finished(self) -> tuple[T.Transform, ...]:
        self._flush()
        return tuple(self._done)

    def _flush(self) -> None:
        if steps := self._waiting:
            code = pickle_code(FunctionChain(steps), _SEPARATOR.join(map(label_of, steps)))
            self._done.append(with_source(T.Python(code, self._input), *self._python_source))
            self._waiting = []

    def _add_ours(self, transform: T.Transform) -> None:
        self._flush()
        if isinstance(transform, T.Normalize):
            if self._done and _only_scales(self._done[-1]):
                scaling = source_of(self._done.pop())  # Normalize divides by 255 itself
                if own := source_of(transform):
                    transform = with_source(dataclasses.replace(transform), *scaling, *own)
            self._holds = "floats"
        elif self._holds == "unknown":
            self._holds = "pil"
        self._done.append(transform)
        self._least = transform._least_size(self._least)

    def _add_known(self, step: Any) -> bool:
        name, holds = _known_name(step), self._holds
        if holds == "unknown":
            return False
        if name in ("ToImage", "PILToTensor") and holds == "pil":
            self._flush()
            self._holds = "bytes"
        elif (name == "ToTensor" and holds == "pil") or (holds == "bytes" and _scales(step)):
            self._add_ours(with_source(T.Normalize(), _source_name(step)))
        elif holds == "floats" and _scales(step):
            self._note_conversion(step)
        elif name in ("Identity", "ToPureTensor"):
            pass
        elif transform := self._built_in(name, step):
            aliased = () if getattr(step, "antialias", True) else (ALIASED,)
            self._add_ours(with_source(transform, _source_name(step), *aliased))
        else:
            return False
        return True

    def _note_conversion(self, step: Any) -> None:
        """Converting floats again changes nothing that began as uint8, so it adds no transform."""
        last = max(n for n, each in enumerate(self._done) if isinstance(each, T.Normalize))
        if source_of(self._done[last]):
            self._done[last] = with_source(self._done[last], _source_name(step))

    def _built_in(self, name: str, step: Any) -> T.Transform | None:
        try:
            if name == "Normalize" and self._holds == "floats":
                return T.Normalize(step.mean, step.std)
            if name in FLIPS or self._holds == "pil":  # torch resizes and pads tensors differently.
                return geometric_transform(step, self._least)
        except (UsageError, AttributeError, NoBuiltIn):
            pass
        return None

    def _add_python(self, step: Any, later: Sequence[Any]) -> None:
        if not self._waiting:
            self._input = "pil" if self._holds == "pil" else "tensor"
        self._waiting.append(step)
        self._least = (1, 1)
        if _keeps_type(step):
            return
        following = next((other for other in later if not _keeps_type(other)), None)
        if _known_name(following) == "ToTensor" and not _is_v2(following):
            self._holds = "pil"  # ToTensor takes only that or an array, which is as good.
        elif _known_name(step) == "ToImage" and self._holds == "unknown":
            self._holds = "bytes"
        else:
            self._holds = "unknown"


def _only_scales(transform: T.Transform) -> bool:
    source = source_of(transform) if isinstance(transform, T.Normalize) else ()
    return bool(source) and not any(name.endswith(".Normalize") for name in source)


def _source_name(step: object) -> str:
    return f"{'v2' if _is_v2(step) else 'v1'}.{_known_name(step)}"


def flattened(step: Any) -> Iterator[Any]:
    if _known_name(step) == "Compose":
        step = step.transforms
    elif (type(step).__module__, type(step).__name__) == (
        "torch.nn.modules.container",
        "Sequential",
    ):
        step = list(step)
    if (
        isinstance(step, Iterable)
        and not isinstance(step, str | bytes | Mapping)
        and not callable(step)
    ):
        for member in step:
            yield from flattened(member)
    else:
        yield step


def _known_name(step: object) -> str:
    """The name of torchvision's own class. It is empty for a subclass, which may do anything."""
    kind = type(step)
    return kind.__name__ if kind.__module__.startswith("torchvision.transforms.") else ""


def _is_transform_class(kind: type) -> bool:
    libraries = ("torchvision.transforms.", "albumentations.")
    return issubclass(kind, T.Transform) or kind.__module__.startswith(libraries)


def _is_v2(step: object) -> bool:
    return type(step).__module__.startswith("torchvision.transforms.v2")


def _keeps_type(step: Any) -> bool:
    name = _known_name(step)
    return all(map(_keeps_type, step.transforms)) if name in _CONTAINERS else name in _TYPE_KEEPING


def _scales(step: Any) -> bool:
    name = _known_name(step)
    converts = name == "ConvertImageDtype" or (name == "ToDtype" and step.scale)
    return bool(converts) and str(step.dtype) == "torch.float32"
