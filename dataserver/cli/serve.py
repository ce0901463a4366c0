"""`dataserver serve`: the daemon."""

import logging
from typing import Annotated

import typer


def serve(
    datasets: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=PATH | CONFIG.toml | NET.prototxt ...",
            help="What to serve. A path alone is named after its last part.",
        ),
    ],
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ENDPOINT",
            help="local (the default), ipc:///path or tcp://HOST:PORT. May be repeated.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Most decoding processes; one a core by default."),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For batches and caches, such as 16GB.")
    ] = None,
    pixel_cache: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For decoded images; 0 turns it off.")
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Answer /health and /metrics; on loopback."),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow TCP beyond loopback without keys.")
    ] = False,
) -> None:
    """Serve datasets to trainers until stopped."""
    from dataserver.service import standalone
    from dataserver.service.config import load_config

    flags = {
        "listen": listen or None,
        "workers": workers,
        "memory": memory,
        "pixel_cache": pixel_cache,
        "http": http,
        "insecure": insecure or None,
    }
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    standalone.serve(load_config(datasets, flags))
