"""Where a loader's batches come from: a name on some servers, or data for the embedded daemon."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from dataserver_client import parcels
from dataserver_client.connection import endpoints
from dataserver_client.connection.embedded import Starter, job_endpoint
from dataserver_client.connection.servers import Servers
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import Member, Open, Recipe
from dataserver_client.spec import DatasetSpec


@dataclasses.dataclass(frozen=True)
class Served:
    name: str
    endpoints: tuple[str, ...]

    def connect(self, recipe: Recipe, member: Member, timeout_s: float | None) -> Servers:
        return Servers(self.endpoints, Open(self.name, recipe), timeout_s)


@dataclasses.dataclass(frozen=True)
class Embedded:
    name: str
    spec: DatasetSpec

    def connect(self, recipe: Recipe, member: Member, timeout_s: float | None) -> Servers:
        endpoint = job_endpoint()
        starter = Starter(endpoints.socket_path(endpoint) or "")
        opening = Open(self.name, recipe, member=member)
        return Servers([endpoint], opening, timeout_s, starter, parcels.wrap(self.spec))


def find_origin(data: Any, server: Any, settings: Mapping[str, Any]) -> Served | Embedded:
    if server is None:
        if isinstance(data, str | os.PathLike):
            data = DatasetSpec(data, **settings)
        elif settings:
            raise UsageError(f"give {next(iter(settings))} to the DatasetSpec, not to the Loader")
        if not isinstance(data, DatasetSpec):
            raise UsageError(f"a {type(data).__name__} cannot be served. Pass a path")
        return Embedded(data.path or "the dataset", data.anchored(os.getcwd()))
    if not isinstance(data, str):
        raise UsageError(
            f"with server=, name one of that daemon's datasets, not a {type(data).__name__}. "
            "Leave server out to serve this through an embedded daemon"
        )
    if settings:
        raise UsageError(f"with server=, {next(iter(settings))} belongs in the daemon's config")
    several = isinstance(server, Sequence) and not isinstance(server, str)
    if several and not server:
        raise UsageError("server is an empty list. Name an endpoint, or leave it out")
    return Served(data, tuple(map(endpoints.resolve, server if several else [server])))
