"""Private folders that do not pile up, even when their owners are killed."""

import fcntl
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dataserver_client.errors import DatasetError, UsageError


class Scratch:
    """A new folder in `parent`, locked for as long as its owner lives.

    Making one removes those beside it whose owners have died.
    """

    def __init__(self, parent: Path) -> None:
        # A shared disk may not share its locks, so each host removes only its own folders.
        prefix = f".dataserver-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
        for abandoned in parent.glob(prefix + "*"):
            with suppress(OSError):
                _remove_if_unlocked(abandoned)
        while True:  # another process may remove the folder just before it is locked
            self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            with suppress(FileNotFoundError):
                self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                with suppress(OSError):  # where locking fails, nobody removes folders either
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
                if self.path.exists():
                    return
                os.close(self._lock)

    def close(self) -> None:
        if self._lock >= 0:
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._lock)
            self._lock = -1

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.close()


def _remove_if_unlocked(folder: Path) -> None:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
    finally:
        os.close(lock)


def refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise UsageError(f"{out} exists already; remove it, or choose another name")


@contextmanager
def new_output(out: Path, write_error: type[Exception] = OSError) -> Iterator[Path]:
    """Yield a path to write to, and rename it to the new `out` once it is complete."""
    refuse_existing(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with Scratch(out.parent) as scratch:
            yield scratch / "output"
            refuse_existing(out)
            (scratch / "output").rename(out)
    except (OSError, write_error) as error:
        raise DatasetError(
            f"cannot write {out}: {error}; check that its folder is writable and that the disk "
            "has room"
        ) from error
