"""Reads a whole batch of values from one file, or of whole files, in one call."""

import errno
import os
import stat
from contextlib import suppress
from itertools import pairwise

import numpy as np

from dataserver.native import extension
from dataserver_client.common.schema import Bytes, Indices

_LAST_OFFSET = 2**63 - 1


def gather(fd: int, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices) -> None:
    """Put the file's bytes [offsets[i], offsets[i] + sizes[i]) at `into[starts[i]:]`.

    Entries may repeat and come in any order; nothing else in `into` changes. Raises EOFError
    if the file is too short and OSError if a read fails.
    """
    offsets, sizes, starts = _columns(offsets, sizes, starts)
    if extension.compiled:
        extension.compiled.gather(fd, offsets, sizes, into, starts)
        return
    view = _target(into, sizes, starts)
    if (offsets < 0).any() or (offsets > _LAST_OFFSET - sizes).any():
        raise ValueError("an offset is out of range")
    order = np.argsort(offsets)
    entries = np.stack([offsets, sizes, starts], axis=1)[order[sizes[order] > 0]].tolist()
    if hasattr(os, "RWF_NOWAIT"):
        entries = [entry for entry in entries if not _read_cached(fd, view, *entry)]
    for offset, size, start in entries:
        if not _fill(fd, view[start : start + size], offset):
            raise EOFError(f"the file ends before byte {offset + size}")


def gather_files(
    names: Bytes, files: Indices, offsets: Indices, sizes: Indices, into: Bytes, starts: Indices
) -> int:
    """Like `gather`, from many files, of which one is open at a time.

    `files[i]` has four numbers: the offset in `names` of the path of entry i's file, and that
    file's `identity_of`. Returns -1, or an i whose file is missing, has changed, or is too short.
    """
    offsets, sizes, starts = _columns(offsets, sizes, starts)
    if files.shape != (len(sizes), 4):
        raise ValueError("each entry needs its file's four numbers")
    order = np.argsort(files[:, 0], kind="stable")
    files, offsets, sizes, starts = files[order], offsets[order], sizes[order], starts[order]
    # An editable install keeps its old extension until it is built again.
    if compiled := getattr(extension.compiled, "gather_files", None):
        wrong = compiled(names, files, offsets, sizes, into, starts)
        return -1 if wrong < 0 else int(order[wrong])
    for first, end in pairwise([*np.flatnonzero(np.diff(files[:, 0], prepend=-1)), len(files)]):
        name, *identity = files[first].tolist()
        try:
            fd = os.open(_path_at(names, name), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                gather(fd, offsets[first:end], sizes[first:end], into, starts[first:end])
                if identity_of(os.fstat(fd)) != tuple(identity):
                    return int(order[first])
            finally:
                os.close(fd)
        except (EOFError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return int(order[first])
    return -1


def identity_of(status: os.stat_result) -> tuple[int, int, int]:
    """Return a file's inode, size and mtime, which a chmod or a new link leaves as they are."""
    return _wrapped(status.st_ino), status.st_size, modified_at(status)


def read_files(
    directory_fd: int,
    names: Bytes,
    name_starts: Indices,
    sizes: Indices,
    into: Bytes,
    starts: Indices,
    times: Indices | None = None,
) -> int:
    """Put the whole file whose path is at `names[name_starts[i]:]` at `into[starts[i]:]`.

    A path ends at a NUL, and is absolute or relative to `directory_fd`. Returns -1, or the first
    i whose file is missing, is not a regular file, is not `sizes[i]` long, or was not last
    modified at `times[i]` nanoseconds. Other failures raise OSError with the path.
    """
    name_starts, sizes, starts = _columns(name_starts, sizes, starts)
    times = None if times is None else _columns(times, sizes)[0]
    if extension.compiled:
        changed: int = extension.compiled.read_files(
            directory_fd, names, name_starts, sizes, into, starts, times
        )
        return changed
    view = _target(into, sizes, starts)
    paths = [_path_at(names, start) for start in name_starts.tolist()]
    for i, (size, start) in enumerate(zip(sizes.tolist(), starts.tolist(), strict=True)):
        try:
            modified = None if times is None else int(times[i])
            if not _read_file(directory_fd, paths[i], view[start : start + size], modified):
                return i
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                return i
            raise OSError(error.errno, error.strerror, os.fsdecode(paths[i])) from None
    return -1


def stat_files(directory_fd: int, names: Bytes, name_starts: Indices) -> Indices:
    """Return each file's `state_of`, or -1s if stat fails. Paths are as for `read_files`."""
    (name_starts,) = _columns(name_starts)
    states = np.full((len(name_starts), 3), -1, np.int64)
    # An editable install keeps its old extension until it is built again.
    if compiled := getattr(extension.compiled, "stat_files", None):
        compiled(directory_fd, names, name_starts, states)
        return states
    for row, start in enumerate(name_starts.tolist()):
        with suppress(OSError):
            states[row] = state_of(os.stat(_path_at(names, start), dir_fd=directory_fd))
    return states


def state_of(status: os.stat_result) -> tuple[int, int, int]:
    """Return a file's size, mtime and ctime. Archives and copies can restore only the mtime."""
    return status.st_size, modified_at(status), _wrapped(status.st_ctime_ns)


def modified_at(status: os.stat_result) -> int:
    """Return the mtime in nanoseconds, wrapped into an int64."""
    return _wrapped(status.st_mtime_ns)


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _columns(*columns: Indices) -> list[Indices]:
    arrays = [np.ascontiguousarray(column, np.int64) for column in columns]
    if any(array.shape != (len(arrays[0]),) for array in arrays):
        raise ValueError("the index arrays must be one-dimensional and equally long")
    return arrays


def _target(into: Bytes, sizes: Indices, starts: Indices) -> memoryview:
    view = into.data if isinstance(into, np.ndarray) else memoryview(into)
    if view.readonly or not view.c_contiguous:
        raise ValueError("the target must be writable and contiguous")
    if (sizes < 0).any() or (starts < 0).any() or (starts > view.nbytes - sizes).any():
        raise ValueError("an entry lies outside the target")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _read_cached(fd: int, view: memoryview, offset: int, size: int, start: int) -> bool:
    """Read an entry if the page cache holds it; if not, have the kernel start fetching it."""
    try:
        if os.preadv(fd, [view[start : start + size]], offset, os.RWF_NOWAIT) == size:
            return True
    except OSError:
        pass  # The blocking read will report a real error.
    os.posix_fadvise(fd, offset, size, os.POSIX_FADV_WILLNEED)
    return False


def _fill(fd: int, view: memoryview, offset: int) -> bool:
    done = 0
    while done < len(view):
        count = os.preadv(fd, [view[done:]], offset + done)
        if not count:
            return False
        done += count
    return True


def _path_at(names: Bytes, start: int) -> bytes:
    length = 256
    while 0 <= start < len(names):
        path, terminator, _ = bytes(names[start : start + length]).partition(b"\0")
        if terminator:
            return path
        if start + length >= len(names):
            break
        length *= 4
    raise ValueError("a name lies outside the names or lacks its NUL")


def _read_file(directory_fd: int, path: bytes, view: memoryview, modified: int | None) -> bool:
    # Without O_NONBLOCK, opening a FIFO would wait for a writer.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=directory_fd)
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode) or not _fill(fd, view, 0):
            return False
        status = os.fstat(fd)  # Doing this after the read also catches a write during it.
        return status.st_size == len(view) and modified in (None, modified_at(status))
    finally:
        os.close(fd)
