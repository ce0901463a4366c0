"""Any dataset, with its image files' own sample type and bands in place of 8-bit RGB."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dataserver.codecs.base import Box, Image
from dataserver.codecs.jpeg import JpegImage
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.parts import WrappedDataset, WrappedDecoder
from dataserver.datasets.context import fingerprint_of
from dataserver.ops.rows import images_of
from dataserver.sources.base import RecordBytes, evenly_spaced, fetch
from dataserver_client.common.schema import Array, Color, Columns, Indices
from dataserver_client.errors import BadRecordError, DatasetError, UsageError

_SAMPLED_RECORDS = 16
_COLORS: dict[int, Color] = {1: "gray", 3: "rgb"}


class SampleForm(NamedTuple):
    dtype: str
    bands: int

    def __str__(self) -> str:
        return f"{self.bands} band{'s' * (self.bands != 1)} of {self.dtype}"


def with_stored_depth(dataset: Dataset) -> Dataset:
    """Stored arrays keep their depth anyway, so a dataset without image files stays as it is."""
    if dataset.leading:
        raise UsageError(
            f"the setting `depth` does not apply to the format {dataset.format!r}, which decodes "
            "its images in its own way; leave it out"
        )
    # A format gives every field of image files this description.
    files = "image", "uint8", None, "rgb", None
    names = [x.name for x in dataset.schema if (x.kind, x.dtype, x.shape, x.color, x.role) == files]
    forms = {name: usual_form(dataset, name, _as_stored) for name in names if dataset.compressed}
    # The frames of video files have a colour once they are decoded, and those of arrays have none.
    videos = [x for x in dataset.schema if x.role == "video" and (x.kind == "text" or x.color)]
    doubts = [
        f"the setting `depth` does not apply to the video files of {video.name}, whose frames are "
        "always 8-bit RGB. To keep more bits, store the frames as arrays"
        for video in videos
        if not video.on_request
    ]
    if doubts and not forms:
        raise UsageError(f"{doubts[0]}. Otherwise leave it out")
    return StoredDepthDataset(dataset, forms, doubts) if forms else dataset


def usual_form(
    dataset: Dataset, name: str, convert: Callable[[Image], Image] = lambda image: image
) -> SampleForm:
    """The commonest form among evenly spaced records. Grey counts as RGB where both occur."""
    forms = list(_sampled_forms(dataset.only([name]), name, convert))
    usual = Counter(forms).most_common(1)[0][0]
    colored = usual._replace(bands=3)
    return colored if usual.bands == 1 and colored in forms else usual


def _sampled_forms(
    dataset: Dataset, name: str, convert: Callable[[Image], Image]
) -> Iterator[SampleForm]:
    dataset.prepare()
    decode, errors = dataset.decoder(), []
    sampled = evenly_spaced(dataset.length, _SAMPLED_RECORDS)
    for records in sampled[:, None]:
        reads = [fetch(read.source, read.entries) for read in dataset.reads(records)]
        try:
            corner = convert(images_of(decode(records, reads)[name])[0]).pixels(Box(0, 0, 1, 1))
        except BadRecordError as error:
            errors.append(f"{dataset.keys(records)[0]}: {error}")
        else:
            yield SampleForm(corner.dtype.name, corner.shape[2])
    if len(errors) == len(sampled):
        raise DatasetError(f"no sampled record of {name} can be read as stored. {errors[0]}")


def _as_stored(image: Image) -> Image:
    from dataserver.codecs.stored import reopened

    return reopened(image)


class StoredDepthDataset(WrappedDataset):
    """Every image of a field has the field's dtype and bands, or else is a bad record."""

    def __init__(self, dataset: Dataset, forms: dict[str, SampleForm], warnings: list[str]) -> None:
        super().__init__(dataset)
        self._forms = forms
        self.schema = tuple(
            replace(field, dtype=form.dtype, color=_COLORS.get(form.bands))
            if (form := forms.get(field.name))
            else field
            for field in dataset.schema
        )
        plain = [(name, *form) for name, form in forms.items()]
        self.fingerprint = fingerprint_of(dataset.fingerprint, "stored depth", plain)
        self.facts = {**dataset.facts, "depth": {name: str(form) for name, form in forms.items()}}
        if warnings:
            self.facts["warnings"] = [*self.facts.get("warnings", ()), *warnings]

    def decoder(self) -> Decoder:
        return _StoredDepthDecoder(self._part.decoder, self._forms)

    def only(self, fields: Sequence[str]) -> Self:
        narrowed = super().only(fields)
        kept = {field.name for field in narrowed.schema}
        narrowed._forms = {name: form for name, form in self._forms.items() if name in kept}
        return narrowed


@dataclass(frozen=True)
class _StoredDepthDecoder(WrappedDecoder):
    forms: dict[str, SampleForm]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = self.part.decoder(records, reads)
        for name, form in self.forms.items():
            # A JPEG that stays itself keeps its crop-only decoding, and can go to a GPU.
            same = JpegImage if form == ("uint8", 3) else None
            columns[name] = [
                image if type(image) is same else _UniformImage(image, form)
                for image in images_of(columns[name])
            ]
        return columns


class _UniformImage:
    """Refuses samples of another form than the field's. Only grey among RGB loses nothing."""

    def __init__(self, file: Image, form: SampleForm) -> None:
        self.as_opened, self.inner, self._form = file, _as_stored(file), form
        self.size, self.dtype, self.channels = self.inner.size, np.dtype(form.dtype), form.bands

    def pixels(self, box: Box) -> Array:
        pixels = self.inner.pixels(box)
        if pixels.dtype == self.dtype:
            if pixels.shape[2] == self.channels:
                return pixels
            if (pixels.shape[2], self.channels) == (1, 3):
                return np.broadcast_to(pixels, (*pixels.shape[:2], 3))
        raise BadRecordError(
            f"it has {SampleForm(pixels.dtype.name, pixels.shape[2])}, but the dataset's usual "
            f'images have {self._form}, and depth="stored" converts nothing. Save them all alike, '
            "or serve them as two datasets"
        )
