"""Escapes names that come from data, so that they cannot control a terminal or forge a line.

Every DataServerError and every record of the "dataserver" logger is escaped here, so code that
builds a message puts names into it as they are. Escaping a second time changes nothing.
A URL's password and query are removed in the same places.
"""

import logging
import re

_INDENT = "    "
_TRACEBACK = re.compile(
    r"\n(?= *(?:Original |\+ Exception Group )?Traceback \(most recent call last\):\n)"
)
# In a daemon's endpoint, what stands before the @ is a public key.
_USER = re.compile(r"(\w://)(?<!tcp://)(?<!ipc://)[^/\s]*@")
# In a bucket's URL, a question mark with no `name=` after it belongs to a pattern.
_QUERY = re.compile(
    r"(https?://[^\s?]*|\w://[^\s?]*(?=\?[\w-]+=))\?\S*?(?=['\")\],.:;]*(\s|$))", re.IGNORECASE
)


def without_secrets(text: str) -> str:
    """Remove the user, the password and the query from every URL in the text."""
    return _QUERY.sub(r"\1", _USER.sub(r"\1", text)) if "://" in text else text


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
    head, *traceback = _TRACEBACK.split(without_secrets(message), maxsplit=1)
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
        record.exc_text = "\n".join(
            _indented(without_secrets(logging.Formatter().formatException(record.exc_info)))
        )
    return True


# A logger's filter does not see its children's records, so all modules log under this one name.
logging.getLogger("dataserver").addFilter(_escape_record)
