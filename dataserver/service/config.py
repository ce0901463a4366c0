"""Reads what `dataserver serve` is given: NAME=PATH pairs, TOML files and prototxt files."""

import logging
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dataserver.engine.settings import Settings
from dataserver.service.access import Access
from dataserver.service.local_sockets import is_private
from dataserver.service.standalone import Config
from dataserver_client.common.checks import byte_count
from dataserver_client.common.paths import scheme_of, split_paths, title_of
from dataserver_client.common.text_files import read_text
from dataserver_client.connection.endpoints import resolve, socket_path, tcp_parts
from dataserver_client.connection.keys import public_key
from dataserver_client.errors import UsageError, unknown_name
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms import from_dict

log = logging.getLogger("dataserver")

_Bytes = Annotated[int, BeforeValidator(lambda value: byte_count("it", value))]
_Endpoints = Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]
_Group = Annotated[str, BeforeValidator(lambda x: str(x) if type(x) is int else x)]
_ADDRESS = re.compile(r"(?:(\[[0-9a-fA-F:.]+\]|[\w.*-]+)?:)?(\d{1,5})")
_PAIR = re.compile(r"([^=/]+)=(.*)", re.DOTALL)


def _address(value: object) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(str(value).removeprefix("http://"))
    if not match or int(match[2]) >= 1 << 16:
        raise ValueError('it must be a port such as 9100, or "HOST:PORT"')
    return (match[1] or "127.0.0.1").replace("*", "0.0.0.0").strip("[]"), int(match[2])


class _File(BaseModel):
    """A config file's top level. Keys that it omits keep the defaults of Settings or Access."""

    model_config = ConfigDict(extra="forbid", strict=True)

    listen: _Endpoints = Field(["local"], min_length=1)
    http: Annotated[tuple[str, int], BeforeValidator(_address)] | None = None
    insecure: bool = False
    group: _Group | None = None
    allow: dict[str, Any] | None = None
    workers: int | None = Field(None, ge=1, le=1024)
    memory: _Bytes | None = Field(None, ge=1 << 20)
    pixel_cache: _Bytes | None = None
    disk_cache: _Bytes | None = None  # It is the default of each dataset's own.
    max_clients: int | None = Field(None, ge=1)
    max_batch_bytes: _Bytes | None = Field(None, ge=1)
    max_record_bytes: _Bytes | None = Field(None, ge=1)
    task_timeout: float | None = Field(None, gt=0)
    read_timeout: float | None = Field(None, gt=0)
    datasets: dict[str, Any] = {}


def load_config(arguments: Sequence[str], flags: Mapping[str, Any]) -> Config:
    """Merge the arguments into one config. `flags` that are not None override the files."""
    datasets: dict[str, DatasetSpec] = {}
    chosen: dict[str, Any] = {}
    folders = []
    for argument in arguments:
        if argument.lower().endswith(".toml") and not _is_pair(argument):
            path = Path(argument).absolute()
            own = _checked(_read_toml(path), str(path))
            found = {n: _spec(n, table, path) for n, table in own.pop("datasets", {}).items()}
            if "listen" in own:
                own["listen"] = [_anchored(endpoint, path.parent) for endpoint in own["listen"]]
            _merge(chosen, own, str(path))
            folders.append(str(path.parent))
        else:
            found = _datasets_of(argument)
        for name in found.keys() & datasets:
            raise UsageError(f"two datasets are named {name!r}. Give each a name, as NAME=PATH")
        datasets |= found
    if not datasets:
        raise UsageError("name a dataset as NAME=PATH, or in a config file's [datasets.NAME] table")
    given = {key: value for key, value in flags.items() if value is not None}
    _merge(chosen, _checked(given, "the command line"), "the command line")
    listen = tuple(dict.fromkeys(map(resolve, chosen.pop("listen", ["local"]))))
    access = Access(**{name: chosen.pop(name) for name in vars(Access()) if name in chosen})
    _check_together(listen, access)
    http = chosen.pop("http", None)
    defaults = DatasetSpec(disk_cache=chosen.pop("disk_cache", None))
    datasets = {name: spec._within(defaults) for name, spec in datasets.items()}
    return Config(datasets, listen, access, Settings(**chosen, python_paths=tuple(folders)), http)


