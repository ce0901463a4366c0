"""Keeps a loader's Wants moving, whichever of its daemons come and go."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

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
_FRUITLESS_CONNECTIONS = 10  # then it is these very Wants that bring the daemon down


class Answer(NamedTuple):
    want: Want
    reply: Made | Failed
    memory: Bytes | None = None
    shared: bool = False  # the daemon will write to this memory again


class _Server:
    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.conversation = ClientProtocol()
        self.link: DaemonSocket | None = None
        self.retry_at = 0.0
        self.trouble = "no answer"
        self.missed = False
        self.served = False  # it has opened the dataset on this link


class ServerPool:
    """Use from one thread. Nothing happens between calls but what ZeroMQ queues."""

    def __init__(
        self,
        endpoints: Sequence[str],
        opening: Open,
        timeout_s: float | None = None,
        starter: DaemonLauncher | None = None,
        attachment: int | None = None,
    ) -> None:
        self._servers = [_Server(endpoint) for endpoint in endpoints]
        self.endpoints = endpoints
        self._opening = opening
        self._timeout_s = timeout_s
        self._starter = starter
        self._attachment = attachment
        self._progress = ProgressLine()
        self._answers: list[Answer] = []
        self._contacted = False
        self._silent_s = 0.0  # spent waiting since any daemon last spoke
        self._fruitless = 0  # connections lost with Wants on order since the last answer
        self._watched_at = 0.0
        self._opened: Opened | None = None
        self._expected: Opened | None = None

    def open(self, earlier: Opened | None = None) -> Opened:
        """What the daemons serve. It must be the data of `earlier`, if given."""
        self._expected = earlier or self._expected
        self._contacted |= earlier is not None
        while self._opened is None:
            self.pump(wait=True)
        return self._opened

    def ask(self, want: Want) -> None:
        server = min(self._servers, key=_busyness) if len(self._servers) > 1 else self._servers[0]
        self._send(server, server.conversation.want(want))

    def retire(self, slot: int) -> None:
        for server in self._servers:
            server.conversation.retired.add(slot)

    def forget(self, want: Want) -> None:
        for server in self._servers:
            server.conversation.wants.pop(want.id, None)

    def pump(self, wait: bool) -> list[Answer]:
        """The answers that have come. With `wait`, blocks for a moment if there are none."""
        heard = self._receive()
        if wait and not heard:
            self._wait()
            self._receive()
        elif len(self._servers) > 1 and (now := time.monotonic()) > self._watched_at + PING_EVERY_S:
            self._watched_at = now  # while some keep the trainer fed, others may come and go
            for server in self._servers:
                self._watch(server, now)
            self._connect(now)
        answers, self._answers = self._answers, []
        return answers

    def close(self) -> None:
        self._progress.finish()
        if self._starter:
            self._starter.close()
        if self._attachment is not None:
            os.close(self._attachment)
            self._attachment = None
        for server in self._servers:
            if server.link is not None:
                server.link.close()
                server.link = None

    def _receive(self) -> bool:
        heard = False
        for server in self._servers:
            if server.link is None:
                continue
            try:
                for reply, body in server.link.receive():
                    if isinstance(reply, Forgotten) and server.conversation.phase is Phase.OPENING:
                        self._lose(server, "it takes no connection")  # this may go on for ever
                        break
                    heard, self._contacted, self._silent_s = True, True, 0.0
                    resend = server.conversation.receive(reply, time.monotonic())
                    if isinstance(reply, Made | Failed):
                        self._on_result(server, reply, body)
                    elif isinstance(reply, Opened):
                        self._on_opened(server, reply)
                    elif isinstance(reply, Alive):
                        self._progress.show(reply)
                    self._send(server, resend)
                    if server.conversation.phase is Phase.DOWN:
                        self._lose(server, None)
                        break
            except DataServerError:
                self._lose(server, None)
                raise
        return heard

    def _on_result(self, server: _Server, reply: Made | Failed, body: Bytes | None) -> None:
        if isinstance(reply, Failed) and reply.id is None:
            raise reply.error()
        want = server.conversation.wants.get(reply.id or 0)
        if want is None:
            return  # abandoned
        if isinstance(reply, Made) and reply.blocks and body is None and server.link:
            self._answers.append(Answer(want, reply, server.link.memory(want.slot, reply), True))
        else:
            if body is not None and server.link:
                server.link.unmap(want.slot)  # the daemon has taken its memory back
            self._answers.append(Answer(want, reply, body))
        del server.conversation.wants[want.id]
        self._fruitless = 0

    def _on_opened(self, server: _Server, opened: Opened) -> None:
        self._progress.finish()
        if self._starter:
            self._starter.answered()
        expected = self._expected = self._expected or opened
        if _essence(opened) != _essence(expected):
            raise DataChangedError(
                f"{server.endpoint} serves other data as {self._opening.dataset!r}, or gives it "
                "other settings, than this loader began with. Restore it, or make a new Loader"
            )
        self._opened, server.served = opened, True
        # A daemon that replaces this one must not expect the ranks that have finished meanwhile.
        member = dataclasses.replace(self._opening.member, local_size=1)
        self._opening = dataclasses.replace(self._opening, member=member)
        if server.missed:
            server.missed = False
            log.warning("dataserver: reconnected to %s", server.endpoint)
        for other in self._servers:
            if other.conversation.phase is not Phase.OPEN:
                self._reassign(other)

    def _wait(self) -> None:
        if self._fruitless >= _FRUITLESS_CONNECTIONS:
            raise UnavailableError(
                f"the daemon at {', '.join(self.endpoints)} was lost {self._fruitless} times in a "
                "row before it had made a batch. Its log may say why; it may be short of memory"
            )
        began = time.monotonic()
        self._connect(began)
        items = [x for server in self._servers if server.link for x in server.link.pollables()]
        retry_at = min((s.retry_at for s in self._servers if s.link is None), default=math.inf)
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
        # Capped, so that a trainer that was suspended does not take that for the daemon's silence.
        self._silent_s += min(now - began, 2 * PING_EVERY_S)
        patience_s = self._timeout_s or (
            _RECONNECT_S if self._contacted or self._starter else _FIRST_CONTACT_S
        )
        if self._silent_s > patience_s:
            self._silent_s = 0.0
            raise self._unavailable(patience_s)

    def _watch(self, server: _Server, now: float) -> None:
        if server.link is None:
            return
        try:
            server.link.check()
        except ConnectionError as error:
            self._lose(server, str(error))
            return
        self._send(server, server.conversation.wait(now))
        if server.link and server.conversation.phase is Phase.DOWN:
            self._lose(server, "no answer")

    def _connect(self, now: float) -> None:
        for server in self._servers:
            if server.link is not None or now < server.retry_at:
                continue
            try:
                server.link = DaemonSocket(server.endpoint, self._attachment)
            except ConnectionError as error:
                server.trouble = str(error)
                server.retry_at = now + (0.01 if self._starter else 0.1)
                if self._starter:
                    self._starter.start_if_absent()
                continue
            opening = dataclasses.replace(self._opening, token=server.link.token)
            self._send(server, server.conversation.connect(opening, now))

    def _send(self, server: _Server, requests: list[Request]) -> None:
        try:
            for request in requests:
                if server.link is not None:
                    server.link.send(request)
        except ConnectionError as error:
            self._lose(server, str(error))

    def _lose(self, server: _Server, trouble: str | None) -> None:
        """Drop the connection. Without `trouble` it is routine, and passes in silence."""
        if server.link is None:
            return
        server.link.close()
        server.link = None
        self._fruitless += server.served and bool(server.conversation.wants)
        server.served = False
        server.conversation.lose()
        server.retry_at = time.monotonic() + (0.1 if trouble else 0.0)
        if trouble:
            server.trouble = trouble
            if self._opened and not server.missed:
                server.missed = True
                log.warning("dataserver: lost %s (%s); waiting for it", server.endpoint, trouble)
        self._reassign(server)

    def _reassign(self, server: _Server) -> None:
        """Give a server's Wants to the others, if any is open."""
        if any(s.conversation.phase is Phase.OPEN for s in self._servers):
            wants, server.conversation.wants = server.conversation.wants, {}
            for want in wants.values():
                self.ask(want)

    def _unavailable(self, waited_s: float) -> UnavailableError:
        endpoints = ", ".join(server.endpoint for server in self._servers)
        trouble = self._servers[0].trouble
        if not self._contacted and not self._starter:
            return no_daemon(endpoints, trouble)
        return UnavailableError(
            f"the daemon at {endpoints} has not answered for {waited_s:g} s ({trouble}). Start "
            "it again, or give the Loader a longer `timeout`"
        )


def _essence(opened: Opened) -> tuple[object, ...]:
    return opened.fingerprint, opened.settings, opened.length, opened.schema


def _busyness(server: _Server) -> tuple[bool, int]:
    return server.conversation.phase is not Phase.OPEN, len(server.conversation.wants)
