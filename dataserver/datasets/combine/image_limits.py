"""Any dataset, with settings that hold for all of its image files, whichever codec opens them."""

from collections.abc import Sequence
from dataclasses import dataclass

from dataserver.codecs.images import ImageSettings, using_image_settings
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.parts import WrappedDataset, WrappedDecoder
from dataserver.sources.base import RecordBytes
from dataserver_client.common.schema import Columns, Indices


class ImageLimitDataset(WrappedDataset):
    """Keeps the wrapped dataset's fingerprint, because the records are the same."""

    def __init__(self, dataset: Dataset, settings: ImageSettings) -> None:
        super().__init__(dataset)
        self._settings = settings

    def decoder(self) -> Decoder:
        return _LimitedDecoder(self._part.decoder, self._settings)


@dataclass(frozen=True)
class _LimitedDecoder(WrappedDecoder):
    settings: ImageSettings

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        with using_image_settings(self.settings):
            return self.part.decoder(records, reads)
