"""Lets a worker open the same file that the trainer has open, even one that has no name."""

import codecs
import contextlib
import gc
import io
import os
import re
import stat
import sys
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

_DESCRIPTOR_NAME = re.compile(r"(^|_)(fd|fileno|descriptor)s?$")


class FileLocation(NamedTuple):
    """Identifies a file by its device and inode, so that another is never opened in its place."""

    paths: tuple[str, ...]  # its name, and the trainer's descriptor for it
    identity: tuple[int, int]

    def open(self, flags: int) -> int:
        return os.open(self.find(), flags)

    def find(self) -> str:
        """Return a path that still leads to this same file."""
        for path in self.paths:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if identity_of(path) == self.identity:
                    return path
        raise ValueError(
            f"{self.paths[0]}, which the trainer had open, has been replaced or cannot be opened "
            "again. Make a new Loader"
        )


class CheckedPath:
    """Unpickling this gives a file's path, or raises if the path leads to another file by then."""

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        location = locate_path(path) if descriptor is None else locate(descriptor, path)
        self._location = FileLocation(location.paths[:1], location.identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileLocation.find, (self._location,)


def identity_of(file: str | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def locate(descriptor: int, name: object) -> FileLocation:
    link = f"/proc/{os.getpid()}/fd/{descriptor}"
    path = os.readlink(link) if os.path.islink(link) else os.path.abspath(str(name))
    return FileLocation((path, link), identity_of(descriptor))


def locate_path(path: str) -> FileLocation:
    return FileLocation((os.path.abspath(path),), identity_of(path))


def refuse_descriptors(attributes: Mapping[str, Any]) -> None:
    """Raise for an attribute such as `fd`, since its number means another file in a worker."""
    for name in filter(_DESCRIPTOR_NAME.search, map(str, attributes)):
        value = attributes[name]
        numbers = value.values() if type(value) is dict else value
        for number in numbers if type(value) in (dict, list, tuple) else [value]:
            if type(number) is int and number > 2 and os.path.isfile(f"/proc/self/fd/{number}"):
                raise ValueError(
                    f"{name} holds the descriptor of an open file, which a worker does not "
                    "inherit; keep a file object instead, and call its fileno()"
                )


def reduce_file(file: Any) -> Any:
    """Pickle a text, buffered or raw file. A worker reopens it read-only, at the same position."""
    for stream in ("stdout", "stderr", "__stdout__", "__stderr__"):
        if file is getattr(sys, stream):
            return getattr, (sys, stream)
    if file.closed:
        return type(None), ()
    text = type(file) is io.TextIOWrapper
    binary = file.buffer if text else file
    raw = getattr(binary, "raw", binary)
    if type(raw) is not io.FileIO or not stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
        raise ValueError("it is an open stream, which cannot be opened again")
    if not file.readable():
        raise ValueError(f"{file.name} is open for writing")
    try:
        position = file.tell()
    except OSError:
        raise ValueError(
            f"the position in {file.name} is unknown after next() or a loop; use readline()"
        ) from None
    if file.writable():
        file.flush()
    options: dict[str, Any] = {"mode": "rb", "buffering": 0 if file is raw else -1}
    if text:
        options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
    return _reopen, (locate(raw.fileno(), file.name), position, options)


def _newline(file: io.TextIOWrapper) -> str | None:
    """Find the file's `newline` argument from the objects that it holds. No attribute gives it."""
    parts = gc.get_referents(file)
    for decoder in parts:
        if type(decoder) is io.IncrementalNewlineDecoder:
            state = decoder.getstate()
            decoder.reset()
            translated = decoder.decode(codecs.encode("\r\n", file.encoding), True) == "\n"
            decoder.setstate(state)
            return None if translated else ""
    for part in parts:
        if type(part) is str and part in ("\n", "\r", "\r\n"):
            return part
    raise ValueError(f"the newline mode of {file.name} is unknown")


def _reopen(location: FileLocation, position: int, options: dict[str, Any]) -> IO[Any]:
    path = location.paths[0]
    file: IO[Any] = open(path, opener=lambda _, flags: location.open(flags), **options)  # noqa: SIM115
    file.seek(position)
    return file
