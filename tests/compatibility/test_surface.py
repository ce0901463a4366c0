"""Every public name, argument, flag and config key. Only ever add lines to surface.txt."""

import dataclasses
import inspect
from pathlib import Path

import typer

import dataserver
import dataserver_client
from dataserver import native
from dataserver.cli import app
from dataserver.ray import Daemons
from dataserver.service.config import _File
from dataserver_client import DatasetSpec, transforms
from dataserver_client.planning import Plan

PINNED = Path(__file__).with_name("surface.txt")


def arguments(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        positional = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.VAR_POSITIONAL)
        yield f"{name}({f'{place}: ' if positional else ''}{parameter.name}{default})"


def members(name, value):
    yield name
    if isinstance(value, type) and issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__bases__)
        return
    if callable(value):
        yield from arguments(name, value)
    for attribute, member in vars(value).items() if isinstance(value, type) else ():
        if not attribute.startswith("_") and isinstance(member, property):
            yield f"{name}.{attribute}"
        elif not attribute.startswith("_") and inspect.isfunction(member):
            yield from members(f"{name}.{attribute}", member)


def surface():
    for name in dataserver_client.__all__:
        yield from members(name, getattr(dataserver_client, name))
    for name in dataserver.__all__:
        yield from members(f"dataserver.{name}", getattr(dataserver, name))
    for name in transforms.__all__:
        yield from members(f"transforms.{name}", getattr(transforms, name))
    yield from members("ray.Daemons", Daemons)
    yield from ["native.MODE"] if native.MODE in ("avx2", "plain", "python") else []
    yield from (f"plan.{field.name}" for field in dataclasses.fields(Plan))
    yield from (f"setting {f.name} = {f.default!r}" for f in dataclasses.fields(DatasetSpec))
    yield from (f"config {key}" for key in _File.model_fields)
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for parameter in command.params:
            yield from (f"dataserver {name} {flag}".replace("  ", " ") for flag in parameter.opts)


def test_nothing_pinned_has_gone_and_nothing_is_public_by_accident():
    assert sorted(surface()) == sorted(PINNED.read_text().splitlines())
