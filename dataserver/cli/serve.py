"""`dataserver serve`: the daemon."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from dataserver.cli.dataset_args import WorkersOption
from dataserver.cli.output import echo
from dataserver_client.common.checks import choice
from dataserver_client.errors import DataServerError, UsageError

log = logging.getLogger("dataserver")


def serve(
    datasets: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=PATH | CONFIG.toml | NET.prototxt ...",
            help="The datasets to serve. A path without a name is named after its last part.",
        ),
    ],
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ENDPOINT",
            help="Where to listen: local (the default), ipc:///path or tcp://HOST:PORT. You can "
            "repeat this option.",
        ),
    ] = None,
    workers: WorkersOption = None,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The memory budget for batches and caches, such as 16GB."
        ),
    ] = None,
    pixel_cache: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The memory for caching decoded images. 0 turns the cache off."
        ),
    ] = None,
    disk_cache: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The local disk space for caching remote data."),
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT",
            help="Serve /health and /metrics on this port. The default host is loopback.",
        ),
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=KEY",
            help="Encrypt TCP, and admit the client with this public key. You can repeat this "
            "option.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Let the members of this Unix group use the local socket."
        ),
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option("--insecure", help="Allow unencrypted TCP, without keys, from other hosts."),
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background once the daemon is ready.")
    ] = False,
    log_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append the log to this file.")
    ] = None,
    log_format: Annotated[
        str, typer.Option(metavar="plain|json", help="The format of the log.")
    ] = "plain",
) -> None:
    """Serve datasets to trainers. The daemon runs until you stop it."""
    from dataserver.service import logs, supervision

    flags = {
        "listen": listen or None,
        "workers": workers,
        "memory": memory,
        "pixel_cache": pixel_cache,
        "disk_cache": disk_cache,
        "http": http,
        "allow": _keys_by_name(allow) if allow else None,
        "group": group,
        "insecure": insecure or None,
    }
    as_json = choice("log format", log_format, ("plain", "json")) == "json"
    if detach and log_file is None:
        from platformdirs import user_log_path

        log_file = user_log_path("dataserver") / "dataserver.log"
        echo(f"The log is {log_file}", err=True)
    release_parent = supervision.detach() if detach else lambda: None
    output = logs.Log(as_json, log_file)

    def on_ready() -> None:
        output.stop_echoing()
        release_parent()

    try:
        from dataserver.service import standalone
        from dataserver.service.config import load_config

        standalone.serve(load_config(datasets, flags), on_ready)
    except Exception as error:
        if not as_json and not log_file:
            raise
        log.error("%s", error, exc_info=not isinstance(error, DataServerError))
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None


def _keys_by_name(pairs: list[str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for name, _, key in (pair.rpartition("=") for pair in pairs):
        if not name or keys.setdefault(name, key) != key:
            raise UsageError("--allow takes NAME=KEY, and each NAME may have only one key")
    return keys
