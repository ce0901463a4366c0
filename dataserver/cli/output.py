"""Prints for the commands. All text goes through here, so that names from data are escaped."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from dataserver_client.common.text import printable

if TYPE_CHECKING:
    from dataserver.sources.base import Progress


def echo(*lines: str, err: bool = False) -> None:
    """Print each argument as one line, whatever characters it holds."""
    typer.echo("\n".join(map(printable, lines)), err=err)


def new_page() -> None:
    """Clear a terminal. Elsewhere, leave an empty line."""
    typer.echo("\x1b[H\x1b[J" if sys.stdout.isatty() else "\n", nl=False)


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """Show a bar on standard error if that is a terminal, and erase it at the end."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("opening", total=None)
        yield lambda what, done, total: bar.update(
            task, description=what, completed=done, total=total
        )
