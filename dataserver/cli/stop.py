"""`dataserver stop`: ends a daemon."""

import os
import socket
import time

from dataserver.cli.output import echo
from dataserver.cli.status import ServerOption
from dataserver_client.errors import UnavailableError

_TIMEOUT_S = 30.0


def stop(server: ServerOption = "local") -> None:
    """Stop a daemon, and wait until its endpoints are free."""
    from dataserver_client.connection import connection_file
    from dataserver_client.connection.control import ask
    from dataserver_client.connection.endpoints import resolve
    from dataserver_client.protocol.messages import Stop

    endpoint = resolve(server)
    file = connection_file.connection_file_of(endpoint)
    ask(endpoint, Stop())
    deadline = time.monotonic() + _TIMEOUT_S
    while file in connection_file.running_daemons() if file else _is_in_use(endpoint):
        if time.monotonic() > deadline:
            raise UnavailableError(f"the daemon at {endpoint} agreed to stop, but is still running")
        time.sleep(0.02)
    echo(f"Stopped the daemon at {endpoint}")


def _is_in_use(endpoint: str) -> bool:
    from dataserver_client.connection import endpoints

    if tcp := endpoints.tcp_parts(endpoint):
        with socket.socket(tcp.family) as probe:
            probe.settimeout(1.0)
            return probe.connect_ex((tcp.host, tcp.port)) == 0
    return os.path.exists(endpoints.lock_path(endpoints.socket_path(endpoint) or ""))
