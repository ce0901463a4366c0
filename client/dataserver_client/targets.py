"""Where a loader's batches come from: a name on some servers, or data for the embedded daemon."""

import copy
import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dataserver_client.common import shm_pickle
from dataserver_client.common.paths import title_of
from dataserver_client.common.storage_env import StorageVariables, overridden
from dataserver_client.connection import endpoints
from dataserver_client.connection.embedded import DaemonLauncher, job_endpoint
from dataserver_client.connection.server_pool import ServerPool
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import Member, Open, Recipe
from dataserver_client.spec import DatasetSpec
from dataserver_client.usercode.from_torchvision import transform_list
from dataserver_client.usercode.map_style import pickle_dataset
from dataserver_client.usercode.pickles import Code, KeepAlive, code_of
from dataserver_client.usercode.provenance import every_transform
from dataserver_client.usercode.snapshot import SpecWithSnapshot, with_process_group

if TYPE_CHECKING:
    from dataserver_client.usercode.snapshot_writer import SnapshotWriter

_MAX_PARTS = 16
_SHARD_NAME = re.compile(
    r"(\.(tar|tgz|zip|parquet|pq|arrow|tfrecords?|tfrec|rec|mds)|-\d+-of-\d+)(\.(gz|bz2|xz|zstd))?$",
    re.I,
)


@dataclasses.dataclass(frozen=True)
class RemoteTarget:
    """A dataset that standalone daemons serve under a name."""

    name: str
    endpoints: tuple[str, ...]

    @property
    def full_name(self) -> str:
        return self.name

    def connect(self, recipe: Recipe, member: Member, timeout_s: float | None) -> ServerPool:
        return ServerPool(self.endpoints, Open(self.name, recipe, member=member), timeout_s)


@dataclasses.dataclass(frozen=True)
class EmbeddedTarget:
    """A dataset that is sent to the job's embedded daemon with each connection."""

    name: str
    spec: DatasetSpec
    frozen: shm_pickle.Frozen | None = None  # It fixes the arrays of a spec that has Python.
    held: KeepAlive | None = None
    variables: StorageVariables = dataclasses.field(default_factory=StorageVariables, repr=False)

    @property
    def full_name(self) -> str:
        """Tells apart the datasets that share a path, such as its two splits."""
        return repr((self.name, self.spec.split, self.spec.select))

    def connect(self, recipe: Recipe, member: Member, timeout_s: float | None) -> ServerPool:
        endpoint = job_endpoint()
        launcher = DaemonLauncher(endpoints.socket_path(endpoint) or "")
        opening = Open(self.name, recipe, member=member)
        spec = with_process_group(self.spec)
        if spec._names_url():  # The daemon has no credentials of its own.
            spec = copy.copy(spec)
            vars(spec)["storage_env"] = overridden(self.variables, spec.storage_env)
        unchanged = self.frozen if spec is self.spec else None
        attachment = unchanged.descriptor() if unchanged else shm_pickle.dump(spec)
        return ServerPool([endpoint], opening, timeout_s, launcher, attachment)


def find_target(
    data: Any, server: Any, settings: Mapping[str, Any], transforms: Sequence[Any] | None = None
) -> RemoteTarget | EmbeddedTarget:
    if server is None:
        return _embedded(_spec_of(data, settings), transforms or ())
    if not isinstance(data, str):
        raise UsageError(
            f"with server=, name one of that daemon's datasets, not a {type(data).__name__}. "
            "Leave server out to serve this through an embedded daemon"
        )
    if settings:
        raise UsageError(f"with server=, {next(iter(settings))} must be set in the daemon's config")
    return RemoteTarget(data, server_endpoints(server))


def server_endpoints(server: Any) -> tuple[str, ...]:
    several = isinstance(server, Sequence) and not isinstance(server, str)
    if several and not server:
        raise UsageError("server is an empty list. Name an endpoint, or leave it out")
    return tuple(map(endpoints.resolve, server if several else [server]))


