"""The transforms that pad, rotate, or resize while keeping an image's proportions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dataserver_client.common.checks import check_int
from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import MAX_SIDE, Transform, is_sequence

_RIGHT_ANGLE = 90
_LARGEST = 1e9  # This limits angles, scales and coordinates, so that every matrix is finite.


@dataclass(frozen=True)
class Pad(Transform):
    """Adds a border to an image.

    `padding` is one number, (sides, top and bottom), or (left, top, right, bottom). A negative
    number cuts that many pixels off.
    """

    padding: int | Sequence[int]
    fill: float | Sequence[float] = 0
    padding_mode: str = "constant"
    mask_fill: float = 0

    def __post_init__(self) -> None:
        padding = self._sides("padding", (1, 2, 4), least=-MAX_SIDE)
        self._set(padding=padding * (4 // len(padding)), padding_mode=self._padding_mode())
        self._set_fills()


@dataclass(frozen=True)
class Letterbox(Transform):
    """Resizes an image to just fit in (height, width), and pads the rest."""

    size: int | Sequence[int]
    fill: float | Sequence[float] = 0
    interpolation: Any = "bilinear"
    center: bool = True  # or else the image lies at the top left
    scale_up: bool = True  # whether a smaller image is enlarged
    mask_fill: float = 0

    def __post_init__(self) -> None:
        self._set(
            size=self._size(),
            interpolation=self._interpolation(self.interpolation),
            center=self._flag("center"),
            scale_up=self._flag("scale_up"),
        )
        self._set_fills()

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        return self._size()


@dataclass(frozen=True)
class ResizeKeepRatio(Transform):
    """Resizes an image to just cover (height, width), or with longest=1 to just fit in it."""

    size: int | Sequence[int]
    longest: float = 0.0
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        self._set(
            size=self._size(),
            longest=self._number("longest", 0, 1),
            interpolation=self._interpolations(self.interpolation),
        )


@dataclass(frozen=True)
class RandomShortestSize(Transform):
    """Resizes the shorter side to one of `min_size`, as far as `max_size` lets the longer grow."""

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Any = "bilinear"
    antialias: bool | None = True  # always, as torchvision does for Pillow images

    def __post_init__(self) -> None:
        sides = self._plain("min_size")
        sides = sides if is_sequence(sides) else [sides]
        if not sides:
            raise UsageError(f"{self._title('min_size')} needs at least one number")
        if self.max_size is not None:
            self._set(max_size=check_int(self._title("max_size"), self.max_size, 1))
        self._set(
            min_size=tuple(check_int(self._title("min_size"), x, 1, MAX_SIDE) for x in sides),
            interpolation=self._interpolation(self.interpolation),
            antialias=True,
        )


@dataclass(frozen=True)
class ScaleJitter(Transform):
    """Resizes an image to fit in `target_size` times a factor drawn from `scale_range`.

    As in torchvision, the first number of `target_size` bounds the width.
    """

    target_size: int | Sequence[int]
    scale_range: Sequence[float] = (0.1, 2.0)
    interpolation: Any = "bilinear"
    antialias: bool | None = True  # always, as torchvision does for Pillow images

    def __post_init__(self) -> None:
        sides = self._sides("target_size", (1, 2))
        self._set(
            target_size=(sides[0], sides[-1]),
            scale_range=self._span("scale_range"),
            interpolation=self._interpolation(self.interpolation),
            antialias=True,
        )


@dataclass(frozen=True)
class _Rotation(Transform):
    degrees: float | Sequence[float]

    def _numbers(self, argument: str) -> tuple[float, ...]:
        numbers = super()._numbers(argument)
        if "fill" not in argument and max(map(abs, numbers)) > _LARGEST:
            raise UsageError(f"{self._title(argument)} must be within {_LARGEST:g} of 0")
        return numbers

    def _angles(self, argument: str, counts: Sequence[int]) -> tuple[float, ...]:
        """One number stands for the range from its negative to itself."""
        angles = self._numbers(argument)
        if not is_sequence(self._plain(argument)):
            angles = -angles[0], angles[0]
        if len(angles) not in counts or any(map(float.__gt__, angles[::2], angles[1::2])):
            raise UsageError(
                f"{self._title(argument)} must be a number of at least 0, or (least, most), not "
                f"{getattr(self, argument)!r}"
            )
        return angles

    def _pair(self, argument: str) -> tuple[float, ...] | None:
        if getattr(self, argument) is None:
            return None
        pair = self._numbers(argument)
        if len(pair) != 2:
            raise UsageError(f"{self._title(argument)} takes two numbers, (x, y), not {pair}")
        return pair

    def _set_shared(self, interpolation: Any) -> None:
        self._set(
            degrees=self._angles("degrees", (2,)),
            interpolation=self._interpolation(interpolation),
            center=self._pair("center"),
        )
        self._set_fills()


@dataclass(frozen=True)
class RandomRotation(_Rotation):
    """Rotates anticlockwise by an angle drawn from `degrees`. `expand` keeps the corners."""

    interpolation: Any = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: float | Sequence[float] = 0
    mask_fill: float = 0

    def __post_init__(self) -> None:
        self._set_shared(self.interpolation)
        self._set(expand=self._flag("expand"))

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        return (1, 1) if self.expand else before


@dataclass(frozen=True)
class RandomAffine(_Rotation):
    """Rotates clockwise, shifts by up to `translate` times each side, scales and shears."""

    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None  # in degrees: along x, and then perhaps along y
    interpolation: Any = "nearest"
    fill: float | Sequence[float] = 0
    center: Sequence[float] | None = None
    mask_fill: float = 0

    def __post_init__(self) -> None:
        self._set_shared(self.interpolation)
        translate = self._pair("translate")
        scale = None if self.scale is None else self._span("scale")
        shear = None if self.shear is None else self._angles("shear", (2, 4))
        if translate and not all(0 <= share <= 1 for share in translate):
            raise UsageError(f"RandomAffine's translate must be from 0 to 1, not {translate}")
        if scale and scale[0] < 1 / _LARGEST:
            raise UsageError(f"RandomAffine's scale must be at least {1 / _LARGEST:g}")
        if shear and any(x == y and x % 180 == _RIGHT_ANGLE for x, y in (shear[:2], shear[-2:])):
            raise UsageError("RandomAffine cannot shear by a right angle, which leaves no image")
        self._set(translate=translate, scale=scale, shear=shear)

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        return before
