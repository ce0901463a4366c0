"""Asks a daemon one question, such as its status."""

import time

import zmq

from dataserver_client.connection.link import Link
from dataserver_client.errors import UnavailableError
from dataserver_client.protocol.messages import Failed, Reply, Request, Stop


def no_daemon(endpoint: str, reason: object) -> UnavailableError:
    return UnavailableError(
        f"no daemon answers at {endpoint} ({reason}). Start one with `dataserver serve "
        f"NAME=PATH --listen {endpoint}`, or check the endpoint"
    )


def ask(endpoint: str, request: Request, timeout_s: float = 5.0) -> Reply:
    deadline = time.monotonic() + timeout_s
    try:
        link = Link(endpoint)
    except ConnectionError as error:
        raise no_daemon(endpoint, error) from None
    try:
        link.send(Stop(link.token) if isinstance(request, Stop) else request)
        while (left_s := deadline - time.monotonic()) > 0:
            zmq.select(link.pollables()[:1], [], [], min(left_s, 0.1))
            for reply, _ in link.receive():
                if isinstance(reply, Failed):
                    raise reply.error()
                return reply
        raise no_daemon(endpoint, f"nothing for {timeout_s:g} s")
    finally:
        link.close()
