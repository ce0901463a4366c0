"""Asks a daemon questions, one at a time, such as its status."""

import dataclasses
import re
import time

import zmq

from dataserver_client.connection.connection_file import connection_file_of, running_daemons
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
    others = [file.endpoints[0] for file in running_daemons() if endpoint not in file.endpoints]
    hint = f". You have a daemon at {', and at '.join(others)}" if others else ""
    listen = re.sub(r"tcp://\w+@", "tcp://", endpoint)
    return UnavailableError(
        f"no daemon answers at {endpoint} ({reason}). Start one with `dataserver serve "
        f"NAME=PATH --listen {listen}`, or check the endpoint{hint}"
    )


class ControlClient:
    """A connection for questions. It does not reconnect, so close it after any exception."""

    def __init__(self, endpoint: str, timeout_s: float) -> None:
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        try:
            self._socket = DaemonSocket(endpoint)
        except ConnectionError as error:
            raise no_daemon(endpoint, error) from None

    def ask(self, request: Request) -> Reply:
        socket, deadline = self._socket, time.monotonic() + self._timeout_s
        if isinstance(request, Status | Stop | Join):
            request = dataclasses.replace(request, token=socket.token)
        try:
            socket.send(request)
            while (left_s := deadline - time.monotonic()) > 0:
                answered = zmq.select(socket.pollables()[:1], [], [], min(left_s, 0.1))[0]
                for reply, _ in socket.receive():
                    if isinstance(reply, Failed):
                        raise reply.error()
                    if not isinstance(reply, Alive):
                        return reply
                if not answered:
                    socket.check()
        except ConnectionError as error:
            raise no_daemon(self._endpoint, error) from None
        raise no_daemon(self._endpoint, f"no reply for {self._timeout_s:g} s")

    def close(self) -> None:
        self._socket.close()


def ask(endpoint: str, request: Request, timeout_s: float = 5.0) -> Reply:
    """Ask one question. If this user owns the daemon, prove that to it."""
    client = ControlClient(endpoint, timeout_s)
    try:
        if (
            isinstance(request, Status | Stop)
            and tcp_parts(endpoint)
            and (file := connection_file_of(endpoint))
        ):
            reply = client.ask(dataclasses.replace(request, proof=b""))
            if not isinstance(reply, Challenge):
                return reply
            request = dataclasses.replace(request, proof=file.proof(reply.nonce))
        return client.ask(request)
    finally:
        client.close()
