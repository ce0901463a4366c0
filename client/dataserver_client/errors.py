"""Every error that dataserver raises, on either side of the socket."""

from collections.abc import Iterable

from dataserver_client.common.text import escaped, without_secrets


class DataServerError(Exception):
    """The base class of all errors. Each message names the cause and the way out."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(x) if isinstance(x, str) else x for x in args))

    def __str__(self) -> str:
        return escaped(super().__str__())


class UsageError(DataServerError, ValueError):
    """An argument, transform or config setting is wrong."""


class DatasetError(DataServerError):
    """A dataset is missing, damaged or of a kind that cannot be served."""


class DataChangedError(DatasetError):
    """The data is no longer what a running loader or a saved state began with."""


class ReadError(DatasetError):
    """The storage failed. This says nothing about the record, so it is never skipped."""


class BadRecordError(DataServerError):
    """One record cannot be decoded or transformed."""


class LimitError(DataServerError):
    """A request is beyond one of the daemon's limits."""


class AccessError(DataServerError):
    """The daemon does not allow this client to do that."""


class UnavailableError(DataServerError):
    """No daemon answered in time."""


class ProtocolError(DataServerError):
    """The daemon or the client sent a malformed message."""


class DeviceError(DataServerError):
    """The GPU is missing or failed."""


def error_named(kind: str, message: str) -> DataServerError:
    """Rebuild an error that crossed a socket as its class name and message."""
    found = globals().get(kind)
    if isinstance(found, type) and issubclass(found, DataServerError):
        return found(message)
    return DataServerError(message)


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is no known `what`, and suggest the nearest one."""
    from difflib import get_close_matches

    choices = list(known)
    nearest = get_close_matches(str(name), choices, n=1, cutoff=0.5)
    hint = f" did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(choices) or "none"
    return f"unknown {what} {name!r};{hint} The choices are: {listed}"
