"""Tells the user what a waiting loader is waiting for."""

import logging
import sys
import time

from dataserver_client.common.text import printable
from dataserver_client.protocol.messages import Alive

log = logging.getLogger("dataserver")

_BAR_WIDTH = 24
_LOG_EVERY_S = 10.0


class ProgressLine:
    """Draws a bar on a terminal, and elsewhere logs a line now and then."""

    def __init__(self) -> None:
        self._drawn = False
        self._next_log: float | None = None

    def show(self, alive: Alive) -> None:
        if not alive.doing:
            return
        count = f"{alive.done:,}" if alive.done else ""
        if alive.total:
            filled = max(0, min(_BAR_WIDTH * alive.done // alive.total, _BAR_WIDTH))
            count = f"[{'#' * filled:-<{_BAR_WIDTH}}] {alive.done:,} of {alive.total:,}"
        line = f"dataserver: {printable(alive.doing)} {count}"
        now = time.monotonic()
        if sys.stderr and sys.stderr.isatty():
            self._drawn = True
            sys.stderr.write(f"\r\x1b[K{line}")
            sys.stderr.flush()
        elif self._next_log is None:
            self._next_log = now + 2.0
        elif now >= self._next_log:
            self._next_log = now + _LOG_EVERY_S
            log.warning("%s", line)

    def finish(self) -> None:
        self._next_log = None
        if self._drawn:
            self._drawn = False
            sys.stderr.write("\r\x1b[K")
