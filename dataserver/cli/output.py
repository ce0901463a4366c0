"""All that the commands print goes through here, so that names from data are escaped."""

import sys

import typer

from dataserver_client.common.text import printable


def echo(*lines: str, err: bool = False) -> None:
    """Each argument is one line, whatever it holds."""
    typer.echo("\n".join(map(printable, lines)), err=err)


def new_page() -> None:
    """Clear a terminal. Elsewhere, leave an empty line."""
    typer.echo("\x1b[H\x1b[J" if sys.stdout.isatty() else "\n", nl=False)
