"""The `dataserver` command. It exits with 0 for success, 1 for a failure and 2 for wrong usage."""

import sys
from typing import Annotated

import typer

from dataserver.cli.bench import bench
from dataserver.cli.gpu import check_gpu
from dataserver.cli.inspect import inspect
from dataserver.cli.keys import keys
from dataserver.cli.mean import mean
from dataserver.cli.output import echo
from dataserver.cli.pack import pack
from dataserver.cli.serve import serve
from dataserver.cli.status import status
from dataserver.cli.stop import stop
from dataserver_client.common.text import message_lines
from dataserver_client.errors import DataServerError, UsageError

app = typer.Typer(
    help="Read, decode and transform training data, and serve the batches to trainers.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve, status, stop, keys, inspect, pack, mean, bench, check_gpu):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import PackageNotFoundError, version

        from dataserver_client.protocol.messages import VERSION

        try:
            release = version("dataserver")
        except PackageNotFoundError:
            release = "(not installed)"
        echo(f"dataserver {release}, protocol {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="dataserver")
    except DataServerError as error:
        echo(*message_lines(f"dataserver: {error}"), err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
