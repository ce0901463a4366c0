"""Answers clients: turns their messages into calls on the engine."""

import functools
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import zmq

from dataserver.engine.engine import Engine, OpenRequest
from dataserver.engine.loop import Loop
from dataserver.engine.session import Session
from dataserver.service.access import Caller, OwnerAuth, local_caller
from dataserver.service.connection import Connection, Frames, send
from dataserver.service.fd_socket import FdSocket, Peer
from dataserver.service.listener import Listener
from dataserver.service.queues import Queues
from dataserver.service.rank_check import RankDataChecker
from dataserver.service.status import ServerStats, for_guest
from dataserver.service.supervision import stop_on_signals
from dataserver_client.connection.daemon_socket import has_input
from dataserver_client.errors import AccessError, DataServerError, LimitError, ProtocolError
from dataserver_client.protocol import messages as m
from dataserver_client.spec import DatasetSpec

log = logging.getLogger("dataserver")
client_log = logging.getLogger("dataserver.clients")

_MESSAGES_AT_ONCE = 64
_IDLE_S = 1800.0  # A remote client is then forgotten, and opens again if it is still there.


class ServerMode(Protocol):
    """What differs between a standalone daemon and an embedded one."""

    trusted: bool  # Clients may bring their own Python.

    def spec(self, connection: Connection) -> Callable[[], DatasetSpec]: ...

    def opened(self, connection: Connection, session: Session) -> None: ...

    def wanting(self, connection: Connection) -> None:
        """Raise an error to refuse the Want."""

    def closed(self, connection: Connection) -> None: ...

    def datasets(self) -> dict[str, dict[str, object]]: ...


