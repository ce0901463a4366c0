"""Escapes names that come from data, so that they cannot control a terminal or forge a line.

Every DataServerError and every record of the "dataserver" logger is escaped here, so code that
builds a message puts names into it as they are. Escaping a second time changes nothing.
"""

import logging
import re

_INDENT = "    "
_TRACEBACK = re.compile(
    r"\n(?= *(?:Original |\+ Exception Group )?Traceback \(most recent call last\):\n)"
)


def printable(text: str) -> str:
    """One line, with nothing that a terminal or a log would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def message_lines(message: str) -> list[str]:
    """A message as one printable line, followed by the lines of its traceback if it has one.

    A traceback can quote a name and a name can imitate a traceback, so those lines are all
    indented: no name can put text at the start of a line.
    """
    head, *traceback = _TRACEBACK.split(message, maxsplit=1)
    return [printable(head), *(_indented(traceback[0]) if traceback else ())]


def escaped(message: str) -> str:
    return "\n".join(message_lines(message))


def _indented(traceback: str) -> list[str]:
    lines = [printable(line) for line in traceback.rstrip("\n").split("\n")]
    if lines[0].startswith(_INDENT):
        return [line if line.startswith(_INDENT) else _INDENT + line for line in lines]
    return [_INDENT + line for line in lines]


def _escape_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (safe := escaped(message)) != message:
        record.msg, record.args = safe, ()
    if record.exc_info:
        record.exc_text = "\n".join(_indented(logging.Formatter().formatException(record.exc_info)))
    return True


# A logger's filter does not see its children's records, so all modules log under this one name.
logging.getLogger("dataserver").addFilter(_escape_record)