def _merge(chosen: dict[str, Any], later: dict[str, Any], where: str) -> None:
    """Later settings replace earlier ones, but allowed keys add up."""
    if "allow" in later:
        names = chosen.setdefault("allow", {})
        for name, text in later.pop("allow").items():
            try:
                key = public_key(str(text))
            except UsageError as error:
                problem = _misplaced(name, "[allow]") if name in _File.model_fields else error
                raise UsageError(f"{where}, allow {name!r}: {problem}") from None
            if names.setdefault(key, name) != name:
                raise UsageError(
                    f"{where}: {names[key]!r} and {name!r} have the same key. Keep one of them"
                )
    chosen |= later


def _misplaced(key: str, table: str) -> str:
    return f"`{key}` is the daemon's; move it above the first {table} line"


def _check_together(listen: Sequence[str], access: Access) -> None:
    for tcp in filter(None, map(tcp_parts, listen)):
        if tcp.key:
            raise UsageError(f"listen on {tcp.address}: only clients put the key in the endpoint")
    if access.group is not None and all(map(is_private, filter(None, map(socket_path, listen)))):
        raise UsageError(
            "`group` needs a socket that the group can reach, and the default one is in a private "
            'folder. Add one, such as listen = ["local", "/srv/dataserver/server.sock"]'
        )


def _is_pair(argument: str) -> bool:
    return bool(_PAIR.fullmatch(argument)) and not os.path.exists(argument)


def _datasets_of(argument: str) -> dict[str, DatasetSpec]:
    if _is_pair(argument):
        name, _, path = argument.partition("=")
        return {name: DatasetSpec(path)._anchored(os.getcwd())}
    if scheme_of(argument):
        name = title_of(split_paths(argument)[0]).rstrip("/").rpartition("/")[2]
        return {name: DatasetSpec(argument)}
    from dataserver.datasets import prototxt

    file = Path(argument).expanduser().absolute()
    if file.is_file() and prototxt.is_prototxt(file):
        return prototxt.datasets_of(file)
    return {Path(os.path.normpath(file)).name: DatasetSpec(file)}


def _anchored(endpoint: str, folder: Path) -> str:
    path = endpoint.removeprefix("ipc://")
    is_path = "://" not in path and (path != endpoint or "/" in path or path.endswith(".sock"))
    return str(folder / os.path.expanduser(path)) if is_path else endpoint


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        decoded = read_text(path)
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}") from None
    text = decoded.text
    if decoded.warnings:  # A config has no `encoding` of its own, so the advice differs.
        log.warning(
            "%s is read in the encoding %s. If its text looks wrong, save it as UTF-8",
            path,
            decoded.encoding.name,
        )
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        hint = "Text needs straight quotes around it, and a path with backslashes needs single ones"
        if "\xa0" in line:
            hint = "That line has a no-break space (\\xa0); type a plain one"
        may_be_secret = re.search(r"(?i)://|key|secret|token|connection_string|storage_env", line)
        shown = f", in {line.strip()[:100]!r}" if line and not may_be_secret else ""
        raise UsageError(f"{path} is not valid TOML: {error}{shown}. {hint}") from None


def _checked(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    try:
        return _File.model_validate(table).model_dump(exclude_unset=True)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        raise UsageError(f"{where}: {unknown_name('key', key, _File.model_fields)}")
    if key == "allow":
        raise UsageError(f'{where}: `allow` must be a table, [allow], of lines like NAME = "KEY"')
    problem = error["msg"].removeprefix("Value error, ").replace("Input", "it")
    if error["type"] in ("int_type", "float_type", "bool_type") and isinstance(table[key], str):
        problem += ", without quotes"
    raise UsageError(f"{where}: `{key}` is {table[key]!r}, but {problem.split(', not ')[0]}")


def _spec(name: str, table: Any, file: Path) -> DatasetSpec:
    try:
        if not isinstance(table, dict | str):
            raise UsageError(f'it must be a table of settings such as path = "...", not {table!r}')
        for key in (_File.model_fields.keys() - {"disk_cache"}) & set(table):
            raise UsageError(_misplaced(key, "[datasets...]"))
        spec = DatasetSpec(table) if isinstance(table, str) else DatasetSpec(**table)
        for transform in spec.transforms:
            from_dict(transform)
    except UsageError as error:
        raise UsageError(f"{file}, dataset {name!r}: {error}") from None
    try:
        os.fsencode(repr(spec))
    except UnicodeEncodeError:
        raise UsageError(
            f"{file}, dataset {name!r}: this locale cannot spell its paths. Set PYTHONUTF8=1"
        ) from None
    return spec._anchored(str(file.parent))