class Server:
    """Owns the connections. A bad request ends its own connection, and no other."""

    def __init__(
        self,
        loop: Loop,
        engine: Engine,
        listeners: Sequence[Listener],
        mode: ServerMode,
        owner_auth: OwnerAuth | None = None,
        connection_class: type[Connection] = Connection,
    ) -> None:
        self.listeners = listeners
        self.connections: dict[tuple[Listener, bytes], Connection] = {}
        self.stats = ServerStats(engine)
        self._loop = loop
        self._engine = engine
        self._mode = mode
        self._owner_auth = owner_auth
        self._connection_class = connection_class
        self._frames = Frames()
        self._queues = Queues()
        self._rank_data = RankDataChecker(embedded=mode.trusted)
        self._remote_members: set[tuple[Listener, bytes]] = set()
        self._readable: set[Listener] = set()
        self._lost: list[Connection] = []
        self._suspect_until = 0.0
        self.peers = {
            listener: FdSocket(loop, listener.local_sockets, engine.budget)
            for listener in listeners
            if listener.local_sockets
        }
        for listener in listeners:
            loop.watch(listener.router.fileno(), functools.partial(self._readable.add, listener))
        loop.chores.append(self._work)
        loop.ticks += [self._check_remote_clients, self._rank_data.forget_ended_jobs]

    def run(self) -> None:
        """Serve until `stop` or a signal."""
        stop_on_signals(self._loop)
        self._loop.run()

    def status(self) -> dict[str, Any]:
        endpoints = [listener.endpoint for listener in self.listeners]
        return self.stats.status(endpoints, self._mode.datasets(), self.connections.values())

    def _work(self) -> bool:
        if self._frames:
            self._frames.release_sent()
            if self._engine.scheduler.admitting:
                self._loop.hurry()
        while self._readable:
            self._receive(self._readable.pop())
        self._engine.advance()
        any_lost = bool(self._lost)
        while self._lost:
            self._close(self._lost.pop())
        # ZeroMQ's descriptor signals only changes, and a send may have consumed that signal.
        for listener in self.listeners:
            if has_input(listener.router):
                self._readable.add(listener)
        return any_lost or bool(self._readable)

    def _receive(self, listener: Listener) -> None:
        router = listener.router
        for _ in range(_MESSAGES_AT_ONCE):
            if not has_input(router):
                return
            identity = router.recv()
            head = frame = router.recv(copy=False)
            while frame.more:
                frame = router.recv(copy=False)
            try:
                if frame is not head:
                    raise ProtocolError("a request has more than one frame")
                self._handle(listener, identity, m.decode_request(head.buffer), head)
            except Exception as error:
                if not isinstance(error, DataServerError):
                    log.exception("a request failed")
                    error = DataServerError(
                        f"the daemon failed: {error!r}. See its log for the traceback"
                    )
                self._refuse(listener, identity, error)

    def _handle(
        self, listener: Listener, identity: bytes, request: m.Request, frame: zmq.Frame
    ) -> None:
        connection = self.connections.get((listener, identity))
        if isinstance(request, m.Status | m.Stop):
            send(listener, identity, self._control(listener, identity, request, frame))
        elif isinstance(request, m.Open):
            if connection:
                raise ProtocolError("this connection is open already")
            self._open(listener, identity, request, frame)
        elif isinstance(request, m.Join):
            self._join(listener, identity, request, frame)
        elif isinstance(request, m.Claim | m.Take):
            send(listener, identity, self._queues.answer((listener, identity), request))
        elif connection is None:
            if isinstance(request, m.Close):
                self._leave((listener, identity))
            else:
                send(listener, identity, m.Forgotten())
        else:
            connection.heard_at = time.monotonic()
            self._continue(connection, request)

    def _continue(self, connection: Connection, request: m.Want | m.Ping | m.Close) -> None:
        session = connection.session
        if isinstance(request, m.Close):
            self._close(connection)
        elif isinstance(request, m.Ping):
            name, library = connection.opening.dataset, self._engine.datasets
            opening = library.progress.get(name) or m.Alive(f"opening {name}")
            connection.send(session.doing() if session else opening)
        elif session is None:
            raise ProtocolError("a batch was requested before the dataset was open")
        else:
            self._mode.wanting(connection)
            self._rank_data.check(connection, session.recipe.handle, request.epoch)
            session.want(request)

    def _open(self, listener: Listener, identity: bytes, request: m.Open, frame: zmq.Frame) -> None:
        engine = self._engine
        if request.version != m.VERSION:
            raise ProtocolError(
                f"the client speaks version {request.version} of the protocol, and this daemon "
                f"version {m.VERSION}. Upgrade the older of the two"
            )
        most = engine.settings.max_clients
        if max(len(self.connections), self._engine.opening) >= most:
            raise LimitError(
                f"the daemon has {most} clients, which is its `max_clients`. Close some loaders, "
                "or raise that setting"
            )
        peer = self._peer(listener, request.token)
        if listener.path and peer is None and (request.token or self._mode.trusted):
            send(listener, identity, m.Forgotten())  # It was meant for an earlier daemon.
            return
        user = _caller(listener, peer, frame).user
        connection = self._connection_class(
            listener, identity, request, peer, user, self._frames, self._lost.append
        )
        self.connections[listener, identity] = connection
        if peer:
            peer.on_gone = functools.partial(self._close, connection)
        spec = self._mode.spec(connection)
        order = OpenRequest(
            request.dataset, spec, request.recipe, self._mode.trusted, connection.user
        )

        def on_error(error: DataServerError) -> None:
            if not connection.closed:
                self._refuse(listener, identity, error)

        self._engine.open(order, connection, functools.partial(self._opened, connection), on_error)

    def _opened(self, connection: Connection, session: Session, opened: m.Opened) -> None:
        if connection.closed:
            session.close()
            return
        connection.session = session
        self._mode.opened(connection, session)
        try:
            connection.send(opened)
        except (TypeError, ValueError, OverflowError) as error:
            refusal = DataServerError(f"the dataset's description cannot be sent: {error}")
            self._refuse(connection.listener, connection.identity, refusal)

    def _join(self, listener: Listener, identity: bytes, request: m.Join, frame: zmq.Frame) -> None:
        member, peer = (listener, identity), self._peer(listener, request.token)
        if len(self._queues.members) >= self._engine.settings.max_clients:
            raise LimitError(
                "the daemon's queues have as many loaders as its `max_clients`. Close some "
                "loaders, or raise that setting"
            )
        turn = self._queues.join(member, _caller(listener, peer, frame).user, request)
        if peer:
            peer.on_gone = functools.partial(self._leave, member)
        else:
            self._remote_members.add(member)
        send(listener, identity, turn)

    def _leave(self, member: tuple[Listener, bytes]) -> None:
        self._remote_members.discard(member)
        self._queues.leave(member)

    def _peer(self, listener: Listener, token: bytes | None) -> Peer | None:
        return self.peers[listener].claim(token) if token and listener in self.peers else None

    def _control(
        self, listener: Listener, identity: bytes, request: m.Status | m.Stop, frame: zmq.Frame
    ) -> m.Reply:
        user, owner = _caller(listener, self._peer(listener, request.token), frame)
        if not owner and request.proof is not None and self._owner_auth:
            challenge = self._owner_auth.challenge(listener.endpoint, identity)
            if not request.proof:
                return m.Challenge(challenge)
            owner = self._owner_auth.passes(challenge, request.proof)
        if isinstance(request, m.Status):
            status = self.status()
            return m.Report(status if owner else for_guest(status, user, listener.endpoint))
        if not owner:
            raise AccessError(
                "only the daemon's owner can stop it: on its own host, with its own key, or with "
                "SIGTERM"
            )
        self._loop.stop()
        return m.Report({"pid": os.getpid()})

    def _refuse(self, listener: Listener, identity: bytes, error: DataServerError) -> None:
        client_log.info("refused a request: %.500s", error)
        send(listener, identity, m.Failed.of(error))
        if connection := self.connections.get((listener, identity)):
            # The client closes its own end. If we closed ours first, it might miss the message.
            if connection.peer:
                connection.peer.on_gone, connection.peer.arrived = None, time.monotonic()
                connection.peer.token, connection.peer = b"", None
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        if connection.closed:
            return
        connection.closed = True
        del self.connections[connection.listener, connection.identity]
        if connection.peer:
            self.peers[connection.listener].drop(connection.peer)
        self._mode.closed(connection)
        session, connection.session = connection.session, None
        if session:
            self.stats.retire(session.stats)
            session.close()

    def _check_remote_clients(self) -> None:
        """ZeroMQ says that a client has gone, but not which. Sending to each shows that."""
        now = time.monotonic()
        for monitor in [listener.monitor for listener in self.listeners if listener.monitor]:
            while has_input(monitor):
                monitor.recv_multipart()
                self._suspect_until = now + 0.25
        for connection in [c for c in self.connections.values() if c.peer is None]:
            if now - connection.heard_at > _IDLE_S:
                self._close(connection)
            elif 0 < self._suspect_until < now:
                connection.send(m.Alive())
        if 0 < self._suspect_until < now:
            for member in [each for each in self._remote_members if not send(*each, m.Alive())]:
                self._leave(member)
            self._suspect_until = 0.0


def _caller(listener: Listener, peer: Peer | None, frame: zmq.Frame) -> Caller:
    if listener.path:
        return local_caller(peer)
    if listener.keyring:
        return listener.keyring.caller(frame)
    return Caller(str(frame.get("Peer-Address")))
