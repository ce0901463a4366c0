"""A list file as a dataset: one or more images a line, and perhaps a label."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from dataserver.datasets import image_files
from dataserver.datasets.base import Dataset
from dataserver.datasets.context import Format, OpenContext
from dataserver.datasets.image_files import CLASS_LABEL, FilesDecoder, ImageFilesDataset, Labels
from dataserver.datasets.list_file import ListFile
from dataserver.sources.base import Progress
from dataserver.sources.files import FilesSource, Listing
from dataserver.sources.index import Index
from dataserver_client.common.schema import Array, Field
from dataserver_client.errors import DatasetError

log = logging.getLogger("dataserver")

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBERS = re.compile(rf"{_NUMBER}(?:\s+{_NUMBER})*", re.ASCII)
# Numbers whose commas or dots could be read in two ways.
_LOCAL_NUMBER = re.compile(r"[-+]?\d[\d.,]*,\d[\d.,]*|[-+]?\d+(?:\.\d{3}){2,}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


def recognises(context: OpenContext) -> bool:
    return context.path.is_file() and context.database is None and _list_file(context).names_images


def open_list(context: OpenContext) -> Dataset:
    lines = _list_file(context) if context.path.is_file() else None
    if lines is None or not lines.names_images:
        raise DatasetError(f"{context.path} is not a list of image files; leave out `format`")
    format, progress = context.spec.format or "list", context.opener.progress

    def build() -> FilesSource:
        def fill(listing: Listing) -> None:
            _fill(listing, lines, format == "text-list", progress)

        return FilesSource(context.path, lines.base, fill, progress, [format])

    source = context.opener.open(context.path, build, format, lines.base)
    count = source.index.metadata["images"]
    images = ("image", *(f"image{number}" for number in range(2, count + 1)))
    label, labels = _label_field(source.index)
    decoder = FilesDecoder(images, labels, context.spec.exif_orientation)
    facts: dict[str, object] = {"root": os.fspath(lines.base)}
    if context.spec.root is None and lines.base not in _own_folders(context.path):
        warning = (
            f"its paths are not found beside it, so they start at the working directory, "
            f"{lines.base}; set `root` to be independent of where the daemon is started"
        )
        log.warning("%s: %s", context.path, warning)
        facts["warnings"] = [warning]
    return ImageFilesDataset(format, source, decoder, label, facts)


FORMATS = {"list": Format(recognises, open_list), "text-list": Format(None, open_list)}


def _own_folders(path: Path) -> list[Path]:
    return [path.parent.resolve(), path.resolve().parent]


def _list_file(context: OpenContext) -> ListFile:
    if context.spec.root is None:
        bases = _own_folders(context.path)
        with suppress(FileNotFoundError):  # a daemon can outlive its working directory
            bases.append(Path.cwd())
    else:
        bases = [Path(os.path.expanduser(context.spec.root))]
        if not bases[0].is_dir():
            raise DatasetError(f"the root {bases[0]} is not a folder; check the `root` setting")
    return ListFile(context.path, list(dict.fromkeys(base.resolve() for base in bases)))


def _fill(listing: Listing, lines: ListFile, as_text: bool, progress: Progress) -> None:
    listing.watch(lines.path)
    labels: list[str] = []
    numbers = []
    for row in lines.rows():
        if not len(labels) % 1000:
            progress("checking listed files", len(labels), None)
        for file in row.files:
            listing.add(*file)
        labels.append(row.label)
        numbers.append(row.line)
    count = listing.metadata["images"] = len(lines.path_columns)
    if not as_text and not any(labels):
        if count > 1:
            listing.metadata["label"] = None
            return
        labels = ["0"] * len(labels)
    values = None if as_text else _as_numbers(labels, numbers, lines.path)
    if values is None:
        encoded = [label.encode() for label in labels]
        listing.metadata["label"] = "text"
        listing.columns["label_text"] = np.frombuffer(b"".join(encoded), np.uint8)
        listing.columns["label_bounds"] = _narrowed(np.cumsum([0, *map(len, encoded)]))
    else:
        listing.metadata["label"] = list(values.shape[1:])
        listing.columns["labels"] = values.ravel()


def _as_numbers(labels: list[str], lines: list[int], path: Path) -> Array | None:
    """Parse the labels, or return None if they are text. Rare text among numbers is an error."""
    widths = {label: _count_numbers(label) for label in set(labels)}
    counts = np.array([widths[label] for label in labels])
    given = sum(map(bool, labels))
    local = sum(bool(_LOCAL_NUMBER.fullmatch(labels[row])) for row in np.flatnonzero(counts == 0))
    if 2 * (np.count_nonzero(counts) + local) <= given:
        return None
    width = int(np.bincount(counts, minlength=2)[1:].argmax()) + 1
    if (counts != width).any():
        row = int((counts != width).argmax())
        found = f"the label {labels[row]!r}" if labels[row] else "no label"
        wanted = "a plain number like 1234 or 0.5" if width == 1 else f"{width} plain numbers"
        raise DatasetError(
            f"line {lines[row]} of {path} has {found}, where {wanted} is expected; correct it, "
            'or set format = "text-list" to serve all labels as text'
        )
    dotted = [row for row, label in enumerate(labels) if "." in label]
    if 0 < len(dotted) < len(labels) and all(_GROUPED.fullmatch(labels[row]) for row in dotted):
        label = labels[dotted[0]]
        raise DatasetError(
            f"line {lines[dotted[0]]} of {path} has the label {label} among whole numbers, which "
            f"can be read in two ways; write {label.replace('.', '')} or {label}0"
        )
    words = " ".join(labels).split()
    try:
        values = _narrowed(np.array(words, np.int64))
    except (ValueError, OverflowError):
        values = np.array(words, np.float64)
        largest = np.abs(values).max()
        if largest >= 2**53:  # such large values are identifiers, which floats would round
            return None
        whole = (values == values.round()).all()
        values = _narrowed(values.astype(np.int64)) if whole else values.astype(np.float32)
    return values if width == 1 else values.reshape(-1, width)


def _count_numbers(label: str) -> int:
    return len(label.split()) if _NUMBERS.fullmatch(label) else 0


def _narrowed(values: Array) -> Array:
    largest = max(int(values.max()), -int(values.min()) - 1)
    return values.astype(np.min_scalar_type(-largest - 1))


def _label_field(index: Index) -> tuple[Field | None, Labels | None]:
    shape = index.metadata["label"]
    if shape is None:
        return None, None
    if shape == "text":
        text, bounds = index.whole("label_text").tobytes(), np.array(index.whole("label_bounds"))
        return Field("label", "text", "str"), image_files.TextLabels(text, bounds)
    values = np.array(index.whole("labels")).reshape(-1, *shape)
    dtype = "float32" if values.dtype.kind == "f" else CLASS_LABEL.dtype
    return Field("label", "array", dtype, tuple(shape)), image_files.NumberLabels(values, dtype)
