"""The commands' progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataserver.sources.base import Progress


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """Drawn on standard error if that is a terminal, and wiped at the end."""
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
