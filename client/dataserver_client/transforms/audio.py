"""The transforms for audio, which is float32 of shape (channels, samples)."""

import numbers
from dataclasses import dataclass

from dataserver_client.common.checks import check_int, choice
from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import _SameSize

# Beyond these, a number is more likely to be meant in the other unit.
_MOST_WHOLE_SECONDS = 120
_MOST_SECONDS = 3600
_LEAST_SAMPLES = 32
_MOST_SAMPLES = 1 << 28
_RATES = 100, 1_000_000


@dataclass(frozen=True)
class _AudioWindow(_SameSize):
    seconds: float | None = None
    samples: int | None = None

    def __post_init__(self) -> None:
        name, given = type(self).__name__, self._plain("seconds")
        if (given is None) == (self.samples is None):
            raise UsageError(f"{name} needs one length, as in {name}(1.0) or {name}(samples=16000)")
        if given is None:
            samples = check_int(self._title("samples"), self.samples, 1, _MOST_SAMPLES)
            if samples < _LEAST_SAMPLES:
                raise UsageError(
                    f"{name}'s samples must be at least {_LEAST_SAMPLES}. For {samples} seconds, "
                    f"write {name}(seconds={samples})"
                )
            self._set(samples=samples)
            return
        seconds = self._seconds("seconds", f"write {name}(samples={given})")
        if not seconds:
            raise UsageError(f"{name}'s seconds must be above 0")
        self._set(seconds=seconds)

    def _seconds(self, argument: str, for_samples: str) -> float:
        seconds, is_whole = (
            self._number(argument),
            isinstance(self._plain(argument), numbers.Integral),
        )
        if seconds > (_MOST_WHOLE_SECONDS if is_whole else _MOST_SECONDS):
            other = f". For seconds, write {seconds}" if seconds <= _MOST_SECONDS else ""
            raise UsageError(
                f"{self._title(argument)} is {seconds:.0f}, which is very long for a time in "
                f"seconds. For samples, {for_samples}{other}"
            )
        return seconds


@dataclass(frozen=True)
class RandomWindow(_AudioWindow):
    """Cuts a window from a random place in each record's audio.

    Give its length in `seconds` or in `samples`. Audio that is shorter is padded with zeros at its
    end, and `audio_length` says how many samples are not padding. Only the window is decoded,
    where the file's format allows that.
    """


@dataclass(frozen=True)
class Window(_AudioWindow):
    """Cuts a window from a fixed place in each record's audio, as for evaluation.

    Its length and padding are as for RandomWindow. `start` is in the unit of the length, or is
    "center".
    """

    start: float | str = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.start, str):
            choice(self._title("start"), self.start, ("center",))
        elif self.samples is None:
            self._set(start=self._seconds("start", "give the length in `samples` too"))
        else:
            self._set(start=check_int(self._title("start"), self.start, 0, 1 << 48))


@dataclass(frozen=True)
class Resample(_SameSize):
    """Brings audio to `sample_rate` samples a second, from whichever rate each file has.

    The filter is a windowed sinc, and gives the same bytes on every CPU. Audio that has this rate
    already is not changed.
    """

    sample_rate: int

    def __post_init__(self) -> None:
        rate = self._plain("sample_rate")
        rate = int(rate) if isinstance(rate, float) and rate.is_integer() else rate
        self._set(sample_rate=check_int("Resample's sample_rate, in Hz,", rate, *_RATES))


@dataclass(frozen=True)
class Mono(_SameSize):
    """Gives audio one channel, which is the mean of its channels."""
