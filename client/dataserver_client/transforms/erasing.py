"""The transforms that overwrite random rectangles."""

from collections.abc import Sequence
from dataclasses import dataclass

from dataserver_client.common.checks import check_int, choice
from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import _SameSize

_MOST_VALUES = 6  # An instruction has room for this many.
_MOST_RECTANGLES = 64
_ASPECTS = (1e-6, 1e6)


@dataclass(frozen=True)
class RandomErasing(_SameSize):
    """Overwrites a random rectangle of an image, with probability `p`.

    `value` is one number, one for each channel, or "random" for normal noise.
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | str | None = 0
    inplace: bool = False  # as in torchvision; it makes no difference here

    def __post_init__(self) -> None:
        scale, ratio = self._span("scale"), self._span("ratio")
        if scale[1] > 1:
            raise UsageError(f"RandomErasing's scale must be within 0 to 1, not {scale}")
        if not _ASPECTS[0] <= ratio[0] <= ratio[1] <= _ASPECTS[1]:
            raise UsageError(f"RandomErasing's ratio must be within {_ASPECTS}, not {ratio}")
        if self.value is None or isinstance(self.value, str):  # v2 keeps "random" as None.
            given = "random" if self.value is None else self.value
            self._set(value=choice(self._title("value"), given, ("random",)))
        elif len(values := self._numbers("value")) <= _MOST_VALUES:
            self._set(value=values)
        else:
            raise UsageError(f"RandomErasing's value takes at most {_MOST_VALUES} numbers")
        self._set(p=self._number("p", 0, 1), scale=scale, ratio=ratio, inplace=False)


@dataclass(frozen=True)
class TimmRandomErasing(_SameSize):
    """Overwrites random rectangles as timm's RandomErasing does.

    `mode` is "const" for zeros, "rand" for one random colour, or "pixel" for noise.
    """

    probability: float = 0.5
    min_area: float = 0.02
    max_area: float = 1 / 3
    min_aspect: float = 0.3
    max_aspect: float | None = None
    mode: str = "const"
    min_count: int = 1
    max_count: int | None = None

    def __post_init__(self) -> None:
        area, aspect = self._number("min_area", 0, 1), self._number("min_aspect", *_ASPECTS)
        count = check_int(self._title("min_count"), self.min_count, 0, _MOST_RECTANGLES)
        self._set(max_aspect=self.max_aspect or 1 / aspect)
        self._set(
            probability=self._number("probability", 0, 1),
            min_area=area,
            max_area=self._number("max_area", area, 1),
            min_aspect=aspect,
            max_aspect=self._number("max_aspect", *_ASPECTS),
            mode=choice(self._title("mode"), self.mode or "const", ("const", "rand", "pixel")),
            min_count=count,
            max_count=check_int(
                self._title("max_count"), self.max_count or count, count, _MOST_RECTANGLES
            ),
        )
