"""The ops for audio. Each only wraps a row's Waveform, so that the end decodes what is left."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dataserver.codecs.waveform import ArrayWaveform, Waveform
from dataserver.ops.audio_resampling import ResampledWaveform, resampled_length, samples_in
from dataserver.ops.base import Draws, Op
from dataserver.ops.rows import RowBatch
from dataserver.usercode.call import call_each
from dataserver.usercode.columns import as_array, mark_of
from dataserver_client import transforms as T
from dataserver_client.common.schema import (
    Array,
    AudioForm,
    Columns,
    Field,
    Indices,
    length_field_of,
)
from dataserver_client.errors import UsageError

SAMPLE_RATE = "sample_rate"
_NO_RATE = (
    "{} needs the sample rate of {!r}, which an array does not tell. Give the dataset a field "
    '"sample_rate", with `select` or `zip`'
)


def audio_columns(name: str, waveforms: list[Waveform]) -> Columns:
    """The column of audio, and those that describe it."""
    return {
        name: waveforms,
        length_field_of(name): np.array([x.length for x in waveforms], np.int64),
        SAMPLE_RATE: np.array([x.sample_rate for x in waveforms], np.int64),
    }


def audio_names(rows: RowBatch) -> list[str]:
    """The columns that still hold Waveforms."""
    if "audio" not in rows.roles.values():
        return []
    lists = ((name, x) for name, x in rows.columns.items() if type(x) is list and x)
    return [name for name, column in lists if isinstance(column[0], Waveform)]


def _put(rows: RowBatch, made: dict[str, list[Waveform]]) -> None:
    for name in reversed(made):  # `sample_rate` describes the first.
        columns = audio_columns(name, made[name])
        rows.columns.update({key: x for key, x in columns.items() if key in rows.columns})


def column_samples(rows: RowBatch, name: str) -> list[Array]:
    began = time.perf_counter()
    samples = [waveform.whole() for waveform in rows.columns[name]]
    rows.clock.decode_s += time.perf_counter() - began
    return samples


def finish_audio(rows: RowBatch) -> None:
    """Decode the audio that the batch keeps."""
    rows.columns.update({name: column_samples(rows, name) for name in audio_names(rows)})


def with_form(field: Field, form: AudioForm) -> Field:
    """The field has a shape if all its records have one number of channels and of samples."""
    samples = form.samples
    if form.seconds and len(form.sample_rates) == 1:
        samples = samples_in(form.seconds, form.sample_rates[0])
    shape = (form.channels[0], samples) if samples and len(form.channels) == 1 else None
    return replace(field, shape=shape, audio=form)


class AudioOp(Op):
    """Changes all of a record's audio alike, and no other field."""

    is_random = False
    needs_images = False

    def output_field(self, field: Field) -> Field:
        return with_form(field, self.output_form(field.audio, field.name)) if field.audio else field

    @abstractmethod
    def output_form(self, form: AudioForm, name: str) -> AudioForm: ...

    @abstractmethod
    def changed(self, params: Any, columns: dict[str, list[Waveform]]) -> list[list[Waveform]]: ...

    def apply(self, params: Any, rows: RowBatch) -> None:
        if names := audio_names(rows):
            made = self.changed(params, {name: list(rows.columns[name]) for name in names})
            _put(rows, dict(zip(names, made, strict=True)))


class _WaveformWindow(Waveform):
    def __init__(self, inner: Waveform, start: int, count: int, seconds: float | None) -> None:
        self._inner, self._start = inner, start
        self.sample_rate, self.channels = inner.sample_rate, inner.channels
        self.length = min(max(inner.length - start, 0), count)
        self.padded_length, self.seconds = count, seconds

    def samples(self, start: int, stop: int) -> Array:
        return self._inner.samples(self._start + start, self._start + stop)


class WindowOp(AudioOp, runs=T.Window):
    """The window is placed in a record's first audio. In the others it starts at the same time."""

    def output_form(self, form: AudioForm, name: str) -> AudioForm:
        if self.transform.seconds and not form.sample_rates:
            raise UsageError(_NO_RATE.format(self.name, name) + ", or give `samples`")
        return replace(form, samples=self.transform.samples, seconds=self.transform.seconds)

    def _count(self, sample_rate: int) -> int:
        return int(self.transform.samples or samples_in(self.transform.seconds, sample_rate))

    def _start(self, params: Any, row: int, spare: int, sample_rate: int) -> int:
        if self.transform.start == "center":
            return spare // 2
        return round(float(self.transform.start) * (sample_rate if self.transform.seconds else 1))

    def changed(self, params: Any, columns: dict[str, list[Waveform]]) -> list[list[Waveform]]:
        made: list[list[Waveform]] = [[] for _ in columns]
        for row, waveforms in enumerate(zip(*columns.values(), strict=True)):
            rate = waveforms[0].sample_rate
            start = self._start(params, row, max(waveforms[0].length - self._count(rate), 0), rate)
            for column, x in zip(made, waveforms, strict=True):
                own = start * x.sample_rate // rate if rate else start
                column.append(
                    _WaveformWindow(x, own, self._count(x.sample_rate), self.transform.seconds)
                )
        return made


