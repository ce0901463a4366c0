"""Any dataset, with some fields taken as another kind, such as arrays as images or boxes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from dataserver.codecs.base import Image, WidenedMask
from dataserver.codecs.images import all_pixels
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.parts import WrappedDataset, WrappedDecoder
from dataserver.datasets.combine.row_pictures import RowPictures, sampled_rows, with_image_files
from dataserver.datasets.context import OpenContext, fingerprint_of
from dataserver.ops.coordinates import FORMS, as_coordinates
from dataserver.sources.base import RecordBytes, evenly_spaced, fetch
from dataserver_client.common.schema import (
    COORDINATE_ROLES,
    Color,
    Column,
    Columns,
    Field,
    Indices,
    Kind,
)
from dataserver_client.errors import BadRecordError, DatasetError, UsageError, unknown_name

_SAMPLED_MASKS = 16
_MAX_USUAL_CHANNELS = 4
_COLORS: dict[int, Color] = {1: "gray", 3: "rgb"}
_MEDIA = ("audio", "video")
# The kinds that a field of each kind can become.
_CONVERSIONS = {
    "array": ("image", "mask", "class_mask", *COORDINATE_ROLES, *_MEDIA),
    "bytes": _MEDIA,
    **dict.fromkeys(_MEDIA, _MEDIA),
    "image": ("mask", "class_mask", "array"),
    "mask": ("class_mask",),
}


# A fingerprint hashes the `repr` of these classes, so their names and fields are fixed.
@dataclass(frozen=True)
class _ToPictures:
    channels_first: bool

    def __call__(self, column: Column) -> Column:
        rows = np.asarray(column)
        if rows.ndim == 3:
            return rows[..., None]
        return rows.transpose(0, 2, 3, 1) if self.channels_first else rows


@dataclass(frozen=True)
class _ToMasks:
    dtype: str
    channels: int

    def __call__(self, column: Column) -> Column:
        if isinstance(column, np.ndarray):
            return column
        return [WidenedMask(mask, np.dtype(self.dtype), self.channels) for mask in _stored(column)]


@dataclass(frozen=True)
class _ToArrays:
    shape: tuple[int, ...]

    def __call__(self, column: Column) -> Column:
        rows = column if isinstance(column, np.ndarray) else [all_pixels(x) for x in column]
        for row in rows[:1] if isinstance(rows, np.ndarray) else rows:
            if row.shape != self.shape:
                raise BadRecordError(f"it is {row.shape}, but the others are {self.shape}")
        return np.asarray(rows).transpose(0, 3, 1, 2)


@dataclass(frozen=True)
class _ToCoordinates:
    role: str
    name: str

    def __call__(self, column: Column) -> Column:
        if isinstance(column, np.ndarray):
            return column.astype(np.float32, copy=False)
        return [as_coordinates(row, self.role, repr(self.name)) for row in column]


_Change: TypeAlias = _ToPictures | RowPictures | _ToMasks | _ToArrays | _ToCoordinates


def _stored(images: Sequence[Image]) -> list[Image]:
    from dataserver.codecs.masks import as_stored

    return [as_stored(image) for image in images]


def open_kinds(context: OpenContext) -> Dataset:
    spec = context.spec
    assert spec.kinds is not None
    dataset = context.open(replace(spec, kinds=None, channels=None), context.opener)
    return with_kinds(dataset, spec.kinds, spec.channels)


def with_kinds(dataset: Dataset, kinds: Mapping[str, str], channels: str | None) -> Dataset:
    pictures = [name for name, kind in kinds.items() if kind in ("image", "mask", "class_mask")]
    dataset = with_image_files(dataset, pictures)
    fields = {field.name: field for field in dataset.schema}
    changes: dict[str, _Change] = {}
    for name, kind in kinds.items():
        if name not in fields:
            raise UsageError(f"in kinds: {unknown_name('field', name, fields)}")
        field = fields[name]
        now = field.role or ("bytes" if field.dtype == "bytes" else field.kind)
        if kind == now:
            continue
        if dataset.leading or kind not in _CONVERSIONS.get(now, ()):
            cause = "its own Python or transforms" if dataset.leading else f"its kind, {now}"
            raise UsageError(f"{name} cannot be made of kind {kind!r}, because of {cause}")
        if kind in _MEDIA:  # The catalog decodes such fields.
            fields[name] = replace(field, role=kind)
        elif kind in COORDINATE_ROLES:
            fields[name], changes[name] = _as_coordinates(field, kind)
        elif now == "mask":
            pass
        elif now == "array":
            picture: Kind = "image" if kind == "image" else "mask"
            if field.shape is None:
                fields[name], changes[name] = _as_varying_picture(field, picture, channels, dataset)
            else:
                fields[name], changes[name] = _as_picture(field, picture, channels)
        elif kind != "array":
            fields[name], changes[name] = _as_mask(field, dataset)
        elif field.shape is None:
            raise UsageError(f'{name} may vary in size, so it cannot be of kind "array"')
        else:
            shape = (field.shape[2], *field.shape[:2])
            fields[name] = Field(name, "array", field.dtype, shape)
            changes[name] = _ToArrays(field.shape)
        if kind == "class_mask":
            fields[name] = replace(fields[name], role=kind)
    has_pictures = any(isinstance(change, _ToPictures | RowPictures) for change in changes.values())
    if channels and not has_pictures and not set(_MEDIA) & set(kinds.values()):
        raise UsageError("`channels` applies only to arrays that `kinds` makes images or masks")
    schema = tuple(fields.values())
    return CastDataset(dataset, schema, changes) if schema != dataset.schema else dataset


def _as_coordinates(field: Field, role: str) -> tuple[Field, _Change]:
    if field.shape is not None:
        try:
            fits = as_coordinates(np.zeros(field.shape, field.dtype), role, "").shape == field.shape
        except BadRecordError:
            fits = False
        if not fits:
            raise UsageError(
                f"a record of {field.name} is {field.dtype} {field.shape}, but {FORMS[role]}"
            )
    return replace(field, dtype="float32", role=role), _ToCoordinates(role, field.name)


def _as_picture(field: Field, kind: Kind, channels: str | None) -> tuple[Field, _Change]:
    shape = field.shape or ()
    if len(shape) not in (2, 3) or not all(shape) or np.dtype(field.dtype).kind not in "biuf":
        raise UsageError(
            f"a record of {field.name} is {field.dtype} {field.shape}, but the kind {kind!r} needs "
            "real numbers with a height, a width and perhaps channels. Leave it an array"
        )
    first = channels == "first"
    if len(shape) == 3 and channels is None:
        first, last = (side <= _MAX_USUAL_CHANNELS for side in shape[::2])
        if first == last:
            raise UsageError(
                f"a record of {field.name} is {shape}, so it is not clear where its channels are. "
                'Set channels = "first" or "last"'
            )
    shape = (*shape, 1) if len(shape) == 2 else (*shape[1:], shape[0]) if first else shape
    color = _COLORS.get(shape[2]) if kind == "image" else None
    return Field(field.name, kind, field.dtype, shape, color), _ToPictures(first)


def _as_varying_picture(
    field: Field, kind: Kind, channels: str | None, dataset: Dataset
) -> tuple[Field, _Change]:
    """The sampled record with the most axes stands for all, since some pictures may be grey."""
    shape = max((row.shape for row in sampled_rows(dataset, field.name)), key=len, default=None)
    typical, change = _as_picture(replace(field, shape=shape), kind, channels)
    assert typical.shape is not None and isinstance(change, _ToPictures)
    return replace(typical, shape=None), RowPictures(change.channels_first, typical.shape[2])


def _as_mask(field: Field, dataset: Dataset) -> tuple[Field, _Change]:
    """Make an image field a mask, with the dtype and channels of a sample of its records."""
    dataset = dataset.only([field.name])
    decode, samples, first_error = dataset.decoder(), [], None
    for records in evenly_spaced(dataset.length, _SAMPLED_MASKS)[:, None]:
        reads = [fetch(read.source, read.entries) for read in dataset.reads(records)]
        try:
            column = decode(records, reads)[field.name]
            mask = column[0] if isinstance(column, np.ndarray) else all_pixels(*_stored(column))
            samples.append((mask.dtype, mask.shape[2]))
        except BadRecordError as error:
            first_error = first_error or f"{dataset.keys(records)[0]}: {error}"
    if not samples:
        raise DatasetError(f"no record of {field.name} can be read as a mask. {first_error}")
    channels = Counter(count for _, count in samples).most_common(1)[0][0]
    dtype = str(np.result_type(*(dtype for dtype, count in samples if count == channels)))
    shape = field.shape and (*field.shape[:2], channels)
    return Field(field.name, "mask", dtype, shape), _ToMasks(dtype, channels)


class CastDataset(WrappedDataset):
    """Converts some fields to another kind after decoding."""

    def __init__(
        self, dataset: Dataset, schema: tuple[Field, ...], changes: Mapping[str, _Change]
    ) -> None:
        super().__init__(dataset)
        self.schema, self._changes = schema, changes
        # Offering one more field on request must not change the fingerprint.
        usual = tuple(field for field in schema if not field.on_request or field.name in changes)
        self.fingerprint = fingerprint_of(dataset.fingerprint, usual, changes)

    def decoder(self) -> Decoder:
        return _KindsDecoder(self._part.decoder, self._changes)

    def only(self, fields: Sequence[str]) -> Self:
        narrowed = super().only(fields)
        narrowed.schema = tuple(field for field in self.schema if field.name in fields)
        narrowed._changes = {name: x for name, x in self._changes.items() if name in fields}
        return narrowed


@dataclass(frozen=True)
class _KindsDecoder(WrappedDecoder):
    changes: Mapping[str, _Change]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = self.part.decoder(records, reads)
        return columns | {name: change(columns[name]) for name, change in self.changes.items()}
