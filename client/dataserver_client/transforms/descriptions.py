"""The base class of transforms, the basic transforms, and their form as plain data."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar

from dataserver_client.common.checks import check_int, choice
from dataserver_client.errors import UsageError, unknown_name

MAX_SIDE = 65_535
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
_RANDOM_FILTERS = ("bilinear", "bicubic")


@dataclass(frozen=True)
class Transform:
    """Describes a transform. It checks its arguments, and travels to the daemon as plain data.

    The daemon runs it with the op in `dataserver.ops` that names its class. A class whose name
    starts with an underscore cannot be named by a client.
    """

    _by_name: ClassVar[dict[str, type["Transform"]]] = {}

    def __init_subclass__(cls) -> None:
        if not cls.__name__.startswith("_"):
            Transform._by_name[cls.__name__] = cls

    @property
    def _code(self) -> Any:
        """The user's function that it calls, if any."""
        return None

    @property
    def _nested(self) -> Sequence[Sequence["Transform"]]:
        """The lists of transforms that it holds."""
        return ()

    @property
    def _runs_python(self) -> bool:
        """Whether it brings code of its own, which a standalone daemon takes from no client."""
        return bool(self._code) or any(x._runs_python for each in self._nested for x in each)

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        """Return the least height and width of the result, if the input has at least `before`."""
        return 1, 1

    def _arguments(self, code: bool) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _title(self, argument: str) -> str:
        return f"{type(self).__name__}'s {argument}"

    def _sides(self, argument: str, counts: Sequence[int], least: int = 1) -> tuple[int, ...]:
        value = getattr(self, argument)
        sides = tuple(value) if is_sequence(value) else (value,)
        if len(sides) not in counts:
            allowed = " or ".join(map(str, counts))
            raise UsageError(f"{self._title(argument)} takes {allowed} numbers, not {value!r}")
        return tuple(check_int(self._title(argument), side, least, MAX_SIDE) for side in sides)

    def _size(self) -> tuple[int, int]:
        sides = self._sides("size", (1, 2))
        return sides[0], sides[-1]

    def _plain(self, argument: str) -> Any:
        value = getattr(self, argument)
        return value.tolist() if hasattr(value, "tolist") else value

    def _flag(self, argument: str) -> bool:
        return bool(choice(self._title(argument), self._plain(argument), (False, True)))

    def _numbers(self, argument: str) -> tuple[float, ...]:
        value = self._plain(argument)
        items = tuple(value) if is_sequence(value) else (value,)
        if not items or not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in items):
            raise UsageError(f"{self._title(argument)} must be finite numbers, not {value!r}")
        return tuple(map(float, items))

    def _number(self, argument: str, least: float = 0, most: float = math.inf) -> float:
        numbers = self._numbers(argument)
        if len(numbers) != 1 or not least <= numbers[0] <= most:
            bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
            given = getattr(self, argument)
            raise UsageError(f"{self._title(argument)} must be a number {bounds}, not {given!r}")
        return numbers[0]

    def _span(self, argument: str) -> tuple[float, ...]:
        span = self._numbers(argument)
        if len(span) != 2 or not 0 <= span[0] <= span[1] or not span[1]:
            raise UsageError(f"{self._title(argument)} must be (least, most), not {span}")
        return span

    def _interpolation(self, value: object) -> str:
        plain = getattr(value, "value", value)  # torchvision's and Pillow's enumerations
        name = _PILLOW_FILTERS.get(plain, plain) if isinstance(plain, int) else plain
        if isinstance(name, int) and name > 5:  # Pillow has no such filter, so this is a width.
            kind = type(self).__name__
            raise UsageError(f"{kind} takes two sides as one pair: {kind}((height, width))")
        return choice(self._title("interpolation"), name, tuple(_PILLOW_FILTERS.values()))

    def _interpolations(self, value: Any) -> str | tuple[str, ...]:
        """Return one filter, or several to draw from for each record. "random" means timm's two."""
        several = _RANDOM_FILTERS if value == "random" else value
        if not is_sequence(several) or not several:
            return self._interpolation(value)
        return tuple(map(self._interpolation, several))

    def _padding_mode(self) -> str:
        return choice(self._title("padding_mode"), self._plain("padding_mode"), _PADDING_MODES)

    def _set_fills(self) -> None:
        if isinstance(self._plain("fill"), Mapping):
            raise UsageError(f"{self._title('fill')} cannot be a dict. For masks, use mask_fill")
        fill = (0.0,) if self._plain("fill") is None else self._numbers("fill")
        self._set(fill=fill, mask_fill=self._numbers("mask_fill")[0])


