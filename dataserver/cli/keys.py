"""`dataserver keys`: this user's key pair, for TCP."""

from pathlib import Path
from typing import Annotated

import typer

from dataserver.cli.output import echo


def keys(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]",
            help="The key file. The default is $DATASERVER_KEY, or else "
            "~/.config/dataserver/id.key_secret.",
        ),
    ] = None,
) -> None:
    """Print your public key. If you have no key pair yet, make one first."""
    from dataserver_client.connection.keys import create, is_exposed, key_file, key_text, load

    file = file or key_file()
    if create(file):
        made = f"Made {file}; keep it private. Give the public key below to the daemon's owner."
        echo(made, err=True)
    pair = load(file)
    if is_exposed(file):
        echo(f"Others can read your secret key. Run: chmod 600 {file}", err=True)
    echo(key_text(pair.public))
