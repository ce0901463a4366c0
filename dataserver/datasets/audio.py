"""Turns stored audio, as files or arrays, into samples with their length and sample rate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataserver.codecs.audio import open_audio
from dataserver.codecs.waveform import ArrayWaveform, Waveform
from dataserver.datasets.base import Dataset
from dataserver.ops.audio import SAMPLE_RATE, audio_columns, with_form
from dataserver.sources.base import evenly_spaced, fetch
from dataserver_client.common.schema import AudioForm, Columns, Field, length_field_of
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from dataserver_client.spec import DatasetSpec

_SAMPLED_RECORDS = 32
_MOST_USUAL_CHANNELS = 8
_SAMPLE_TYPES = ("uint8", "int8", "int16", "int32", "float16", "float32", "float64")


@dataclass(frozen=True)
class AudioDecoder:
    """Reads only the headers of files. The samples are decoded after the transforms."""

    stored: tuple[Field, ...]
    channels: str | None  # where those of an array are
    sample_rate: Any  # of arrays, unless each record has its own; 0 if nothing tells it
    fields: dict[str, tuple[Field, ...]]

    @property
    def settings(self) -> object:
        return "audio", [field.name for field in self.stored], self.channels

    def __call__(self, columns: Columns) -> Columns:
        made: Columns = {}
        for field in reversed(self.stored):  # `sample_rate` describes the first.
            if field.name in columns:
                made |= audio_columns(field.name, self.waveforms(field, columns))
        return made

    def waveforms(self, field: Field, columns: Columns) -> list[Waveform]:
        column = columns[field.name]
        if field.kind == "text":
            return list(map(open_audio, column))
        if SAMPLE_RATE not in columns:
            return [ArrayWaveform(self._channels_first(x), self.sample_rate) for x in column]
        pairs = zip(column, map(_checked_rate, columns[SAMPLE_RATE]), strict=True)
        return [ArrayWaveform(self._channels_first(x), rate) for x, rate in pairs]

    def _channels_first(self, array: Any) -> Any:
        if array.ndim not in (1, 2) or not array.size:
            raise BadRecordError(f"its audio has the shape {array.shape}")
        if array.ndim == 1:
            return array[None]
        first, last = (side <= _MOST_USUAL_CHANNELS for side in array.shape)
        if self.channels is None and first == last:
            raise BadRecordError(
                f"its audio is {array.shape}, so it is not clear where its channels are. Set "
                'channels = "first" or "last"'
            )
        return array if (self.channels == "first" if self.channels else first) else array.T


def _checked_rate(stored: Any) -> int:
    rate = np.ravel(stored)
    if len(rate) != 1 or rate.dtype.kind not in "iuf" or not 0 < rate[0] < 1 << 31 or rate[0] % 1:
        raise BadRecordError(f"its sample_rate is {stored}, not a whole number above 0")
    return int(rate[0])


def audio_decoder(dataset: Dataset, stored: Sequence[Field], spec: DatasetSpec) -> AudioDecoder:
    """A sample of the records tells which sample rates and numbers of channels to expect."""
    arrays = [field for field in stored if field.kind == "array"]
    for field in arrays:
        if field.dtype not in _SAMPLE_TYPES:
            raise UsageError(
                f"{field.name} is {field.dtype}, but audio is one of {', '.join(_SAMPLE_TYPES)}. "
                "Leave it an array"
            )
    constant = dataset.constants.get(SAMPLE_RATE) if arrays else None
    try:
        rate = 0 if constant is None else _checked_rate(constant)
    except BadRecordError as error:
        raise DatasetError(f"the dataset's audio cannot be read: {error}") from None
    decoder = AudioDecoder(tuple(stored), spec.channels if arrays else None, rate, {})
    own = {field.name: field for field in dataset.schema}
    is_asked_for = SAMPLE_RATE not in own or own[SAMPLE_RATE].on_request
    fields: dict[str, tuple[Field, ...]] = {}
    for field in stored:
        length = Field(length_field_of(field.name), "array", "int64", ())
        rates = (
            [] if fields else [Field(SAMPLE_RATE, "array", "int64", (), on_request=is_asked_for)]
        )
        audio = _sampled_field(dataset, field, decoder)
        fields[field.name] = audio, replace(length, on_request=field.on_request), *rates
    return replace(decoder, fields=fields)


def _sampled_field(dataset: Dataset, field: Field, decoder: AudioDecoder) -> Field:
    names = {field.name, SAMPLE_RATE} if field.kind == "array" else {field.name}
    dataset = dataset.only([each.name for each in dataset.schema if each.name in names])
    dataset.prepare()
    # Records far apart would each have a whole unit unpacked.
    reach = next((length for length, whole in dataset.spans if whole and length), dataset.length)
    decode, forms, first_error = dataset.decoder(), [], None
    for records in evenly_spaced(reach, _SAMPLED_RECORDS)[:, None]:
        reads = [fetch(read.source, read.entries) for read in dataset.reads(records)]
        try:
            (x,) = decoder.waveforms(field, decode(records, reads))
            forms.append((x.channels, x.sample_rate, x.length))
        except BadRecordError as error:
            first_error = first_error or f"{dataset.keys(records)[0]}: {error}"
    if not forms:
        raise DatasetError(f"no record of {field.name} can be read as audio. {first_error}")
    channels, rates, lengths = (tuple(sorted(set(each))) for each in zip(*forms, strict=True))
    is_fixed = field.kind == "array" and field.shape is not None
    form = AudioForm(channels, tuple(filter(None, rates)), lengths[0] if is_fixed else None)
    return with_form(replace(field, kind="array", dtype="float32"), form)
