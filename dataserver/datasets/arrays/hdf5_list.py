"""Caffe's text file that names HDF5 files."""

import codecs
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dataserver.datasets.arrays.hdf5 import is_hdf5
from dataserver.datasets.context import OpenContext
from dataserver_client.errors import DatasetError

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
_HEAD_BYTES = 4096


def recognises(context: OpenContext) -> bool:
    if not context.path.is_file():
        return False
    bases = _bases(context)
    for _, line in islice(_lines(context.path, _HEAD_BYTES), 2):  # the first may be a title
        if "\0" in line:
            return False
        if _has_suffix(line) or any(_names_hdf5(base / line) for base in bases):
            return True
    return False


def listed_files(context: OpenContext) -> list[Path]:
    """Return the listed files. The base folder that holds the first is used for all."""
    bases, files = _bases(context), []
    for place, (number, line) in enumerate(_lines(context.path)):
        # Caffe splits at any white space, but a line that names one file is surely meant so.
        readings = ((base, names) for names in ([line], line.split()) for base in bases)
        for base, names in readings:
            if all(os.path.isfile(base / name) for name in names):
                bases = bases if os.path.isabs(names[0]) else [base]
                files += [base / name for name in names]
                break
        else:
            if place == 0 and not _has_suffix(line) and "/" not in line:
                continue
            raise DatasetError(
                f"line {number} of {context.path} names {line[:200]!r}, which is not a file under "
                f"{' or '.join(map(str, bases))}. Set `root` to where its paths start"
            )
    if not files:
        raise DatasetError(f"{context.path} names no HDF5 files; put one path on each line")
    for file in files:
        if not is_hdf5(file):
            raise DatasetError(f"{context.path} names {file}, which is not an HDF5 file")
    return files


def _bases(context: OpenContext) -> list[Path]:
    if context.spec.root is not None:
        return [Path(context.spec.root).expanduser().absolute()]
    bases = [context.path.parent, context.path.resolve().parent]
    with suppress(FileNotFoundError):  # a daemon can outlive the folder that it was started in
        bases.append(Path.cwd())
    return list(dict.fromkeys(bases))


def _has_suffix(line: str) -> bool:
    return line.lower().endswith(_SUFFIXES)


def _names_hdf5(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and is_hdf5(path)


def _lines(path: Path, most_bytes: int = -1) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        content = file.read(most_bytes)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        text = os.fsdecode(content.removeprefix(codecs.BOM_UTF8))
    for number, line in enumerate(text.splitlines(), 1):
        if (line := line.strip().strip("\"'").replace("\\", "/")) and not line.startswith("#"):
            yield number, line
