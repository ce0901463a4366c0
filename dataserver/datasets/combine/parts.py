"""The parts of combined datasets. Each part's decoder is given that part's own reads."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext
from dataserver.sources.base import Read, RecordBytes
from dataserver_client.common.paths import title_of
from dataserver_client.common.schema import Columns, Indices
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from dataserver_client.spec import DatasetSpec


class JoinedDecoder(ABC):
    """A decoder whose number of reads varies, because a part with no record gets no read."""

    @abstractmethod
    def read_count(self, records: Indices) -> int: ...

    @abstractmethod
    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns: ...


@dataclass(frozen=True)
class PartDecoder:
    name: str
    decoder: Decoder
    usual_reads: int

    def read_count(self, records: Indices) -> int:
        if isinstance(self.decoder, JoinedDecoder):
            return self.decoder.read_count(records)
        return self.usual_reads

    def take(self, records: Indices, reads: list[RecordBytes]) -> Columns:
        """Decode from the first of `reads`, and remove them."""
        count = self.read_count(records)
        own, reads[:count] = reads[:count], []
        try:
            return self.decoder(records, own)
        except BadRecordError as error:
            if not self.name:
                raise
            raise BadRecordError(f"in {self.name}, {error}") from None


class Part:
    """A dataset inside another, with the name that errors call it by."""

    def __init__(self, name: str, dataset: Dataset) -> None:
        self.name, self.dataset = name, dataset
        usual_reads = len(dataset.reads(np.zeros(1, np.int64)))
        self.decoder = PartDecoder(name, dataset.decoder(), usual_reads)

    def reads(self, records: Indices) -> list[Read]:
        reads = self.dataset.reads(records)
        if len(reads) != self.decoder.read_count(records):
            raise DatasetError(f"{self.name} reads unevenly, so it cannot be joined to others")
        return reads

    def only(self, fields: Sequence[str]) -> "Part":
        return Part(self.name, self.dataset.only(fields))


class WrappedDataset(Dataset):
    """Another dataset's records, which a subclass decodes in its own way."""

    def __init__(self, dataset: Dataset) -> None:
        self._part = Part("", dataset)
        self.format, self.length, self.facts = dataset.format, dataset.length, dataset.facts
        self.schema, self.fingerprint = dataset.schema, dataset.fingerprint
        self.compressed, self.part_lengths = dataset.compressed, dataset.part_lengths
        self.defaults, self.constants = dataset.defaults, dataset.constants
        self.leading, self.transforms = dataset.leading, dataset.transforms
        self.collated, self.spans = dataset.collated, dataset.spans

    def reads(self, records: Indices) -> list[Read]:
        return self._part.dataset.reads(records)

    def keys(self, records: Indices) -> list[str]:
        return self._part.dataset.keys(records)

    def only(self, fields: Sequence[str]) -> Self:
        narrowed = copy.copy(self)
        narrowed._part = self._part.only(fields)
        kept = {field.name for field in narrowed._part.dataset.schema}
        narrowed.schema = tuple(field for field in self.schema if field.name in kept)
        narrowed.compressed = narrowed._part.dataset.compressed
        return narrowed

    def prepare(self) -> None:
        self._part.dataset.prepare()

    def chunks(self, records: Indices) -> Indices | None:
        return self._part.dataset.chunks(records)


@dataclass(frozen=True)
class WrappedDecoder(JoinedDecoder):
    part: PartDecoder

    def read_count(self, records: Indices) -> int:
        return self.part.read_count(records)


def open_part(context: OpenContext, place: str, spec: DatasetSpec) -> Part:
    """`place` is where the settings name it, such as `sources[1]`."""
    if spec.transforms:
        raise UsageError(f"{place} has transforms; give them to the dataset that it is part of")
    try:
        dataset = context.open(spec._within(context.spec), context.opener)
    except (UsageError, DatasetError) as error:
        raise type(error)(f"in {place}: {error}") from error
    name = f"{place} ({title_of(spec.path)})" if spec.path else place
    if "mix" in dataset.defaults:
        raise UsageError(
            f'{name} has mix = "{dataset.defaults["mix"]}", which works only for the outermost '
            "dataset; move it there"
        )
    if dataset.collated:
        raise UsageError(f"{name} has a collate_fn, so it cannot be joined to other datasets")
    return Part(name, dataset)


def shared_defaults(datasets: Iterable[Dataset]) -> dict[str, object]:
    first, *others = (dataset.defaults for dataset in datasets)
    return {name: x for name, x in first.items() if all(o.get(name) == x for o in others)}


def equal(one: object, other: object) -> bool:
    """Compare two constants, each an array or a list of text."""
    one, other = np.asarray(one), np.asarray(other)
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
