"""Audio whose samples are made only when, and only where, they are needed."""

from abc import ABC, abstractmethod

import numpy as np

from dataserver_client.common.schema import Array


class Waveform(ABC):
    """The audio of one record. It has `length` samples in each channel, and then padding."""

    sample_rate: int  # 0 if nothing tells it
    channels: int
    length: int
    padded_length: int
    seconds: float | None = None  # of `padded_length`, if a window has fixed it as a time

    @abstractmethod
    def samples(self, start: int, stop: int) -> Array:
        """Decode float32 of shape (channels, stop - start), with any strides. Do not write to it.

        The range is not empty, and lies within `length`.
        """

    def padded(self, start: int, stop: int) -> Array:
        """Like `samples` for any range, with zeros where the audio has no samples."""
        first, end = max(start, 0), min(stop, self.length)
        if start == first < end == stop:
            return self.samples(start, stop)
        result = np.zeros((self.channels, stop - start), np.float32)
        if first < end:
            result[:, first - start : end - start] = self.samples(first, end)
        return result

    def whole(self) -> Array:
        return self.padded(0, self.padded_length)


class ArrayWaveform(Waveform):
    """Samples that exist already. Integers are scaled from their full range to -1 to 1."""

    def __init__(self, array: Array, sample_rate: int, length: int | None = None) -> None:
        self._array, self.sample_rate = array, sample_rate
        self.channels, self.padded_length = array.shape
        self.length = self.padded_length if length is None else length

    def samples(self, start: int, stop: int) -> Array:
        stored = self._array[:, start:stop]
        values = stored.astype(np.float32, copy=False)
        if stored.dtype.kind == "f":
            return values
        half = 2.0 ** (8 * stored.dtype.itemsize - 1)
        return (values - half if stored.dtype.kind == "u" else values) / np.float32(half)