@dataclass(frozen=True)
class _SameSize(Transform):
    """A transform whose result has the size of its input."""

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        return before


@dataclass(frozen=True)
class _Sometimes(_SameSize):
    p: float = 0.5

    def __post_init__(self) -> None:
        self._set(p=self._number("p", 0, 1))


@dataclass(frozen=True)
class Resize(Transform):
    """Resizes an image to `size`.

    `size` is (height, width), or one number for the shorter side. `max_size` then limits the longer
    side. The result is always antialiased.
    """

    size: int | Sequence[int]
    interpolation: Any = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True  # always, as torchvision does for Pillow images

    def __post_init__(self) -> None:
        sides = self._sides("size", (1, 2))
        if self.max_size is not None:
            if len(sides) == 2:
                raise UsageError("Resize's max_size needs a size of one number")
            self._set(max_size=check_int("Resize's max_size", self.max_size, sides[0] + 1))
        self._set(
            size=sides[0] if len(sides) == 1 else sides,
            interpolation=self._interpolation(self.interpolation),
            antialias=True,
        )

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        return (1, 1) if self.max_size else self._size()


@dataclass(frozen=True)
class _Crop(Transform):
    size: int | Sequence[int]

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        return self._size()


@dataclass(frozen=True)
class CenterCrop(_Crop):
    """Cuts the middle out of an image. An image that is too small is padded evenly."""

    fill: float | Sequence[float] = 0
    padding_mode: str = "constant"
    mask_fill: float = 0

    def __post_init__(self) -> None:
        self._set(size=self._size(), padding_mode=self._padding_mode())
        self._set_fills()

    def _arguments(self, code: bool) -> dict[str, Any]:
        # Saved states and older daemons know the size alone.
        pads_with_zeros = self.fill in (0, (0,)) and not self.mask_fill
        if pads_with_zeros and self.padding_mode == "constant":
            return {"size": self.size}
        return super()._arguments(code)


