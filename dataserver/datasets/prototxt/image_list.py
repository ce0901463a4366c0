"""An ImageData layer's list, read by Caffe's rules and not by those of other list files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dataserver.datasets.lists.names import first_file
from dataserver.sources.base import Progress
from dataserver.sources.files import FilesSource, Listing
from dataserver.sources.registry import Opener
from dataserver_client.common.text_files import DecodedText, read_text
from dataserver_client.errors import DatasetError

_ATOI = re.compile(r"\s*([-+]?\d+)", re.ASCII)
_PADDED = re.compile(r"(.*\S)( +)([-+]?\d+)", re.ASCII)
RULES = (
    "Each line of an ImageData list is a path, one space and a label, and root_folder goes in "
    "front with no slash added"
)


class ImageDataLine(NamedTuple):
    number: int
    name: str
    label: str


def lines(decoded: DecodedText, root_folder: str) -> Iterator[ImageDataLine]:
    """Yield the lines, ignoring blank ones and extra spaces, at which Caffe would abort."""
    for number, line in enumerate(decoded.text.split("\n"), 1):
        if line.strip():
            padded = _PADDED.fullmatch(line.rstrip())
            name, space, label = padded.groups() if padded else line.rpartition(" ")
            written = decoded.encoding.file_name(name if space else line)
            yield ImageDataLine(number, root_folder + written, label)


def open_listed(
    path: Path, root_folder: str, base: Path, encoding: str | None, opener: Opener
) -> FilesSource:
    """Index the list, with a `labels` column and the first odd label as `odd_labels` metadata."""
    variant = "ImageData", root_folder, encoding

    def build() -> FilesSource:
        def fill(listing: Listing) -> None:
            _fill(listing, path, root_folder, encoding, opener.progress)

        return FilesSource(path, base, fill, opener.progress, variant)

    return opener.open(path, build, base, *variant)


def _fill(
    listing: Listing, path: Path, root_folder: str, encoding: str | None, progress: Progress
) -> None:
    listing.watch(path)
    labels: list[int] = []
    decoded = read_text(path, encoding)
    listing.metadata["warnings"] = decoded.warnings
    for line in lines(decoded, root_folder):
        if not len(labels) % 1000:
            progress("checking listed files", len(labels), None)
        listing.add(*_file(listing.base, line, path))
        digits = _ATOI.match(line.label)
        label = int(digits[1][:20]) if digits else 0
        if not -(1 << 31) <= label < 1 << 31:
            raise DatasetError(f"line {line.number} of {path} has a label beyond 32 bits; lower it")
        if digits is None or digits[0] != line.label:
            listing.metadata.setdefault("odd_labels", [line.number, ascii(line.label), label])
        labels.append(label)
    if not labels:
        raise DatasetError(f"{path} lists no images. {RULES}")
    listing.columns["labels"] = np.array(labels, np.int32)


def _file(base: Path, line: ImageDataLine, path: Path) -> tuple[str, os.stat_result]:
    if found := first_file(os.fspath(base), (line.name, line.name.replace("\\", "/"))):
        return found
    raise DatasetError(
        f"line {line.number} of {path} leads to {line.name!r}, but from {base} there is no such "
        f"file. {RULES}"
    )