class RandomWindowOp(WindowOp, runs=T.RandomWindow):
    is_random = True

    def sample_params(self, draws: Draws, sizes: Indices) -> list[float]:
        return list(draws.uniform(1)[:, 0].tolist())

    def _start(self, params: Any, row: int, spare: int, sample_rate: int) -> int:
        return int(params[row] * (spare + 1))


class ResampleOp(AudioOp, runs=T.Resample):
    def output_form(self, form: AudioForm, name: str) -> AudioForm:
        if not form.sample_rates:
            raise UsageError(_NO_RATE.format(self.name, name))
        rate, (old, *others) = self.transform.sample_rate, form.sample_rates
        samples = resampled_length(form.samples, old, rate) if form.samples and not others else None
        return replace(form, sample_rates=(rate,), samples=samples)

    def changed(self, params: None, columns: dict[str, list[Waveform]]) -> list[list[Waveform]]:
        rate = self.transform.sample_rate
        return [
            [x if x.sample_rate == rate else ResampledWaveform(x, rate) for x in column]
            for column in columns.values()
        ]


class _MonoWaveform(Waveform):
    channels = 1

    def __init__(self, inner: Waveform) -> None:
        self._inner, self.sample_rate, self.seconds = inner, inner.sample_rate, inner.seconds
        self.length, self.padded_length = inner.length, inner.padded_length

    def samples(self, start: int, stop: int) -> Array:
        total, *others = self._inner.samples(start, stop)
        for channel in others:  # `mean` adds in an order that depends on the strides.
            total = total + channel
        mean: Array = total[None] / np.float32(self._inner.channels)
        return mean


class MonoOp(AudioOp, runs=T.Mono):
    def output_form(self, form: AudioForm, name: str) -> AudioForm:
        return replace(form, channels=(1,))

    def changed(self, params: None, columns: dict[str, list[Waveform]]) -> list[list[Waveform]]:
        return [[_MonoWaveform(x) if x.channels > 1 else x for x in c] for c in columns.values()]


class _ComputedWaveform(ArrayWaveform):
    """What a user's function made of audio. Its last axis is time, and it may have any others."""

    def __init__(self, array: Array, before: Waveform, label: str) -> None:
        count = array.shape[-1]
        length = resampled_length(before.length, max(before.padded_length, 1), count)
        channels = int(np.prod(array.shape[:-1]))
        super().__init__(array.reshape(channels, count), before.sample_rate, length)
        self._whole, self._label = array, label
        self.seconds = before.seconds if count == before.padded_length else None

    def samples(self, start: int, stop: int) -> Array:
        if self._whole.ndim > 2 or self._whole.dtype.kind != "f":
            raise UsageError(
                f"{self._label} returned {self._whole.dtype} {self._whole.shape}, but the step "
                "after it needs floats of shape (channels, samples)"
            )
        return super().samples(start, stop)

    def whole(self) -> Array:
        return self._whole


def call_on_audio(
    rows: RowBatch, fn: Callable[[Any], Any], seeds: Sequence[int], input: str, label: str
) -> None:
    """Run T.Python on each audio of a record, all with the same seed."""

    def call(waveform: Waveform) -> Any:
        samples = np.array(waveform.whole(), order="C")  # The function may write to it.
        if input != "tensor":
            return fn(samples)
        import torch

        return fn(torch.from_numpy(samples))

    def computed(result: Any, before: Waveform) -> Waveform:
        array = as_array(result)
        if array is None or not array.ndim or mark_of(result):
            raise UsageError(
                f"{label} returned a {type(result).__name__}, but must return an array whose last "
                'axis is time, and not bfloat16. To return more, use T.Python(fn, input="sample")'
            )
        return _ComputedWaveform(array.copy(), before, label)

    made = {}
    for name in audio_names(rows):
        given = rows.columns[name]
        results = call_each(lambda row: call(given[row]), seeds)  # noqa: B023  (it is called at once)
        made[name] = list(map(computed, results, given))
    _put(rows, made)