@dataclass(frozen=True)
class RandomCrop(_Crop):
    """Cuts out a crop of `size` at a random place.

    The image first gets `padding`, which is one number, (sides, top and bottom), or (left, top,
    right, bottom). Images are padded with `fill`, and masks with `mask_fill`.
    """

    padding: int | Sequence[int] | None = None
    pad_if_needed: bool = False
    fill: float | Sequence[float] = 0
    padding_mode: str = "constant"
    mask_fill: float = 0  # masks have their own, such as 255 for "ignore"

    def __post_init__(self) -> None:
        padding = (0,) if self.padding is None else self._sides("padding", (1, 2, 4), least=0)
        self._set(
            size=self._size(),
            padding=padding * (4 // len(padding)),
            pad_if_needed=bool(self.pad_if_needed),
            padding_mode=self._padding_mode(),
        )
        self._set_fills()


@dataclass(frozen=True)
class RandomResizedCrop(_Crop):
    """Cuts out a random crop, and resizes it to `size`.

    `scale` bounds the crop's share of the image's area, and `ratio` its width over its height.
    """

    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Any = "bilinear"
    antialias: bool | None = True  # always, as torchvision does for Pillow images

    def __post_init__(self) -> None:
        self._set(
            size=self._size(),
            scale=self._span("scale"),
            ratio=self._span("ratio"),
            interpolation=self._interpolations(self.interpolation),
            antialias=True,
        )
        if not self.ratio[0]:
            raise UsageError("RandomResizedCrop's ratio must be above 0")


class RandomHorizontalFlip(_Sometimes):
    """Mirrors an image left to right, with probability `p`."""


class RandomVerticalFlip(_Sometimes):
    """Mirrors an image top to bottom, with probability `p`."""


@dataclass(frozen=True)
class Normalize(_SameSize):
    """Gives (x - mean) / std for each channel, where uint8 is first divided by 255.

    `dtype` is "float32", "float16" or "bfloat16". With `device`, the GPU runs this transform.
    """

    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    inplace: bool = False  # as in torchvision; it makes no difference here
    dtype: Any = "float32"

    def __post_init__(self) -> None:
        name = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
        self._set(
            mean=self._numbers("mean"),
            std=self._numbers("std"),
            inplace=False,
            dtype=choice("Normalize's dtype", name, ("float32", "float16", "bfloat16")),
        )
        if 0 in self._numbers("std"):
            raise UsageError("Normalize's std must not be 0")


@dataclass(frozen=True)
class Python(Transform):
    """Calls your function `fn` in the workers.

    `input` says what it gets: each image as "pil", "numpy" or "tensor", or the whole record as
    "sample". `fn` is copied as it is now. In a config file it is "module:name".
    """

    fn: Any
    input: str = "pil"

    def __post_init__(self) -> None:
        from dataserver_client.protocol.serialization import parser
        from dataserver_client.usercode.pickles import Code, code_of

        choice("Python's input", self.input, ("pil", "numpy", "tensor", "sample"))
        described = isinstance(self.fn, dict) and "pickled" in self.fn
        self._set(fn=code_of("Python's fn", parser(Code)(self.fn) if described else self.fn))

    @property
    def _code(self) -> Any:
        return self.fn

    def _arguments(self, code: bool) -> dict[str, Any]:
        if not (code and self.fn.pickled):
            return {"fn": self.fn.label, "input": self.input}
        fn = {name: getattr(self.fn, name) for name in ("label", "pickled", "search", "folder")}
        return {"fn": {**fn, "search": list(self.fn.search)}, "input": self.input}


def to_dict(transform: Transform, code: bool = True) -> dict[str, Any]:
    """Return the transform as plain data, in the form that config files and the protocol use.

    Without `code`, a callable is only named. That is the same in every process, as a fingerprint
    must be, but `from_dict` cannot rebuild it, and it does not tell two lambdas apart.
    """
    arguments = transform._arguments(code)
    return {"name": type(transform).__name__, **arguments}


def from_dict(description: object) -> Transform:
    """The inverse of `to_dict`. It runs no code. A name alone stands for no arguments."""
    if isinstance(description, Transform):
        return description
    if isinstance(description, str):
        description = {"name": description}
    if not isinstance(description, Mapping) or not isinstance(description.get("name"), str):
        raise UsageError(
            f"{description!r} is not a transform. Use one from dataserver_client.transforms, "
            'or in a config file a table such as { name = "Resize", size = 256 }'
        )
    arguments = dict(description)
    name = arguments.pop("name")
    if name not in Transform._by_name:
        raise UsageError(unknown_name("transform", name, Transform._by_name))
    kind = Transform._by_name[name]
    known = {field.name: field for field in fields(kind)}
    for argument in arguments.keys() - known:
        raise UsageError(unknown_name(f"{name} argument", argument, known))
    for argument, field in known.items():
        if field.default is MISSING and argument not in arguments:
            raise UsageError(f"{name} needs the argument {argument!r}")
    try:
        return kind(**arguments)
    except RecursionError:
        raise UsageError("the transforms are nested too deeply") from None
    except UsageError:
        raise
    except (ArithmeticError, TypeError, ValueError) as error:  # such as an array for a name
        raise UsageError(f"{name} cannot take these arguments: {error}") from None


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
