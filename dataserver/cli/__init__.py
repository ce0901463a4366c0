"""The `dataserver` command. Exit status 0, 1 for a failure, 2 for wrong usage."""

import sys

import typer

from dataserver.cli.mean import mean
from dataserver.cli.pack import pack
from dataserver.cli.serve import serve
from dataserver.cli.status import status
from dataserver.cli.stop import stop
from dataserver_client.connection.progress import printable
from dataserver_client.errors import DataServerError, UsageError

app = typer.Typer(
    help="Reads, decodes and streams training batches to per-GPU trainers.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve, status, stop, pack, mean):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="dataserver")
    except DataServerError as error:
        typer.echo("\n".join(map(printable, f"dataserver: {error}".splitlines())), err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