def _embedded(given: DatasetSpec, transforms: Sequence[Any]) -> EmbeddedTarget:
    pickler = _CodePickler()
    spec = pickler.pickled(given)._anchored(os.getcwd())
    name = title_of(given.path or "") or (spec.python.code.label if spec.python else "the dataset")
    pickler.collect(transforms)
    if not pickler.codes:
        return EmbeddedTarget(name, spec)
    writer = pickler.writer
    spec = SpecWithSnapshot(spec, writer.snapshot(pickler.codes))
    held = KeepAlive([writer.reducers.shared.held, *(code.held for code in pickler.codes)])
    frozen = shm_pickle.Frozen(spec)
    return EmbeddedTarget(name, frozen.value, frozen, held)


def _spec_of(data: Any, settings: Mapping[str, Any]) -> DatasetSpec:
    if isinstance(data, str | os.PathLike) or _lists_shards(data, settings):
        return DatasetSpec(data, **settings)
    if isinstance(data, DatasetSpec):
        if settings:
            raise UsageError(f"give {next(iter(settings))} to the DatasetSpec, not to the Loader")
        return data
    if data is None:
        raise UsageError("a Loader needs data: a path, a dataset or a dict of arrays, not None")
    if type(data) is dict and all(isinstance(name, str) for name in data):
        return DatasetSpec(**{**settings, "arrays": data})
    if type(data) in (tuple, list) and len(data) <= _MAX_PARTS and "collate_fn" not in settings:
        _refuse_parts(data)
    return DatasetSpec(**{**settings, "python": data})


def _lists_shards(data: Any, settings: Mapping[str, Any]) -> bool:
    """Whether `data` lists shards. Any other list of strings is a Python dataset."""
    if type(data) not in (tuple, list) or not data or "collate_fn" in settings:
        return False
    for_files = not {"format", "select", "split", "window", "dtype"}.isdisjoint(settings)
    return all(
        isinstance(item, str | os.PathLike)
        and (for_files or _SHARD_NAME.search(os.fsdecode(item).partition("?")[0]))
        for item in data
    )


def _refuse_parts(data: Sequence[Any]) -> None:
    """Refuse a list of datasets or arrays, which would otherwise be served as a few records."""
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


class _CodePickler:
    """Pickles the user's Python, and keeps a list of all that it has pickled."""

    def __init__(self) -> None:
        self.codes: list[Code] = []

    @functools.cached_property
    def writer(self) -> "SnapshotWriter":
        from dataserver_client.usercode.snapshot_writer import SnapshotWriter

        return SnapshotWriter()

    def collect(self, transforms: Sequence[Any]) -> None:
        self.codes += [each._code for each in every_transform(transforms) if each._code]

    def pickled(self, value: Any) -> Any:
        """Return a copy with its Python pickled, also in any nested specs."""
        if type(value) in (tuple, list):
            return type(value)(map(self.pickled, value))
        if type(value) is dict:
            return {name: self.pickled(member) for name, member in value.items()}
        if not isinstance(value, DatasetSpec):
            return value
        if value.collate_fn is not None and value.python is None and value.decoder is None:
            raise UsageError(
                "collate_fn needs a Python dataset or a `decoder`. To change other datasets' "
                'records, use T.Python(fn, input="sample")'
            )
        given = {name: member for name, member in vars(value).items() if member is not None}
        for name, member in given.items():
            if name == "python":
                given[name] = pickle_dataset(member, self.writer.pickler())
                self.codes.append(given[name].code)
            elif name in ("collate_fn", "decoder"):
                given[name] = code_of(name, member, self.writer.pickler())
                self.codes.append(given[name])
            elif name == "transforms":
                given[name] = transform_list(member)
                self.collect(given[name])
            elif name != "arrays":
                given[name] = self.pickled(member)
        return DatasetSpec(**given)
