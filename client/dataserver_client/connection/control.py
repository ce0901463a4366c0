"""Asks a daemon questions, one at a time, such as its status."""

import dataclasses
import re
import time

import zmq

from dataserver_client.connection.connection_file import note_of, running_daemons
from dataserver_client.connection.daemon_socket import DaemonSocket
from dataserver_client.connection.endpoints import tcp_parts
from dataserver_client.errors import UnavailableError
from dataserver_client.protocol.messages import (
    Alive,
    Challenge,
    Failed,
    Join,
    Reply,
    Request,
    Status,
    Stop,
)


def no_daemon(endpoint: str, reason: object) -> UnavailableError:
    others = [note.endpoints[0] for note in running_daemons() if endpoint not in note.endpoints]
    hint = f". You have a daemon at {', and at '.join(others)}" if others else ""
    listen = re.sub(r"tcp://\w+@", "tcp://", endpoint)
    return UnavailableError(
        f"no daemon answers at {endpoint} ({reason}). Start one with `dataserver serve "
        f"NAME=PATH --listen {listen}`, or check the endpoint{hint}"
    )


class ControlClient:
    """A connection that is never made again. After any exception, close it."""

    def __init__(self, endpoint: str, timeout_s: float) -> None:
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        try:
            self._link = DaemonSocket(endpoint)
        except ConnectionError as error:
            raise no_daemon(endpoint, error) from None

    def ask(self, request: Request) -> Reply:
        link, deadline = self._link, time.monotonic() + self._timeout_s
        if isinstance(request, Status | Stop | Join):
            request = dataclasses.replace(request, token=link.token)
        try:
            link.send(request)
            while (left_s := deadline - time.monotonic()) > 0:
                answered = zmq.select(link.pollables()[:1], [], [], min(left_s, 0.1))[0]
                for reply, _ in link.receive():
                    if isinstance(reply, Failed):
                        raise reply.error()
                    if not isinstance(reply, Alive):
                        return reply
                if not answered:
                    link.check()
        except ConnectionError as error:
            raise no_daemon(self._endpoint, error) from None
        raise no_daemon(self._endpoint, f"nothing for {self._timeout_s:g} s")

    def close(self) -> None:
        self._link.close()


def ask(endpoint: str, request: Request, timeout_s: float = 5.0) -> Reply:
    """As the daemon's owner, if this user is that."""
    line = ControlClient(endpoint, timeout_s)
    try:
        if (
            isinstance(request, Status | Stop)
            and tcp_parts(endpoint)
            and (note := note_of(endpoint))
        ):
            reply = line.ask(dataclasses.replace(request, proof=b""))
            if not isinstance(reply, Challenge):
                return reply
            request = dataclasses.replace(request, proof=note.proof(reply.nonce))
        return line.ask(request)
    finally:
        line.close()
