"""Describes the trainer's process as it was when a loader was made."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from dataserver_client.spec import DatasetSpec
from dataserver_client.usercode.libraries import LibraryState, process_group
from dataserver_client.usercode.map_style import PickledObject
from dataserver_client.usercode.modules import Path


class PlainValue(NamedTuple):
    value: Any


class NamedValue(NamedTuple):
    """A module, function or class that a worker finds by importing it."""

    module: str
    qualname: str


class CopiedValue(NamedTuple):
    number: int  # its key in the snapshot's `copies`


class UncopiedValue(NamedTuple):
    """A worker keeps the value that its import made if it has one of `types`, or else refuses."""

    types: tuple[str, ...]
    reason: str


Value: TypeAlias = PlainValue | NamedValue | CopiedValue | UncopiedValue


class ObjectCopy(NamedTuple):
    pickled: PickledObject
    imports: frozenset[str]  # the user's modules that loading it imports


class ModuleState(NamedTuple):
    file: str
    search: list[str] | None  # a package's `__path__`
    code: bytes | None  # This is marshalled. If it is None, the module consists only of `values`.
    values: dict[Path, Value]
    names: dict[Path, frozenset[Any]]  # the members of the module, its classes and some dicts
    reached: frozenset[str] = frozenset()  # the globals that the loader's code is seen to name

    @property
    def imported(self) -> bool:
        """Whether the trainer has imported it. If not, there is only its code."""
        return bool(self.names)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All that a worker needs to run a loader's Python as the trainer would.

    The daemon passes it on without running any of it, and every worker of the loader gets the same.
    """

    token: str
    process: int
    taken_ns: int
    environment: dict[str, str]
    arguments: tuple[str, ...]
    search: tuple[str, ...]
    folder: str
    modules: dict[str, ModuleState]
    copies: dict[int, ObjectCopy]
    first_imports: tuple[str, ...]  # the user's modules that a worker imports at its start
    libraries: LibraryState
    script_names: frozenset[str]  # the globals of `__main__`, which workers lack


class SpecWithSnapshot(DatasetSpec):
    """The spec of a loader that has Python in its dataset or its transforms."""

    snapshot: Snapshot

    def __init__(self, spec: DatasetSpec, snapshot: Snapshot) -> None:
        vars(self).update(vars(spec), snapshot=snapshot)


def split(spec: DatasetSpec) -> tuple[DatasetSpec, Snapshot | None]:
    if not isinstance(spec, SpecWithSnapshot):
        return spec, None
    plain = DatasetSpec()
    vars(plain).update({name: x for name, x in vars(spec).items() if name != "snapshot"})
    return plain, spec.snapshot


def with_process_group(spec: DatasetSpec) -> DatasetSpec:
    """Add the process group to the snapshot, if torch.distributed was set up after it was taken."""
    plain, snapshot = split(spec)
    if not snapshot or snapshot.libraries.process_group or not (group := process_group()):
        return spec
    libraries = replace(snapshot.libraries, process_group=group)
    return SpecWithSnapshot(plain, replace(snapshot, libraries=libraries))


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
