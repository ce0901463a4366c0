"""Changes the sample rate of audio, with a sinc filter under a Kaiser window.

The weights come from additions, multiplications and divisions alone, because the results of the
C library's and NumPy's other functions differ between CPUs.
"""

import functools
import math

import numpy as np

from dataserver.codecs.waveform import Waveform
from dataserver.native.polyphase import LANES, polyphase
from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError

# These pass 88% of the band below half of the lower rate, and stop all above it by 90 dB.
_HALF_WIDTH = 48  # in samples at the lower rate
_CUTOFF = 0.938
_BETA = 9.0
_TERMS = 28
_MOST_WEIGHTS = 1 << 25
_MOST_FACTOR = 1024


def resampled_length(length: int, old: int, new: int) -> int:
    return -(-length * new // old)


def samples_in(seconds: float, sample_rate: int) -> int:
    return max(round(seconds * sample_rate), 1)


class ResampledWaveform(Waveform):
    """A sample depends only on its own neighbours, so a part equals that part of the whole."""

    def __init__(self, inner: Waveform, sample_rate: int) -> None:
        old, common = inner.sample_rate, math.gcd(inner.sample_rate, sample_rate)
        self._inner, self._up, self._down = inner, sample_rate // common, old // common
        if (
            max(old, sample_rate) > _MOST_FACTOR * min(old, sample_rate)
            or self._up * _taps(self._up, self._down) > _MOST_WEIGHTS
        ):
            raise BadRecordError(f"its audio cannot be resampled from {old} to {sample_rate} Hz")
        self.sample_rate, self.channels, self.seconds = sample_rate, inner.channels, inner.seconds
        # A window of some seconds must come out equally long from every rate.
        self.padded_length = self.length = (
            samples_in(inner.seconds, sample_rate)
            if inner.seconds
            else resampled_length(inner.padded_length, old, sample_rate)
        )
        if inner.length < inner.padded_length:
            self.length = min(self.length, resampled_length(inner.length, old, sample_rate))

    def samples(self, start: int, stop: int) -> Array:
        weights = _weights(self._up, self._down)
        taps = weights.shape[1]
        first, phase = divmod(start * self._down, self._up)
        last = (stop - 1) * self._down // self._up
        source = self._inner.padded(first - taps // 2 + 1, last + taps // 2 + 1)
        result = np.empty((self.channels, stop - start), np.float32)
        for channel, target in zip(source, result, strict=True):
            polyphase(np.ascontiguousarray(channel), weights, self._down, phase, target)
        return result


def _taps(up: int, down: int) -> int:
    taps = 2 * resampled_length(_HALF_WIDTH, up, max(up, down))
    return taps + -taps % LANES


@functools.lru_cache(16)
def _weights(up: int, down: int) -> Array:
    """Row r is for an output that lies r / up of the way from one input sample to the next."""
    taps = _taps(up, down)
    weights = np.empty((up, taps), np.float32)
    for rows in np.array_split(np.arange(up), -(-up * taps // (1 << 16))):
        # Each tap's distance from the output is given in samples at the lower rate.
        distances = ((np.arange(taps) - (taps // 2 - 1)) * up - rows[:, None]) / max(up, down)
        inside = 1 - (distances / _HALF_WIDTH) * (distances / _HALF_WIDTH)
        block = np.where(inside > 0, _sinc(distances * _CUTOFF) * _kaiser(inside), 0)
        weights[rows] = block / block.cumsum(axis=1)[:, -1:]  # `sum` adds in no fixed order.
    return weights


def _sinc(x: Array) -> Array:
    turns = np.rint(x)
    angle = (x - turns) * math.pi
    series = np.ones_like(x)
    for power in range(_TERMS, 0, -2):
        series = 1 - series * angle * angle / (power * (power + 1))
    sine = np.where(turns % 2, -angle, angle) * series
    sinc: Array = np.divide(sine, x * math.pi, out=np.ones_like(x), where=x != 0)
    return sinc


def _kaiser(inside: Array) -> Array:
    """The Bessel function I0 of `_BETA * sqrt(inside)`, by its series."""
    quarter_square, series = inside * (_BETA * _BETA / 4), np.ones_like(inside)
    for term in range(_TERMS, 0, -1):
        series = 1 + series * quarter_square / (term * term)
    return series
