"""Logs what clients do, without letting them flood the log."""

import logging
import time
from collections import Counter

from dataserver.engine.memory import SharedBuffer
from dataserver.service.connection import Connection
from dataserver_client.protocol.messages import Made

log = logging.getLogger("dataserver.clients")

_LINES, _WINDOW_S = 60, 60.0
_MOST_CHARACTERS = 500


class LogThrottle(logging.Filter):
    """Passes a limited number of lines of each kind per minute, and counts the rest."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._since = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        self._counts[record.msg] += 1
        return self._counts[record.msg] <= _LINES

    def tick(self) -> None:
        if time.monotonic() - self._since > _WINDOW_S:
            self.flush()

    def flush(self) -> None:
        if left_out := sum(max(count - _LINES, 0) for count in self._counts.values()):
            logging.getLogger("dataserver").warning(
                "left out %d lines about clients, to keep the log short", left_out
            )
        self._counts.clear()
        self._since = time.monotonic()


def log_event(
    connection: Connection, event: str, text: str, level: int = logging.INFO, **fields: object
) -> None:
    """Log a client's event. `text` is a template of `fields`, which a JSON log also lists."""
    pid = connection.peer.pid if connection.peer else None
    fields = {"user": connection.user, "pid": pid, "dataset": connection.opening.dataset, **fields}
    fields = {k: v[:_MOST_CHARACTERS] if isinstance(v, str) else v for k, v in fields.items()}
    who = "%(user)s (pid %(pid)s) " if pid else "%(user)s "
    log.log(level, who + text, fields, extra={"facts": {"event": event, **fields}})


class LoggingConnection(Connection):
    """Logs the bad records that pass through it."""

    def send_made(
        self, made: Made, slot: int, buffer: SharedBuffer | None, size: int, persistent: bool
    ) -> None:
        super().send_made(made, slot, buffer, size, persistent)
        for row in made.bad:
            text = "met the bad record %(key)s in %(dataset)s: %(reason)s"
            log_event(self, "bad_record", text, logging.WARNING, key=row.key, reason=row.reason)
