"""The files of a local endpoint: a ZeroMQ socket, one that carries descriptors, and a lock."""

import contextlib
import logging
import os
import socket
import stat
from pathlib import Path

import zmq

from dataserver_client.connection import endpoints
from dataserver_client.errors import AccessError, DataServerError, UnavailableError, UsageError

log = logging.getLogger("dataserver")


class LocalSockets:
    """Makes and removes an endpoint's socket files, but only while it holds the lock file."""

    def __init__(
        self, router: "zmq.Socket[bytes]", path: str, group: str | None, lock: int | None
    ) -> None:
        self.plain = socket.socket(socket.AF_UNIX)
        self._router = router
        self._path = path
        self._paths = path, endpoints.slot_socket_path(path)
        self._private = is_private(path)
        self._group = None if self._private else group
        self._lock = lock
        self._bound: list[tuple[int, int] | None] = []
        self._missed = False

    def bind(self) -> None:
        endpoint = f"ipc://{self._path}"
        if not self._has_lock():
            self._unlock()
            self._lock = endpoints.try_lock(self._path)
        if self._lock is None:
            raise UnavailableError(
                f"a daemon is already listening on {endpoint}. Stop it with `dataserver stop "
                f"--server {endpoint}`, or choose another endpoint with --listen"
            )
        if self._in_place():
            return
        for stale in filter(os.path.lexists, self._paths):
            if not stat.S_ISSOCK(os.lstat(stale).st_mode):  # ZeroMQ would replace it
                raise UsageError(f"{stale} exists and is not a socket. Choose another endpoint")
            os.unlink(stale)
        plain, earlier = socket.socket(socket.AF_UNIX), self.plain
        plain.setblocking(False)
        mask = os.umask(0o177)  # private from the first moment
        try:
            self._router.bind(endpoint)  # undoing an earlier bind would cut its connections
            plain.bind(self._paths[1])
            plain.listen(1024)
            self.plain, plain = plain, earlier
        finally:
            os.umask(mask)
            plain.close()
            self._bound = list(map(_identity, self._paths))
        if self._group is not None:
            _open_to_group(self._paths, self._group)

    def lost(self) -> bool:
        """Whether files were missing at two calls in a row, so that their removal has finished."""
        before, self._missed = self._missed, not (self._has_lock() and self._in_place())
        return before and self._missed

    def restore(self) -> None:
        """Make the files again, unless another daemon has. This may replace `plain`."""
        with contextlib.suppress(OSError, zmq.ZMQError, DataServerError):
            if self._private:
                endpoints.private_folder(Path(self._path).parent)
            self.bind()

    def close(self) -> None:
        self.plain.close()
        if self._has_lock():
            own = zip(self._paths, self._bound, strict=False)
            paths = [path for path, identity in own if _identity(path) == identity]
            for path in (*paths, endpoints.lock_path(self._path)):
                with contextlib.suppress(OSError):
                    os.unlink(path)
        self._unlock()

    def _in_place(self) -> bool:
        return None not in self._bound and self._bound == list(map(_identity, self._paths))

    def _has_lock(self) -> bool:
        if self._lock is None:
            return False
        status = os.fstat(self._lock)
        return _identity(endpoints.lock_path(self._path)) == (status.st_dev, status.st_ino)

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_private(path: str) -> bool:
    """Whether a socket is in the runtime folder, and no group can enter that."""
    try:
        folder = endpoints.runtime_folder()
        return Path(path).parent == folder and not folder.stat().st_mode & 0o011
    except (OSError, AccessError):
        return False


def _open_to_group(paths: tuple[str, ...], group: str) -> None:
    import grp

    try:
        number = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
        for path in paths:
            os.chown(path, -1, number)
            os.chmod(path, 0o660)
    except (KeyError, OverflowError, ValueError, PermissionError):
        raise UsageError(
            f"`group` is {group!r}, which is not one of this user's groups. `id` lists them"
        ) from None
    for folder in Path(paths[0]).resolve().parents:
        status = folder.stat()
        if not status.st_mode & (stat.S_IXGRP if status.st_gid == number else stat.S_IXOTH):
            log.warning(
                "group %s cannot reach the socket until it has permission to enter %s",
                group,
                folder,
            )
