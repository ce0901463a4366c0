"""Writes a folder or list of images as an LMDB that Caffe can read."""

import io
import logging
import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import lmdb
import numpy as np
import PIL.Image

from dataserver.codecs import notes
from dataserver.codecs.datum import encoded_datum, raw_datum
from dataserver.codecs.images import MAX_PIXELS, all_pixels, open_image
from dataserver.codecs.signatures import image_format
from dataserver.datasets.base import Dataset
from dataserver.datasets.catalog import open_dataset
from dataserver.datasets.image_files import CLASS_LABEL, FilesDecoder
from dataserver.sources.base import Progress, fetch
from dataserver.sources.registry import Opener
from dataserver.sources.scratch import new_output, refuse_existing
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.errors import BadRecordError, DatasetError, ReadError, UsageError
from dataserver_client.spec import DatasetSpec

_KEY_BYTES = 511
log = logging.getLogger("dataserver")

_RECORDS_AT_ONCE = 32
_TRANSACTION_BYTES = 32 << 20
_MAX_THREADS = 16


@dataclass(frozen=True)
class PackSummary:
    records: int
    bytes: int
    skipped: list[str]  # each bad image's name and what is wrong with it


@dataclass(frozen=True)
class _Converter:
    resize: int | tuple[int, int] | None
    raw: bool
    quality: int
    exif_orientation: bool

    def __post_init__(self) -> None:
        if not 1 <= self.quality <= 100:
            raise UsageError(f"quality must be from 1 to 100, not {self.quality}")
        if self.resize is not None and np.min(self.resize) < 1:
            raise UsageError(f"the size to resize to must be positive, not {self.resize}")

    def datum(self, file: Bytes, label: int) -> bytes:
        # Decode even a file that is stored unchanged, to find a bad image now and not in training.
        pixels = all_pixels(open_image(file, self.exif_orientation))
        if self.resize is None and not self.raw:
            return encoded_datum(file.tobytes(), label)
        image = self._resized(pixels)
        if self.raw:
            return raw_datum(np.asarray(image.convert("RGB"))[..., ::-1], label)
        encoded = io.BytesIO()
        if image_format(file[:32].tobytes()) == "JPEG" and max(image.size) <= 65500:
            image.save(encoded, "JPEG", quality=self.quality)
        else:
            image.save(encoded, "PNG")
        return encoded_datum(encoded.getvalue(), label)

    def _resized(self, pixels: Array) -> PIL.Image.Image:
        image = PIL.Image.fromarray(pixels[..., 0] if pixels.strides[2] == 0 else pixels)
        if isinstance(self.resize, int):
            width, height = (side * self.resize // min(image.size) for side in image.size)
        else:
            width, height = self.resize or image.size
        if width * max(height, image.height) > MAX_PIXELS:
            raise BadRecordError(f"at {width}x{height} it would have over {MAX_PIXELS:,} pixels")
        # Resize one axis at a time, as the Resize transform does.
        image = image.resize((width, image.height), PIL.Image.Resampling.BILINEAR)
        return image.resize((width, height), PIL.Image.Resampling.BILINEAR)


def pack(
    spec: DatasetSpec,
    out: str | os.PathLike[str],
    *,
    resize: int | tuple[int, int] | None = None,
    raw: bool = False,
    shuffle: bool = False,
    quality: int = 95,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> PackSummary:
    """Write the new LMDB `out`, which appears only once it is complete.

    `resize` is the shorter side, or (width, height). A resized JPEG is saved as a JPEG of this
    `quality`, and any other image as a PNG. `raw` stores BGR pixels instead of files.
    """
    converter = _Converter(resize, raw, quality, spec.exif_orientation)
    out = Path(out).expanduser().absolute()
    if out.is_dir() and not (out / "data.mdb").exists():  # Never advise removing such a folder.
        raise UsageError(f"{out} exists already; name a new folder, such as {out / 'train_lmdb'}")
    refuse_existing(out)  # Fail before the source is indexed, which may be slow.
    skipped: list[str] = []
    notes.pending.clear()
    with Opener(progress=progress) as opener:
        dataset = open_dataset(spec, opener)
        order = np.arange(dataset.length)
        if shuffle:
            np.random.default_rng(0).shuffle(order)
        labels = _labels(dataset, order, spec)
        pictures = dataset.only([dataset.schema[0].name])
        entries = _entries(
            pictures, order, labels, converter, skipped if skip_bad else None, opener.progress
        )
        with closing(entries), new_output(out, lmdb.Error) as draft:
            records = _write(draft, entries)
            if not records:
                raise BadRecordError(f"no image could be decoded; the first was {skipped[0]}")
    if notes.pending and (raw or resize is not None):
        log.warning(
            "some images have more than 8 bits, further bands or several pages, and were stored "
            "as 8-bit RGB. To keep them whole, pack without --raw and --resize"
        )
    return PackSummary(records, (out / "data.mdb").stat().st_size, skipped)


def _labels(dataset: Dataset, order: Indices, spec: DatasetSpec) -> list[int]:
    usual = [field for field in dataset.schema if not field.on_request]
    if not isinstance(dataset.only([usual[0].name] if usual else []).decoder(), FilesDecoder):
        role = usual[0].role if usual else None
        what = (
            f"holds {role}" if role in ("audio", "video") else f"has the format {dataset.format!r}"
        )
        raise UsageError(
            f"only a folder or a list of images can be packed, and {spec.path} {what}. A loader "
            "can read it without packing"
        )
    if usual[1:] != [CLASS_LABEL]:
        raise DatasetError(
            f"a Datum holds one image and one whole number, but the records of {spec.path} have "
            "other fields. Give each image one numeric label, or serve it without packing"
        )
    labelled = dataset.only(["label"])
    reads = [fetch(read.source, read.entries) for read in labelled.reads(order)]
    labels = np.asarray(labelled.decoder()(order, reads)["label"])
    if (labels != labels.astype(np.int32)).any():
        raise DatasetError(f"{spec.path} has labels too large for a Datum's 32 bits; renumber them")
    return list(map(int, labels))


def _entries(
    dataset: Dataset,
    order: Indices,
    labels: list[int],
    converter: _Converter,
    skipped: list[str] | None,
    progress: Progress,
) -> Generator[tuple[bytes, bytes], None, None]:
    """Keys and Datums in key order. A skipped image leaves a gap in the numbers, as in Caffe."""
    digits = max(8, len(str(len(order) - 1)))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for first in range(0, len(order), _RECORDS_AT_ONCE):
            progress("packing", first, len(order))
            records = order[first : first + _RECORDS_AT_ONCE]
            (read,) = dataset.reads(records)
            try:
                files = fetch(read.source, read.entries)
            except OSError as error:
                raise ReadError(f"cannot read an image of {read.source.path}: {error}") from error
            datums = [
                pool.submit(converter.datum, files[row], labels[first + row])
                for row in range(len(files))
            ]
            for row, name in enumerate(dataset.keys(records)):
                key = f"{first + row:0{digits}d}_{name}".encode()[:_KEY_BYTES]
                try:
                    yield key.decode(errors="ignore").encode(), datums[row].result()
                except BadRecordError as error:
                    if skipped is None:
                        raise BadRecordError(
                            f"{name}: {error}. Remove it, or leave it out with --skip-bad"
                        ) from None
                    skipped.append(f"{name}: {error}")
    progress("packing", len(order), len(order))


def _write(path: Path, entries: Iterator[tuple[bytes, bytes]]) -> int:
    written = 0
    with lmdb.open(os.fspath(path), map_size=1 << 20, lock=False, sync=False) as database:
        while some := _take(entries):
            while not _append(database, some):
                database.set_mapsize(2 * database.info()["map_size"])
            written += len(some)
        database.sync(True)
    return written


def _take(entries: Iterator[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    some, size = [], 0
    for entry in entries:
        some.append(entry)
        size += len(entry[1])
        if size >= _TRANSACTION_BYTES:
            break
    return some


def _append(database: lmdb.Environment, entries: list[tuple[bytes, bytes]]) -> bool:
    """Write the entries. If the map is too small, write nothing and return False."""
    try:
        with database.begin(write=True) as transaction:
            for key, value in entries:
                transaction.put(key, value, append=True)
    except lmdb.MapFullError:
        return False
    return True
