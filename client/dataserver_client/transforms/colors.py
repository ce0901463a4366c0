"""The transforms that change an image's colours or sharpness, and move nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dataserver_client.common.checks import check_int
from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import _SameSize, _Sometimes, is_sequence

_WIDEST_KERNEL = 1023  # The kernels keep half of its weights in an array of fixed size.
_LARGEST_FACTOR = 1e6


@dataclass(frozen=True)
class ColorJitter(_SameSize):
    """Changes brightness, contrast, saturation and hue by random amounts.

    Each argument is (least, most), or one number that says how far to go either way.
    """

    brightness: float | Sequence[float] | None = 0
    contrast: float | Sequence[float] | None = 0
    saturation: float | Sequence[float] | None = 0
    hue: float | Sequence[float] | None = 0

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation"):
            self._set(**{name: self._range(name, 1, 0, _LARGEST_FACTOR)})
        self._set(hue=self._range("hue", 0, -0.5, 0.5))

    def _range(self, argument: str, center: float, least: float, most: float) -> Any:
        """None if the argument changes nothing."""
        value = getattr(self, argument)
        if value is None:
            return None
        span = self._numbers(argument)
        if not is_sequence(value) and len(span) == 1:
            reach = self._number(argument, 0, most)
            span = (max(center - reach, least), center + reach)
        if len(span) != 2 or not least <= span[0] <= span[1] <= most:
            raise UsageError(
                f"{self._title(argument)} must be one number, or (least, most) within "
                f"{least:g} to {most:g}, not {value!r}"
            )
        return None if span == (center, center) else span


@dataclass(frozen=True)
class Grayscale(_SameSize):
    """Converts an image to grey, with one channel or three equal ones."""

    num_output_channels: int = 1

    def __post_init__(self) -> None:
        title = self._title("num_output_channels")
        self._set(num_output_channels=check_int(title, self.num_output_channels, 1))
        if self.num_output_channels not in (1, 3):
            raise UsageError(f"{title} must be 1 or 3, not {self.num_output_channels}")


@dataclass(frozen=True)
class RandomGrayscale(_SameSize):
    """Makes an image grey with probability `p`. It keeps its number of channels."""

    p: float = 0.1

    def __post_init__(self) -> None:
        self._set(p=self._number("p", 0, 1))


@dataclass(frozen=True)
class GaussianBlur(_SameSize):
    """Blurs an image.

    `kernel_size` is one odd number or (width, height). `sigma` is one number, or the (least, most)
    between which it is drawn.
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        sides, sigma = self._sides("kernel_size", (1, 2)), self._numbers("sigma")
        if any(side % 2 == 0 or side > _WIDEST_KERNEL for side in sides):
            raise UsageError(
                f"GaussianBlur's kernel_size must be odd and at most {_WIDEST_KERNEL}, "
                f"not {self.kernel_size!r}"
            )
        if len(sigma) > 2 or not 0 < sigma[0] <= sigma[-1]:
            raise UsageError(
                f"GaussianBlur's sigma must be above 0, as one number or (least, most), "
                f"not {self.sigma!r}"
            )
        self._set(kernel_size=(sides[0], sides[-1]), sigma=(sigma[0], sigma[-1]))


@dataclass(frozen=True)
class RandomSolarize(_SameSize):
    """Inverts the pixel values from `threshold` up to 255, with probability `p`."""

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        self._set(threshold=self._number("threshold"), p=self._number("p", 0, 1))


@dataclass(frozen=True)
class RandomPosterize(_SameSize):
    """Keeps only the highest `bits` of each pixel value, with probability `p`."""

    bits: int
    p: float = 0.5

    def __post_init__(self) -> None:
        self._set(bits=check_int(self._title("bits"), self.bits, 0, 8), p=self._number("p", 0, 1))


@dataclass(frozen=True)
class RandomAdjustSharpness(_SameSize):
    """Sharpens an image with probability `p`. A factor of 1 changes nothing, and 0 blurs."""

    sharpness_factor: float
    p: float = 0.5

    def __post_init__(self) -> None:
        factor = self._number("sharpness_factor", 0, _LARGEST_FACTOR)
        self._set(sharpness_factor=factor, p=self._number("p", 0, 1))


class RandomAutocontrast(_Sometimes):
    """Stretches each channel to the full range of pixel values, with probability `p`."""


class RandomEqualize(_Sometimes):
    """Equalises each channel's histogram, with probability `p`."""


class RandomInvert(_Sometimes):
    """Inverts an image's pixel values, with probability `p`."""
