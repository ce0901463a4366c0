"""A standalone daemon's log, plain or JSON. Each event is one line, whatever names it holds."""

import contextlib
import json
import logging
import os
import sys
from datetime import datetime
from pathlib import Path
from typing import TextIO

from dataserver_client.common.text import printable
from dataserver_client.errors import UsageError


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            lines += [f"    {line}" for line in self.formatException(record.exc_info).splitlines()]
        return "\n".join(map(printable, lines))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created).astimezone()
        entry = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry).replace("\x7f", "\\u007f")


class Log:
    """Logs to standard error. With a file, redirects that too, to keep what workers print."""

    def __init__(self, as_json: bool, file: Path | None) -> None:
        self._echo: logging.StreamHandler[TextIO] | None = None
        if file:
            self._divert(file)
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(JsonFormatter() if as_json else PlainFormatter())
        logging.root.addHandler(handler)
        logging.root.setLevel(logging.INFO)
        logging.captureWarnings(True)

    def _divert(self, file: Path) -> None:
        try:
            os.makedirs(file.parent, exist_ok=True)
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise UsageError(f"cannot write the log file {file}: {error.strerror}") from None
        self._echo = logging.StreamHandler(os.fdopen(os.dup(2), "w", errors="backslashreplace"))
        self._echo.setFormatter(PlainFormatter())
        logging.root.addHandler(self._echo)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)

    def stop_echoing(self) -> None:
        """Stop copying the file's lines to the standard error that the daemon started with."""
        if self._echo:
            logging.root.removeHandler(self._echo)
            with contextlib.suppress(OSError):
                self._echo.stream.close()
            self._echo = None
