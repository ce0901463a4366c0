"""Sends a loader's Wants and waits for the answers, while its daemons come and go."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import zmq

from dataserver_client.common.schema import Bytes
from dataserver_client.connection.control import no_daemon
from dataserver_client.connection.daemon_socket import DaemonSocket
from dataserver_client.connection.embedded import DaemonLauncher
from dataserver_client.connection.progress import ProgressLine
from dataserver_client.errors import (
    DataChangedError,
    DataServerError,
    UnavailableError,
)
from dataserver_client.protocol.client import PING_EVERY_S, ClientProtocol, Phase
from dataserver_client.protocol.messages import (
    Alive,
    Failed,
    Forgotten,
    Made,
    Open,
    Opened,
    Request,
    Want,
)

log = logging.getLogger("dataserver")

_FIRST_CONTACT_S = 5.0  # long enough for a daemon that was started just before the trainer
_RECONNECT_S = 120.0
_READABLE = zmq.POLLIN.value
_MAX_LOST_IN_A_ROW = 10  # beyond this, the Wants themselves are bringing the daemon down

Cancel: TypeAlias = Callable[[], bool] | None


class Cancelled(DataServerError):
    """This process cancelled its own wait."""


class Answer(NamedTuple):
    want: Want
    reply: Made | Failed
    memory: Bytes | None = None
    shared: bool = False  # the daemon will write to this memory again


class _ServerState:
    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.protocol = ClientProtocol()
        self.socket: DaemonSocket | None = None
        self.retry_at = 0.0
        self.problem = "no answer"
        self.reported_lost = False
        self.has_opened = False  # it has opened the dataset on this socket
        self.advised_depth = 0


class ServerPool:
    """Gets every Want answered once, by reconnecting or by asking another daemon if need be.

    All daemons must serve the same data. Use it from one thread at a time. Between calls nothing
    happens, except that ZeroMQ queues messages.
    """

    def __init__(
        self,
        endpoints: Sequence[str],
        opening: Open,
        timeout_s: float | None = None,
        launcher: DaemonLauncher | None = None,
        attachment: int | None = None,
    ) -> None:
        self._servers = [_ServerState(endpoint) for endpoint in endpoints]
        self.endpoints = endpoints
        self.advised_depth = 0  # how many Wants in flight would keep all the daemons busy
        self._opening = opening
        self._timeout_s = timeout_s
        self._launcher = launcher
        self._attachment = attachment
        self._progress = ProgressLine()
        self._answers: list[Answer] = []
        self._contacted = False
        self._silent_s = 0.0  # spent waiting since any daemon last spoke
        self._lost_in_a_row = 0  # connections lost with Wants in flight since the last answer
        self._next_watch = 0.0
        self._opened: Opened | None = None
        self._expected: Opened | None = None

    def open(self, earlier: Opened | None = None) -> Opened:
        """What the daemons serve. It must be the data of `earlier`, if given."""
        self._expected = earlier or self._expected
        self._contacted |= earlier is not None
        if self._opened is None:
            self.wait(lambda answers: self._opened is not None)
        assert self._opened is not None
        return self._opened

    def request(self, want: Want) -> None:
        server = min(self._servers, key=_load) if len(self._servers) > 1 else self._servers[0]
        self._send(server, server.protocol.want(want))

    def retire(self, slot: int) -> None:
        for server in self._servers:
            server.protocol.retired.add(slot)

    def forget(self, want: Want) -> None:
        for server in self._servers:
            server.protocol.wants.pop(want.id, None)

    def wait(self, done: Callable[[list[Answer]], bool], cancelled: Cancel = None) -> None:
        """Pass answers to `done` as they come, until it returns True.

        This is the only place where a loader waits for its batches. It raises UnavailableError
        once every daemon has been silent for the timeout.
        """
        while True:
            heard = self._receive()
            if len(self._servers) > 1 and (now := time.monotonic()) > self._next_watch:
                self._next_watch = now + PING_EVERY_S  # A daemon may be lost while others deliver.
                for server in self._servers:
                    self._watch(server, now)
                self._connect(now)
            answers, self._answers = self._answers, []
            if done(answers):
                return
            if cancelled and cancelled():
                raise Cancelled
            if not heard:
                self._block()

    def close(self) -> None:
        self._progress.finish()
        if self._launcher:
            self._launcher.close()
        if self._attachment is not None:
            os.close(self._attachment)
            self._attachment = None
        for server in self._servers:
            if server.socket is not None:
                server.socket.close()
                server.socket = None

    def _receive(self) -> bool:
        heard = False
        for server in self._servers:
            if server.socket is None:
                continue
            try:
                for reply, body in server.socket.receive():
                    if type(reply) is Made:
                        heard, self._silent_s = True, 0.0
                        server.protocol.receive(reply, time.monotonic())
                        self._on_result(server, reply, body)
                        continue
                    if isinstance(reply, Forgotten) and server.protocol.phase is Phase.OPENING:
                        # This may go on for ever, so it does not count as an answer.
                        self._lose(server, "the daemon accepts no connection")
                        break
                    heard, self._contacted, self._silent_s = True, True, 0.0
                    resend = server.protocol.receive(reply, time.monotonic())
                    if isinstance(reply, Failed):
                        self._on_result(server, reply, body)
                    elif isinstance(reply, Opened):
                        self._on_opened(server, reply)
                    elif isinstance(reply, Alive):
                        self._progress.show(reply)
                    self._send(server, resend)
                    if server.protocol.phase is Phase.DOWN:
                        self._lose(server, None)
                        break
            except DataServerError:
                self._lose(server, None)
                raise
        return heard

    def _on_result(self, server: _ServerState, reply: Made | Failed, body: Bytes | None) -> None:
        if isinstance(reply, Failed) and reply.id is None:
            raise reply.error()
        want = server.protocol.wants.get(reply.id or 0)
        if want is None:
            return  # abandoned
        if (
            isinstance(reply, Made)
            and (reply.blocks or reply.heap)
            and body is None
            and server.socket
        ):
            self._answers.append(Answer(want, reply, server.socket.memory(want.slot, reply), True))
        else:
            if body is not None and server.socket:
                server.socket.unmap(want.slot)  # the daemon has taken its memory back
            self._answers.append(Answer(want, reply, body))
        if isinstance(reply, Made) and reply.prefetch != server.advised_depth:
            self._advise(server, reply.prefetch)
        del server.protocol.wants[want.id]
        self._lost_in_a_row = 0

    def _advise(self, server: _ServerState, depth: int) -> None:
        self.advised_depth += depth - server.advised_depth
        server.advised_depth = depth

    def _on_opened(self, server: _ServerState, opened: Opened) -> None:
        self._progress.finish()
        if self._launcher:
            self._launcher.answered()
        expected = self._expected = self._expected or opened
        if _identity(opened) != _identity(expected):
            raise DataChangedError(
                f"{server.endpoint} serves other data as {self._opening.dataset!r} than this "
                "loader began with, or serves it with other settings. Restore the data and its "
                "settings, or make a new Loader"
            )
        self._opened, server.has_opened = opened, True
        # A daemon that replaces this one must not expect the ranks that have finished meanwhile.
        member = dataclasses.replace(self._opening.member, local_size=1)
        self._opening = dataclasses.replace(self._opening, member=member)
        if server.reported_lost:
            server.reported_lost = False
            log.warning("dataserver: reconnected to %s", server.endpoint)
        for other in self._servers:
            if other.protocol.phase is not Phase.OPEN:
                self._reassign(other)

    def _block(self) -> None:
        """Sleep for a moment or until a message comes. Reconnect, ping and time out."""
        if self._lost_in_a_row >= _MAX_LOST_IN_A_ROW:
            raise UnavailableError(
                f"the daemon at {', '.join(self.endpoints)} was lost {self._lost_in_a_row} times "
                "in a row before it had made a batch. Its log may say why; it may be short of "
                "memory"
            )
        began = time.monotonic()
        self._connect(began)
        items = [x for server in self._servers if server.socket for x in server.socket.pollables()]
        retry_at = min((s.retry_at for s in self._servers if s.socket is None), default=math.inf)
        pause_s = max(min(PING_EVERY_S, retry_at - began), 0.001)
        if items:
            ready = zmq.zmq_poll([(item, _READABLE) for item in items], int(pause_s * 1000))
            if len(self._servers) == 1 and [item for item, _ in ready] == items[:1]:
                return  # the usual case: a batch, and nothing else
        else:
            time.sleep(pause_s)
        self._receive()
        now = time.monotonic()
        for server in self._servers:
            self._watch(server, now)
        # The cap keeps a trainer's own suspension from counting as a daemon's silence.
        self._silent_s += min(now - began, 2 * PING_EVERY_S)
        timeout_s = self._timeout_s or (
            _RECONNECT_S if self._contacted or self._launcher else _FIRST_CONTACT_S
        )
        if self._silent_s > timeout_s:
            self._silent_s = 0.0
            raise self._unavailable(timeout_s)

    def _watch(self, server: _ServerState, now: float) -> None:
        if server.socket is None:
            return
        try:
            server.socket.check()
        except ConnectionError as error:
            self._lose(server, str(error))
            return
        self._send(server, server.protocol.wait(now))
        if server.socket and server.protocol.phase is Phase.DOWN:
            self._lose(server, "no answer")

    def _connect(self, now: float) -> None:
        for server in self._servers:
            if server.socket is not None or now < server.retry_at:
                continue
            try:
                server.socket = DaemonSocket(server.endpoint, self._attachment)
            except ConnectionError as error:
                server.problem = str(error)
                server.retry_at = now + (0.01 if self._launcher else 0.1)
                if self._launcher:
                    self._launcher.start_if_absent()
                continue
            opening = dataclasses.replace(self._opening, token=server.socket.token)
            self._send(server, server.protocol.connect(opening, now))

    def _send(self, server: _ServerState, requests: list[Request]) -> None:
        try:
            for request in requests:
                if server.socket is not None:
                    server.socket.send(request)
        except ConnectionError as error:
            self._lose(server, str(error))

    def _lose(self, server: _ServerState, problem: str | None) -> None:
        """Drop the connection. Without a `problem` this is routine, and is not logged."""
        if server.socket is None:
            return
        server.socket.close()
        server.socket = None
        self._lost_in_a_row += server.has_opened and bool(server.protocol.wants)
        server.has_opened = False
        server.protocol.lose()
        self._advise(server, 0)
        server.retry_at = time.monotonic() + (0.1 if problem else 0.0)
        if problem:
            server.problem = problem
            if self._opened and not server.reported_lost:
                server.reported_lost = True
                log.warning("dataserver: lost %s (%s); waiting for it", server.endpoint, problem)
        self._reassign(server)

    def _reassign(self, server: _ServerState) -> None:
        """Give a server's Wants to the others, if any is open."""
        if any(s.protocol.phase is Phase.OPEN for s in self._servers):
            wants, server.protocol.wants = server.protocol.wants, {}
            for want in wants.values():
                self.request(want)

    def _unavailable(self, waited_s: float) -> UnavailableError:
        endpoints = ", ".join(server.endpoint for server in self._servers)
        problem = self._servers[0].problem
        if not self._contacted and not self._launcher:
            return no_daemon(endpoints, problem)
        return UnavailableError(
            f"the daemon at {endpoints} has not answered for {waited_s:g} s ({problem}). Start "
            "it again, or give the Loader a longer `timeout`"
        )


def _identity(opened: Opened) -> tuple[object, ...]:
    return opened.fingerprint, opened.settings, opened.length, opened.schema, opened.packets


def _load(server: _ServerState) -> tuple[bool, int]:
    return server.protocol.phase is not Phase.OPEN, len(server.protocol.wants)
