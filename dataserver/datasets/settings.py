"""Refuses settings that a dataset would otherwise ignore."""

from dataserver_client.errors import UsageError
from dataserver_client.spec import DatasetSpec

_GENERAL = ("format", "readers", "transforms")


def allow_only(spec: DatasetSpec, what: str, *names: str, advice: str = "leave it out") -> None:
    for name in spec._given():
        if name not in names and name not in _GENERAL:
            raise UsageError(f"the setting `{name}` does not apply to {what}; {advice}")
