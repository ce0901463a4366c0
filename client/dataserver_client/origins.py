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
from dataserver_client.usercode.map_style import ship_dataset
from dataserver_client.usercode.shipping import code_of
from dataserver_client.usercode.translating import transform_list

_FEW = 16


@dataclasses.dataclass(frozen=True)
class Served:
    name: str
    endpoints: tuple[str, ...]

    def connect(self, recipe: Recipe, member: Member, timeout_s: float | None) -> Servers:
        return Servers(self.endpoints, Open(self.name, recipe, member=member), timeout_s)


@dataclasses.dataclass(frozen=True)
class Embedded:
    name: str
    spec: DatasetSpec

    def connect(self, recipe: Recipe, member: Member, timeout_s: float | None) -> Servers:
        endpoint = job_endpoint()
        starter = Starter(endpoints.socket_path(endpoint) or "")
        opening = Open(self.name, recipe, member=member)
        return Servers([endpoint], opening, timeout_s, starter, parcels.wrap(self.spec))


def find_origin(
    data: Any, server: Any, settings: Mapping[str, Any], transforms: Sequence[Any] | None = None
) -> Served | Embedded:
    if server is None:
        spec = _shipped(_spec_of(data, settings))
        name = spec.path or (spec.python.code.label if spec.python else "the dataset")
        return Embedded(name, spec._anchored(os.getcwd()))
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


def _spec_of(data: Any, settings: Mapping[str, Any]) -> DatasetSpec:
    if isinstance(data, str | os.PathLike):
        return DatasetSpec(data, **settings)
    if isinstance(data, DatasetSpec):
        if settings:
            raise UsageError(f"give {next(iter(settings))} to the DatasetSpec, not to the Loader")
        return data
    if data is None:
        raise UsageError("a Loader needs data: a path, a dataset or a dict of arrays, not None")
    if type(data) is dict and all(isinstance(name, str) for name in data):
        return DatasetSpec(**{**settings, "arrays": data})
    if type(data) in (tuple, list) and len(data) <= _FEW and "collate_fn" not in settings:
        _refuse_parts(data)
    return DatasetSpec(**{**settings, "python": data})


def _refuse_parts(data: Sequence[Any]) -> None:
    """Any list is a dataset, but these would give a few records that nobody meant."""
    otherwise = "If each is really one record, pass DatasetSpec(python=...)"
    if data and all(map(_names_dataset, data)):
        raise UsageError(f"give several datasets as DatasetSpec(sources=[...]). {otherwise}")
    lengths = {tuple(getattr(part, "shape", ())[:1]) for part in data}
    if type(data) is tuple and len(data) > 1 and len(lengths) == 1 and lengths != {()}:
        raise UsageError(f'give several arrays as a dict, such as {{"x": x, "y": y}}. {otherwise}')


def _names_dataset(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return os.path.isdir(value)
    return isinstance(value, DatasetSpec)


def _shipped(value: Any) -> Any:
    """With the user's Python as opaque bytes, in the specs that a spec is made of too."""
    if type(value) in (tuple, list):
        return type(value)(map(_shipped, value))
    if type(value) is dict:
        return {name: _shipped(member) for name, member in value.items()}
    if not isinstance(value, DatasetSpec):
        return value
    if value.collate_fn is not None and value.python is None and value.decoder is None:
        raise UsageError(
            "collate_fn needs a Python dataset or a `decoder`. To change other datasets' records, "
            'use T.Python(fn, input="sample")'
        )
    given = {name: member for name, member in vars(value).items() if member is not None}
    for name, member in given.items():
        if name == "python":
            given[name] = ship_dataset(member)
        elif name in ("collate_fn", "decoder"):
            given[name] = code_of(name, member)
        elif name == "transforms":
            given[name] = transform_list(member)
        elif name != "arrays":
            given[name] = _shipped(member)
    return DatasetSpec(**given)
