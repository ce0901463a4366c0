"""Any dataset, with settings that hold for all of its image files, whichever codec opens them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from dataserver.codecs.images import ImageSettings, applying
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.parts import JoinedDecoder, Part, PartDecoder
from dataserver.sources.base import Read, RecordBytes
from dataserver_client.common.schema import Columns, Indices


class ImageLimitDataset(Dataset):
    """It has the dataset's own fingerprint, since the records that it gives are the same."""

    def __init__(self, dataset: Dataset, settings: ImageSettings) -> None:
        self._part, self._settings = Part("", dataset), settings
        self.format, self.length, self.facts = dataset.format, dataset.length, dataset.facts
        self.schema, self.fingerprint = dataset.schema, dataset.fingerprint
        self.compressed, self.part_lengths = dataset.compressed, dataset.part_lengths
        self.defaults, self.constants = dataset.defaults, dataset.constants
        self.leading, self.transforms = dataset.leading, dataset.transforms
        self.collated = dataset.collated

    def reads(self, records: Indices) -> list[Read]:
        return self._part.dataset.reads(records)

    def keys(self, records: Indices) -> list[str]:
        return self._part.dataset.keys(records)

    def decoder(self) -> Decoder:
        return _LimitedDecoder(self._part.decoder, self._settings)

    def only(self, fields: Sequence[str]) -> Dataset:
        narrowed = copy.copy(self)
        narrowed._part = self._part.only(fields)
        narrowed.schema = narrowed._part.dataset.schema
        narrowed.compressed = narrowed._part.dataset.compressed
        return narrowed

    def chunks(self, records: Indices) -> Indices | None:
        return self._part.dataset.chunks(records)


@dataclass(frozen=True)
class _LimitedDecoder(JoinedDecoder):
    part: PartDecoder
    settings: ImageSettings

    def read_count(self, records: Indices) -> int:
        return self.part.read_count(records)

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        with applying(self.settings):
            return self.part.decoder(records, reads)
