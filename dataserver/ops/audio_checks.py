"""Keeps audio of different sample rates or channels from sharing a batch without a word."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dataserver.ops.audio import SAMPLE_RATE, MonoOp, ResampleOp, audio_names
from dataserver.ops.base import Op
from dataserver.ops.rows import RowBatch
from dataserver_client import transforms as T
from dataserver_client.common.schema import SPATIAL_KINDS, Field, length_field_of
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.protocol.messages import Recipe
from dataserver_client.usercode.provenance import every_transform

_FOR_AUDIO = T.RandomWindow, T.Window, T.Resample, T.Mono
_RESAMPLE = "Add T.Resample({}), or name sample_rate in `fields` to get each record's own"
_MONO = "Add T.Mono()"


def image_transforms(transforms: Sequence[T.Transform], schema: Sequence[Field]) -> list[str]:
    """Return the names of those that need an image, and refuse any that lacks its audio."""
    has_audio, names, sample_step = any(x.role == "audio" for x in schema), [], None
    for transform in _unbranched(transforms):
        name = type(transform).__name__
        inside = every_transform([transform]) if isinstance(transform, T.Views) else ()
        for step in (type(x).__name__ for x in inside if isinstance(x, _FOR_AUDIO)):
            raise UsageError(f"Views makes views of images only, so it cannot hold {step}")
        if isinstance(transform, T.Python):
            sample_step = transform.fn.label if transform.input == "sample" else sample_step
        elif not isinstance(transform, _FOR_AUDIO):
            if has_audio and not sample_step and not any(x.kind in SPATIAL_KINDS for x in schema):
                raise UsageError(
                    f"the dataset has no image for {name} to work on. Audio takes RandomWindow, "
                    "Window, Resample, Mono and Python"
                )
            names.append(name)
        elif not has_audio:
            raise UsageError(
                f"the dataset has no audio for {name} to work on. If a stored field holds audio, "
                'say so, as in kinds={"wave": "audio"}. In a folder that has images too, choose '
                'the files with a pattern such as "folder/**/*.wav"'
            )
        elif sample_step:
            raise UsageError(f'{name} must come before {sample_step}, which has input="sample"')
    return names


def _unbranched(transforms: Sequence[T.Transform]) -> Iterator[T.Transform]:
    for transform in transforms:
        if isinstance(transform, T.RandomApply | T.RandomChoice):
            yield from _unbranched([step for branch in transform._nested for step in branch])
        else:
            yield transform


def described_audio(schema: Sequence[Field], names: set[str]) -> set[str]:
    """The audio that these fields describe. The transforms change them together with it."""
    audio = [field.name for field in schema if field.role == "audio"]
    first = audio[:1] if SAMPLE_RATE in names else []
    return {*first, *(name for name in audio if length_field_of(name) in names)}


@dataclass(frozen=True)
class AudioCheck:
    """The sample rate and channels that each record of a field must have, where that matters.

    Only a sample of the records has been seen when a loader starts. What differs within that
    sample is refused or warned of then. A record that turns out to differ later is a bad one.
    """

    sample_rates: dict[str, int]
    channels: dict[str, int]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, schema: Sequence[Field], ops: Sequence[Op], recipe: Recipe) -> "AudioCheck | None":
        if not (fields := [(field, field.audio) for field in schema if field.audio]):
            return None
        rates, channels, notes = {}, {}, []
        # A table's own column of rates comes unasked, so it shows no intent to mix them.
        tells_rate, padding = SAMPLE_RATE in (recipe.fields or ()), recipe.padding
        any_rate = any(isinstance(op, ResampleOp) for op in ops)
        any_channels = any(isinstance(op, MonoOp) or op.runs_python for op in ops)
        steps = every_transform([op.transform for op in ops])
        has_window = any(isinstance(step, T.RandomWindow | T.Window) for step in steps)
        for field, form in fields:
            is_padded = bool(padding and padding.pads((field.name,), True))
            is_stacked = has_window or is_padded or field.shape is not None
            if form.sample_rates and not any_rate and not (tells_rate and field is fields[0][0]):
                advice = _RESAMPLE.format(form.sample_rates[0])
                mixed = f"{field.name} has the sample rates {_listed(form.sample_rates)} Hz"
                if len(form.sample_rates) == 1:
                    rates[field.name] = form.sample_rates[0]
                elif is_stacked:
                    raise UsageError(f"{mixed}, which one array would not tell apart. {advice}")
                else:
                    notes.append(f"{mixed}, and each record comes at its own. {advice}")
            if is_stacked and not any_channels:
                if len(form.channels) > 1:
                    raise UsageError(
                        f"{field.name} has records of {_listed(form.channels)} channels, which "
                        f"cannot share one array. {_MONO}"
                    )
                channels[field.name] = form.channels[0]
        return cls(rates, channels, tuple(notes))

    def run(self, rows: RowBatch) -> None:
        for name in audio_names(rows):
            rate, channels = self.sample_rates.get(name), self.channels.get(name)
            for x in rows.columns[name]:
                if rate and x.sample_rate != rate:
                    raise BadRecordError(
                        f"its {name} has {x.sample_rate} Hz, but the other records' has {rate}. "
                        + _RESAMPLE.format(rate)
                    )
                if channels and x.channels != channels:
                    raise BadRecordError(
                        f"its {name} has {x.channels} channel(s), but the other records' has "
                        f"{channels}. {_MONO}"
                    )


def _listed(numbers: Sequence[int]) -> str:
    return f"{', '.join(map(str, numbers[:-1]))} and {numbers[-1]}"
