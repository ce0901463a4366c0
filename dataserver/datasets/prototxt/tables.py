"""HDF5Data layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.parts import WrappedDataset
from dataserver.datasets.context import OpenContext, fingerprint_of
from dataserver.datasets.prototxt.layer import DataLayer
from dataserver.datasets.prototxt.paths import locate
from dataserver.sources.base import RecordBytes
from dataserver_client.common.schema import Columns, Field, Indices
from dataserver_client.errors import DatasetError, UsageError
from dataserver_client.spec import DatasetSpec


@dataclass(frozen=True)
class _AsFloats:
    stored: Decoder

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = self.stored(records, reads)
        return {name: np.asarray(column, np.float32) for name, column in columns.items()}


class Hdf5LayerDataset(WrappedDataset):
    """Each top is the HDF5 dataset of that name, as float32."""

    def __init__(self, stored: Dataset) -> None:
        super().__init__(stored)
        self.format, self.constants = "prototxt", {}
        self.schema = tuple(Field(f.name, "array", "float32", f.shape) for f in stored.schema)
        self.fingerprint = fingerprint_of("HDF5Data", stored.fingerprint)

    def decoder(self) -> Decoder:
        return _AsFloats(self._part.decoder.decoder)


def open_hdf5_layer(layer: DataLayer, base: Path, context: OpenContext) -> Hdf5LayerDataset:
    spec = DatasetSpec(
        locate(base, layer.source),
        format="hdf5-list",
        root=base,
        select={top: top for top in layer.tops},
        axis=0,
    )
    try:
        stored = context.open(spec, context.opener)
    except UsageError as error:  # the settings are the net's, not the caller's
        raise DatasetError(f"in {layer.path}, {layer.title} cannot work: {error}") from None
    for field in stored.schema:
        if field.kind == "text" or field.shape is None or np.dtype(field.dtype).kind not in "iuf":
            raise DatasetError(
                f"in {layer.path}, the top {field.name!r} of {layer.title} does not hold integers "
                f"or floats of one shape; remove that top, or name {spec.path} itself"
            )
    return Hdf5LayerDataset(stored)
