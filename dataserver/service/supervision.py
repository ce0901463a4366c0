"""Talks to whatever started the daemon, through signals, systemd or `serve --detach`."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable

from dataserver.engine.loop import Loop
from dataserver_client.errors import UnavailableError


def stop_on_signals(loop: Loop) -> None:
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
    for number in (signal.SIGTERM, signal.SIGINT, *hangup):
        signal.signal(number, lambda *_: loop.post(loop.stop))


class Systemd:
    """Sends sd_notify messages, if NOTIFY_SOCKET is set."""

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")  # workers must not inherit it
        watchdog = os.environ.pop("WATCHDOG_USEC", "")
        self._ping_interval_s = int(watchdog) / 4e6 if watchdog.isdecimal() else None
        self._pinged_at = 0.0

    def notify(self, state: str) -> None:
        if address := self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel,
            ):
                channel.settimeout(1.0)
                channel.sendto(state.encode(), f"\0{address[1:]}" if address[0] == "@" else address)

    def ping_watchdog(self) -> None:
        if self._ping_interval_s and time.monotonic() - self._pinged_at > self._ping_interval_s:
            self._pinged_at = time.monotonic()
            self.notify("WATCHDOG=1")


def detach() -> Callable[[], None]:
    """Continue in a child with no terminal, and return the function to call once it is ready.

    The parent then exits with 0. If the child ends first, the parent exits with the child's status.
    """
    read_end, write_end = os.pipe()
    if child := os.fork():
        os.close(write_end)
        sys.exit(_await(child, read_end))
    os.close(read_end)
    os.setsid()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def ready() -> None:
        with contextlib.suppress(OSError):
            os.write(write_end, b"\0")
        os.close(write_end)

    return ready


def _await(child: int, read_end: int) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if os.read(read_end, 1):
            return 0
    except KeyboardInterrupt:
        os.kill(child, signal.SIGTERM)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:  # the child has printed the reason
        return status
    cause = f" by signal {-status}" if status else ""
    raise UnavailableError(f"the daemon was stopped{cause} before it was ready")
