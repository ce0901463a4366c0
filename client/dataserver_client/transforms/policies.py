"""The transforms that draw which of many operations to apply: torchvision's and timm's."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dataserver_client.common.checks import check_int, choice
from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import _SameSize, is_sequence

_MOST_OPS = 64
_MOST_BINS = 1024
_MOST_FILLS = 24  # An instruction has room for this many.
_LARGEST_MAGNITUDE = 1000

TIMM_OPERATIONS = (
    *("AutoContrast", "Equalize", "Invert", "Desaturate", "GaussianBlur", "GaussianBlurRand"),
    *("Posterize", "PosterizeIncreasing", "PosterizeOriginal"),
    *("Solarize", "SolarizeIncreasing", "SolarizeAdd"),
    *("Color", "ColorIncreasing", "Contrast", "ContrastIncreasing"),
    *("Brightness", "BrightnessIncreasing", "Sharpness", "SharpnessIncreasing"),
    *("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY", "TranslateXRel", "TranslateYRel"),
)


@dataclass(frozen=True)
class _Policy(_SameSize):
    def _levels(self, argument: str) -> tuple[int, ...]:
        """A colour as Pillow reads it: whole numbers, clipped to 0 to 255."""
        values = (0,) if getattr(self, argument) is None else self._numbers(argument)
        if len(values) > _MOST_FILLS:
            raise UsageError(f"{self._title(argument)} takes at most {_MOST_FILLS} numbers")
        levels = tuple(min(max(int(value), 0), 255) for value in values)
        return levels[:1] if len(set(levels)) == 1 else levels

    def _filter(self, value: object) -> str:
        plain = getattr(value, "value", value)
        if isinstance(plain, int) and plain > 5:  # Pillow has no such filter.
            choice(self._title("interpolation"), plain, ("nearest", "bilinear", "bicubic"))
        return self._interpolation(value)

    def _whole(self, argument: str, least: int, most: int) -> int:
        return check_int(self._title(argument), getattr(self, argument), least, most)


@dataclass(frozen=True)
class RandAugment(_Policy):
    """Applies `num_ops` random operations, each with the strength `magnitude`."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        bins = self._whole("num_magnitude_bins", 2, _MOST_BINS)
        self._set(
            num_ops=self._whole("num_ops", 0, _MOST_OPS),
            magnitude=self._whole("magnitude", 0, bins - 1),
            num_magnitude_bins=bins,
            interpolation=self._filter(self.interpolation),
            fill=self._levels("fill"),
        )


@dataclass(frozen=True)
class TrivialAugmentWide(_Policy):
    """Applies one random operation with a random strength."""

    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        self._set(
            num_magnitude_bins=self._whole("num_magnitude_bins", 2, _MOST_BINS),
            interpolation=self._filter(self.interpolation),
            fill=self._levels("fill"),
        )


@dataclass(frozen=True)
class AutoAugment(_Policy):
    """Applies a random pair of operations from a learnt policy.

    `policy` is "imagenet", "cifar10" or "svhn", or one of torchvision's AutoAugmentPolicy.
    """

    policy: Any = "imagenet"
    interpolation: Any = "nearest"
    fill: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        name = getattr(self.policy, "value", self.policy)
        self._set(
            policy=choice(self._title("policy"), name, ("imagenet", "cifar10", "svhn")),
            interpolation=self._filter(self.interpolation),
            fill=self._levels("fill"),
        )


@dataclass(frozen=True, kw_only=True)
class _TimmPolicy(_Policy):
    """Each operation is (name, probability, magnitude). The keywords are timm's `hparams`."""

    magnitude_std: float = 0.0  # With infinity, magnitudes are uniform from 0 up.
    magnitude_max: float | None = None
    interpolation: Any = ("bilinear", "bicubic")  # one filter, or several to draw from
    fill: float | Sequence[float] | None = 128
    translate_const: float = 250
    translate_pct: float = 0.45

    def __post_init__(self) -> None:
        filters = self.interpolation if is_sequence(self.interpolation) else [self.interpolation]
        self._set(magnitude_max=self.magnitude_max or 10)
        uniform = self.magnitude_std == math.inf
        self._set(
            magnitude_std=math.inf if uniform else self._number("magnitude_std"),
            magnitude_max=self._number("magnitude_max", 0, _LARGEST_MAGNITUDE),
            interpolation=tuple(map(self._filter, filters or [None])),
            fill=self._levels("fill"),
            translate_const=self._number("translate_const", 0, 1e6),
            translate_pct=self._number("translate_pct", 0, 1e3),
        )

    def _operations(self, argument: str, given: Any) -> tuple[tuple[str, float, float], ...]:
        def is_valid(op: Any) -> bool:
            return (
                is_sequence(op)
                and len(op) == 3
                and all(isinstance(x, numbers.Real) and 0 <= float(x) < math.inf for x in op[1:])
            )

        title = self._title(argument)
        if not is_sequence(given) or not 1 <= len(given) <= _MOST_OPS:
            raise UsageError(f"{title} takes from 1 to {_MOST_OPS} operations, not {given!r}")
        for op in given:
            if not is_valid(op):
                raise UsageError(f"{title} takes (name, probability, magnitude), not {op!r}")
        return tuple(
            (choice(title, name, TIMM_OPERATIONS), float(chance), float(magnitude))
            for name, chance, magnitude in given
        )


@dataclass(frozen=True)
class TimmRandAugment(_TimmPolicy):
    """Applies timm's RandAugment. With `choice_weights`, no image gets an operation twice."""

    ops: Sequence[Sequence[Any]]
    num_layers: int = 2
    choice_weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            ops=self._operations("ops", self.ops),
            num_layers=self._whole("num_layers", 0, _MOST_OPS),
        )
        if self.choice_weights is None:
            return
        weights = self._numbers("choice_weights")
        enough = sum(weight > 0 for weight in weights) >= self.num_layers
        if len(weights) != len(self.ops) or min(weights) < 0 or not enough:
            raise UsageError(
                "TimmRandAugment's choice_weights needs one weight for each operation, none below "
                "0, and at least num_layers of them above 0"
            )
        self._set(choice_weights=weights)


@dataclass(frozen=True)
class TimmAutoAugment(_TimmPolicy):
    """Applies timm's AutoAugment. Each image gets one of the lists of operations in `policy`."""

    policy: Sequence[Sequence[Sequence[Any]]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_sequence(self.policy) or not self.policy:
            raise UsageError("TimmAutoAugment's policy must be a list of lists of operations")
        self._set(policy=tuple(self._operations("policy", each) for each in self.policy))
