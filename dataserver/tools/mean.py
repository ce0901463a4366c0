"""The mean image of a dataset, as Caffe's compute_image_mean makes it but with exact sums."""

import io
import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from dataserver.codecs import notes
from dataserver.codecs.blob import mean_blob
from dataserver.codecs.images import all_pixels
from dataserver.datasets import prototxt
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.caffe import CaffeDataset
from dataserver.datasets.catalog import open_dataset
from dataserver.datasets.context import OpenContext
from dataserver.datasets.prototxt.images import DatumsDecoder
from dataserver.sources.base import Progress, fetch
from dataserver.sources.registry import Opener
from dataserver.sources.scratch import new_output
from dataserver_client.common.schema import Array, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError, ReadError, UsageError
from dataserver_client.spec import DatasetSpec

log = logging.getLogger("dataserver")

_BYTES_AT_ONCE = 16 << 20
_MAX_RECORDS_AT_ONCE = 1024
_SUFFIXES = (".binaryproto", ".npy")


class _ImageSum:
    """Adds up (rows, height, width, channels) blocks. Grey images count in all three colours."""

    def __init__(self) -> None:
        self.total: Array | None = None

    def add(self, block: Array) -> None:
        if block.dtype.kind not in "biuf":
            raise BadRecordError(f"it holds {block.dtype} values, which have no mean image")
        # Doubles add whole numbers exactly up to 2^53, which is 35 trillion 8-bit images.
        part = block[0] if len(block) == 1 else block.sum(axis=0, dtype=np.float64)
        if self.total is None:
            self.total = part.astype(np.float64)
            return
        old, new = self.total.shape, part.shape
        if old[:2] != new[:2] or (old[2] != new[2] and {old[2], new[2]} != {1, 3}):
            raise BadRecordError(
                f"it is {_shape_text(new)} (channels x height x width), but the images before it "
                f"are {_shape_text(old)}. A mean image needs images of one size, which "
                "`dataserver pack --resize WxH` can make"
            )
        if old[2] < new[2]:
            self.total = self.total.repeat(3, axis=2)
        self.total += part


def _shape_text(shape: tuple[int, ...]) -> str:
    return f"{shape[2]}x{shape[0]}x{shape[1]}"


def write_mean(
    spec: DatasetSpec, out: str | os.PathLike[str], progress: Progress | None = None
) -> tuple[Array, int]:
    """Write the new file `out`, which appears only once it is complete.

    Returns the (channels, height, width) float64 mean, in BGR order, and the number of records.
    """
    out = Path(out).expanduser().absolute()
    if out.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"the name {out.name} must end in {' or '.join(_SUFFIXES)}")
    with new_output(out) as draft:  # This comes first, so that a wrong folder fails at once.
        mean, count = _mean_of(spec, progress)
        with draft.open("wb") as file:
            file.write(_npy(mean) if out.suffix.lower() == ".npy" else mean_blob(mean))
            file.flush()
            os.fsync(file.fileno())
    return mean, count


def _npy(mean: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, mean)
    return file.getvalue()


def _mean_of(spec: DatasetSpec, progress: Progress | None) -> tuple[Array, int]:
    summed = _ImageSum()
    notes.pending.clear()
    try:
        with Opener(progress=progress) as opener:
            dataset, decoder, field = _open(spec, opener)
            done, step = 0, 1
            while done < dataset.length:
                opener.progress("averaging", done, dataset.length)
                records = np.arange(done, min(done + step, dataset.length))
                _add(summed, dataset, decoder, field, records)
                assert summed.total is not None
                done += len(records)
                step = min(_BYTES_AT_ONCE // summed.total.size + 1, _MAX_RECORDS_AT_ONCE)
    except OSError as error:
        raise ReadError(f"cannot read {spec.path}: {error}") from error
    if summed.total is None:
        raise DatasetError(f"{spec.path} has no records; name a dataset of images")
    for note in sorted(notes.pending):
        log.warning("%s", note)
    return np.ascontiguousarray(summed.total.transpose(2, 0, 1)) / done, done


def _open(spec: DatasetSpec, opener: Opener) -> tuple[Dataset, Decoder, Field]:
    if spec.path and prototxt.is_prototxt(spec.path):
        path = Path(spec.path).expanduser().absolute()
        if spec.phase is None and "train" in prototxt.datasets_of(path):
            spec = replace(spec, phase="train")
        dataset = prototxt.open_untransformed(OpenContext(path, spec, opener, open_dataset))
    else:
        dataset = open_dataset(spec, opener)
    field = next((field for field in dataset.schema if field.kind == "image"), None)
    if field is None:
        names = ", ".join(field.name for field in dataset.schema)
        raise DatasetError(f"{spec.path} has no images, only {names}; name a dataset of images")
    if isinstance(dataset, CaffeDataset):  # Its own decoder would convert to RGB.
        decoder = DatumsDecoder((field.name,), "native", spec.exif_orientation)
        return dataset, decoder, replace(field, color="bgr")
    dataset = dataset.only([field.name])
    return dataset, dataset.decoder(), field


def _add(
    summed: _ImageSum, dataset: Dataset, decoder: Decoder, field: Field, records: Indices
) -> None:
    try:
        reads = [fetch(read.source, read.entries) for read in dataset.reads(records)]
        column = decoder(records, reads)[field.name]
    except BadRecordError as error:
        if len(records) == 1:
            raise _with_record(error, dataset, records) from None
        for half in np.array_split(records, 2):
            _add(summed, dataset, decoder, field, half)
        return
    for row in range(1 if isinstance(column, np.ndarray) else len(column)):
        try:
            block = column if isinstance(column, np.ndarray) else all_pixels(column[row])[None]
            summed.add(_in_caffe_order(block, field))
        except BadRecordError as error:
            raise _with_record(error, dataset, records[row:]) from None


def _with_record(error: BadRecordError, dataset: Dataset, records: Indices) -> BadRecordError:
    return BadRecordError(f"record {records[0]} ({dataset.keys(records[:1])[0]}): {error}")


def _in_caffe_order(block: Array, field: Field) -> Array:
    if block.shape[3] == 3 and not block.strides[3]:  # a grey file
        return block[..., :1]
    if field.color != "rgb":
        return block
    return block[..., [2, 1, 0, 3]] if block.shape[3] == 4 else block[..., ::-1]
