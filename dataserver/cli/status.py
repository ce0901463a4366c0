"""`dataserver status`: what a daemon serves, to whom, and where the time goes."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer

from dataserver.cli.dataset_args import JsonOption
from dataserver.cli.output import echo, new_page
from dataserver_client.common.checks import byte_text
from dataserver_client.errors import ProtocolError, UnavailableError
from dataserver_client.stats import table

ServerOption = Annotated[
    str,
    typer.Option(
        metavar="ENDPOINT",
        help="The daemon's address: local, ipc:///path or tcp://[KEY@]HOST:PORT.",
    ),
]

_EXTENSION = {
    "avx2": "the C extension with AVX2",
    "plain": "the C extension",
    "python": "the slower Python path, since the C extension is not built or is turned off",
}


def status(
    server: ServerOption = "local",
    as_json: JsonOption = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh the status every second.")
    ] = False,
) -> None:
    """Show what a daemon is doing. That covers its datasets, clients, caches and bottleneck."""
    from dataserver_client.connection.endpoints import resolve

    endpoint = resolve(server)
    show = (lambda state: [json.dumps(state)]) if as_json else _lines
    lines = list(show(fetch_status(endpoint)))
    with contextlib.suppress(KeyboardInterrupt):
        echo(*lines)
        while watch:
            time.sleep(1.0)
            try:
                lines = list(show(fetch_status(endpoint)))
            except UnavailableError as error:  # The daemon may be restarting.
                lines = [json.dumps({"error": str(error)}) if as_json else str(error)]
            if not as_json:
                new_page()
            echo(*lines)


def fetch_status(endpoint: str) -> dict[str, Any]:
    from dataserver_client.connection.control import ask
    from dataserver_client.protocol.messages import Report, Status

    reply = ask(endpoint, Status())
    if not isinstance(reply, Report):
        raise ProtocolError(f"{endpoint} answered with {type(reply).__name__}, not a status")
    return reply.status


def _lines(state: Mapping[str, Any]) -> Iterator[str]:
    workers, memory = state["workers"], dict(state["memory"])
    budget = memory.pop("budget")
    daemon = f"Daemon {state['pid']}" if state["pid"] else "Another user's daemon"
    yield f"{daemon} on {', '.join(state['endpoints'])}, up {state['uptime_s']:,.0f} s"
    yield (
        f"Workers: {workers['running']} of at most {workers['limit']}, {workers['replaced']} "
        f"replaced, using {_EXTENSION[state['native']]}"
    )
    if workers["failure"]:
        yield f"No worker can be started: {workers['failure']}"
    yield f"Memory: {byte_text(sum(memory.values()))} of {byte_text(budget)}"
    yield from _columns(
        ("dataset", "records", "format", "path"),
        [
            (name, f"{row['records']:,}", row["format"], row.get("path") or "")
            if row["state"] == "ready"
            else (name, "-", row["state"], row.get("error", ""))
            for name, row in state["datasets"].items()
        ],
    )
    yield from _columns(
        ("client", "pid", "dataset", "through", "batches", "records/s", "waits", "bottleneck"),
        [
            (
                *(row["user"], row["pid"] or "-", row["dataset"], row["transport"]),
                *(f"{row['batches']:,}", f"{row['rate']:,.0f}", f"{row['wait_share']:.0%}"),
                row["bottleneck"] or "-",
            )
            for row in state["clients"]
        ],
    )
    yield from _columns(
        ("cache", "size", "hit rate"),
        [
            (name, byte_text(row["bytes"]), "-" if rate is None else f"{rate:.0%}")
            for name, row in state["caches"].items()
            for rate in [row["hit_rate"]]
        ],
    )
    yield ""
    if state["batches"] and state["idle_s"] > 5:
        yield f"Idle for {state['idle_s']:,.0f} s. Before that:"
    yield from table(state).splitlines()


def _columns(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if rows:
        cells = [list(map(str, row)) for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield ""
        for row in cells:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
