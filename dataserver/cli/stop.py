"""`dataserver stop`: ends a daemon."""

import os
import time

import typer

from dataserver.cli.status import ServerOption
from dataserver_client.errors import UnavailableError

_PATIENCE_S = 10.0


def stop(server: ServerOption = "local") -> None:
    """Stop a daemon, and wait until its endpoint is free."""
    from dataserver_client.connection import endpoints
    from dataserver_client.connection.control import ask
    from dataserver_client.protocol.messages import Stop

    endpoint = endpoints.resolve(server)
    ask(endpoint, Stop())
    path, deadline = endpoints.socket_path(endpoint), time.monotonic() + _PATIENCE_S
    while path and os.path.exists(endpoints.lock_path(path)):
        if time.monotonic() > deadline:
            raise UnavailableError(f"the daemon at {endpoint} agreed to stop, but is still there")
        time.sleep(0.02)
    typer.echo(f"Stopped the daemon at {endpoint}")
