"""Turns a command's PATH and settings into the datasets that it means."""

import dataclasses
import functools
import inspect
import logging
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dataserver_client.errors import UsageError, unknown_name
from dataserver_client.spec import DatasetSpec

if TYPE_CHECKING:
    from dataserver_client.loader import Loader

RootOption = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="The folder that the listed paths are relative to."),
]
StageOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A stage of a Caffe net. You can repeat this option."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set any dataset setting, as in a config file. You can repeat this option.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
WorkersOption = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="The largest number of worker processes. The default is one per core."
    ),
]

_ALWAYS_TEXT = ("format", "root", "split", "encoding", "python", "decoder", "collate_fn")


@dataclasses.dataclass(frozen=True)
class DatasetOptions:
    """The options that choose a dataset and change its settings."""

    dataset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Which dataset of a config file or Caffe net to open."),
    ] = None
    format: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="NAME", help="The dataset's format. By default it is detected."
        ),
    ] = None
    root: RootOption = None
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The split to open, such as train.")
    ] = None
    phase: Annotated[
        str | None, typer.Option(metavar="train|test", help="The phase of a Caffe net.")
    ] = None
    stage: StageOption = None
    assignments: SetOption = None

    def settings(self) -> dict[str, Any]:
        flags = {
            name: getattr(self, name) for name in ("format", "root", "split", "phase", "stage")
        }
        return _assigned(self.assignments) | {name: x for name, x in flags.items() if x}


def with_dataset_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each field of a command's first parameter into an option. Typer has no option groups."""
    _, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(DatasetOptions).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        command(DatasetOptions(**{name: arguments.pop(name) for name in shared}), **arguments)

    vars(run)["__signature__"] = inspect.Signature([*own, *shared.values()])
    return run


def _assigned(assignments: Sequence[str] | None) -> dict[str, Any]:
    """Parse `--set` options. A value is TOML, or else bare text. A dotted key fills a dict."""
    settings: dict[str, Any] = {}
    for assignment in assignments or ():
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise UsageError(f"--set takes KEY=VALUE, such as axis=1, not {assignment!r}")
        name, dot, member = key.partition(".")
        value = _value_of(key, text)
        if dot:
            before = settings.get(name)
            value = {**(before if isinstance(before, dict) else {}), member: value}
        settings[name] = value
    if "path" in settings:
        raise UsageError("give the path as the command's argument, not through --set")
    return settings


def _value_of(key: str, text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        if text.startswith(("[", "{")):
            raise UsageError(
                f"--set {key}: {text} is not valid TOML ({error}). Put each string in double "
                "quotes, and the whole value in single quotes for the shell"
            ) from None
        return text
    return text if key in _ALWAYS_TEXT and not isinstance(value, str) else value


def choose(
    path: str, name: str | None, settings: Mapping[str, Any]
) -> DatasetSpec | dict[str, DatasetSpec]:
    """Return one dataset, or all those of a config file or net by their names."""
    from dataserver.datasets import prototxt

    unnamed = path.partition("=")[2]
    if os.path.exists(unnamed) and not os.path.lexists(path):
        raise UsageError(f"only `serve` takes NAME=PATH; give {unnamed} alone")
    folders: tuple[str, ...] = (os.getcwd(),)
    own = DatasetSpec(path, **settings)._anchored(os.getcwd())
    found: Mapping[str, DatasetSpec] = {}
    if path.lower().endswith(".toml"):
        from dataserver.service.config import load_config

        config = load_config([str(own.path)], {})
        folders = (*config.settings.python_paths, *folders)
        found = config.datasets
    elif not (own.phase or own.stage or own.format) and prototxt.is_prototxt(path):
        found = prototxt.datasets_of(path) if name or prototxt.needs_choice(path) else {}
    if not found:
        if name is not None:
            raise UsageError(f"{path} is a single dataset; leave out --dataset")
        return _resolved(own, folders)
    changes = {setting: getattr(own, setting) for setting in settings}
    specs = {
        key: _resolved(dataclasses.replace(spec, **changes), folders) for key, spec in found.items()
    }
    if name is not None and name not in specs:
        raise UsageError(f"{path}: {unknown_name('dataset', name, specs)}")
    return specs if name is None else specs[name]


def only_one(chosen: DatasetSpec | dict[str, DatasetSpec], path: str) -> DatasetSpec:
    if isinstance(chosen, DatasetSpec):
        return chosen
    if len(chosen) > 1:
        raise UsageError(f"{path} has the datasets {', '.join(chosen)}; choose one with --dataset")
    return next(iter(chosen.values()))


def in_order(spec: DatasetSpec, batch_size: int, **options: Any) -> "Loader":
    """Return a loader that gives each record once, ignoring any mix, defaults and collate_fn."""
    from dataserver_client.loader import Loader

    spec = dataclasses.replace(spec, mix=None, weights=None, collate_fn=None)
    return Loader(
        spec, batch_size, shuffle=False, rank=0, world_size=1, last="even", pixel_cache=0, **options
    )


@contextmanager
def no_warnings() -> Iterator[None]:
    """Hide logged warnings, for a command whose own output reports them."""
    logger = logging.getLogger("dataserver")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _resolved(spec: DatasetSpec, folders: tuple[str, ...]) -> DatasetSpec:
    """Check the spec's transforms, and make it look for its Python in these folders."""
    from dataserver_client.transforms import from_dict
    from dataserver_client.usercode.map_style import PickledObject
    from dataserver_client.usercode.pickles import code_of

    def located(what: str, name: object) -> Any:
        return name and dataclasses.replace(code_of(what, name), search=folders)

    def walk(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {k: located(k, x) if k == "fn" else walk(x) for k, x in part.items()}
        return list(map(walk, part)) if isinstance(part, list | tuple) else part

    return dataclasses.replace(
        spec,
        python=spec.python and PickledObject(located("python", spec.python)),
        decoder=located("decoder", spec.decoder),
        collate_fn=located("collate_fn", spec.collate_fn),
        transforms=tuple(map(from_dict, walk(spec.transforms))),
    )
