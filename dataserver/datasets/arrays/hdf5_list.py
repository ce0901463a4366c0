"""A text file that names HDF5 files, as Caffe's does, or NumPy files."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from dataserver.datasets.arrays.hdf5 import is_hdf5
from dataserver.datasets.arrays.many_files import NUMPY_SUFFIXES
from dataserver.datasets.context import OpenContext
from dataserver_client.common.text_files import DecodedText, read_text
from dataserver_client.errors import DatasetError

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
_HEAD_BYTES = 4096


def recognises(context: OpenContext) -> bool:
    bases = _bases(context)
    return any(
        _has_suffix(line) or any(_names_hdf5(base / line) for base in bases)
        for line in _first_lines(context)
    )


def names_numpy_files(context: OpenContext) -> bool:
    """Whether each line names one NumPy file. A line with more than that belongs to a table."""
    bases = _bases(context)
    return any(
        line.lower().endswith(NUMPY_SUFFIXES)
        and (not re.search(r"[\s,;|]", line) or any(os.path.isfile(x / line) for x in bases))
        for line in _first_lines(context)
    )


def _first_lines(context: OpenContext) -> list[str]:
    """Return two lines, as the first may be a title. A file that is not text has none."""
    if not os.path.isfile(context.path):
        return []
    head = read_text(context.path, None, _HEAD_BYTES)
    return list(takewhile(lambda x: "\0" not in x, (line for _, line in islice(_lines(head), 2))))


def listed_files(context: OpenContext) -> tuple[list[Path], list[str]]:
    """Return the listed files, and any warnings. All paths start where the first does."""
    bases, files = _bases(context), []
    listing = read_text(context.path, context.spec.encoding)
    for place, (number, line) in enumerate(_lines(listing)):
        # Caffe splits at any white space, but a line that names one file is surely meant so.
        readings = ((base, names) for names in ([line], line.split()) for base in bases)
        for base, names in readings:
            if all(os.path.isfile(base / name) for name in names):
                bases = bases if os.path.isabs(names[0]) else [base]
                files += [base / name for name in names]
                break
        else:
            if (
                place == 0
                and not line.lower().endswith((*_SUFFIXES, *NUMPY_SUFFIXES))
                and "/" not in line
            ):
                continue
            raise DatasetError(
                f"line {number} of {context.path} names {line[:200]!r}, which is not a file under "
                f"{' or '.join(map(str, bases))}. Set `root` to where its paths start"
            )
    if not files:
        raise DatasetError(f"{context.path} names no files; put one path on each line")
    return files, listing.warnings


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


def _lines(listing: DecodedText) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(listing.text.split("\n"), 1):
        if (line := line.strip().strip("\"'").replace("\\", "/")) and not line.startswith("#"):
            yield number, listing.encoding.file_name(line)
