"""What datasets that are made of others have in common: each part gets back its own reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext
from dataserver.sources.base import Read, RecordBytes
from dataserver_client.common.schema import Columns, Indices
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from dataserver_client.spec import DatasetSpec


class JoinedDecoder(ABC):
    """A decoder whose number of reads depends on the records, since idle parts get none."""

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


def open_part(target: OpenContext, place: str, spec: DatasetSpec) -> Part:
    """`place` is where the settings name it, such as `sources[1]`."""
    if spec.transforms:
        raise UsageError(f"{place} has transforms; give them to the dataset that it is part of")
    try:
        dataset = target.open(spec, target.opener)
    except (UsageError, DatasetError) as error:
        raise type(error)(f"in {place}: {error}") from error
    name = f"{place} ({spec.path})" if spec.path else place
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
    """For constants: arrays, or lists of text."""
    one, other = np.asarray(one), np.asarray(other)
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
