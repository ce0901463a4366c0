"""The daemon and whoever started it: signals, systemd and `serve --detach`."""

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
    """Speaks sd_notify, if NOTIFY_SOCKET is set."""

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")  # workers must not speak for us
        watchdog = os.environ.pop("WATCHDOG_USEC", "")
        self._beat_s = int(watchdog) / 4e6 if watchdog.isdecimal() else None
        self._beaten_at = 0.0

    def tell(self, state: str) -> None:
        if address := self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel,
            ):
                channel.settimeout(1.0)
                channel.sendto(state.encode(), f"\0{address[1:]}" if address[0] == "@" else address)

    def beat(self) -> None:
        if self._beat_s and time.monotonic() - self._beaten_at > self._beat_s:
            self._beaten_at = time.monotonic()
            self.tell("WATCHDOG=1")


def detach() -> Callable[[], None]:
    """Go on in a child with no terminal. Returns what it must call once it is ready.

    The parent then exits with 0; if the child ends first, with the child's status.
    """
    waiting, telling = os.pipe()
    if child := os.fork():
        os.close(telling)
        sys.exit(_await(child, waiting))
    os.close(waiting)
    os.setsid()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def ready() -> None:
        with contextlib.suppress(OSError):
            os.write(telling, b"\0")
        os.close(telling)

    return ready


def _await(child: int, waiting: int) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if os.read(waiting, 1):
            return 0
    except KeyboardInterrupt:
        os.kill(child, signal.SIGTERM)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:  # it has said why
        return status
    cause = f" by signal {-status}" if status else ""
    raise UnavailableError(f"the daemon was stopped{cause} before it was ready")
