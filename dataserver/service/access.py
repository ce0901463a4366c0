"""Who may connect, and who a client is."""

import hashlib
import hmac
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import zmq

from dataserver.engine.loop import Loop
from dataserver.service.fd_socket import Peer, user_name
from dataserver_client.connection.connection_file import ConnectionFile
from dataserver_client.connection.daemon_socket import has_input
from dataserver_client.connection.keys import KeyPair, key_text
from dataserver_client.errors import AccessError

log = logging.getLogger("dataserver.clients")


@dataclass(frozen=True)
class Access:
    """Who may connect, besides the daemon's owner on its local socket."""

    insecure: bool = False
    group: str | None = None
    # This maps public keys to names. With None, TCP uses no keys.
    allow: Mapping[bytes, str] | None = None


class Caller(NamedTuple):
    """Who a client is, and whether it may act as the daemon's owner."""

    user: str
    owner: bool = False


def local_caller(peer: Peer | None) -> Caller:
    return Caller(user_name(peer.uid), peer.uid in (0, os.getuid())) if peer else Caller("local")


class Keyring:
    """Answers ZeroMQ's question (ZAP) about each client's key.

    Without it ZeroMQ would admit any key, so make it before the sockets and close it after them.
    """

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        loop: Loop,
        own: KeyPair,
        allow: Mapping[bytes, str],
    ) -> None:
        self.own = own
        self._callers = {key_text(key): Caller(name) for key, name in allow.items()}
        owner = allow.get(own.public, user_name(os.getuid()))
        self._callers[key_text(own.public)] = Caller(owner, owner=True)
        self._socket = context.socket(zmq.REP)
        self._socket.linger = 0
        self._socket.bind("inproc://zeromq.zap.01")
        loop.watch(self._socket.fileno(), self._answer)
        self._answer()  # ZeroMQ signals the descriptor only after the socket has been drained.

    def caller(self, frame: zmq.Frame) -> Caller:
        try:
            return self._callers[str(frame.get("User-Id"))]
        except (KeyError, zmq.ZMQError):
            raise AccessError("this connection's key has not been checked") from None

    def close(self) -> None:
        self._socket.close()

    def _answer(self) -> None:
        while has_input(self._socket):
            version, number, _, address, _, _, *credentials = self._socket.recv_multipart()
            key = key_text(b"".join(credentials))
            if key not in self._callers:
                log.warning("refused the key %s from %s", key, address.decode(errors="replace"))
            code = b"200" if key in self._callers else b"400"
            self._socket.send_multipart([version, number, code, b"", key.encode(), b""])


class OwnerAuth:
    """Challenges a client to prove that it can read the owner's connection file.

    Each connection gets a different challenge, so a proof cannot be replayed.
    """

    def __init__(self, connection_file: ConnectionFile) -> None:
        self._connection_file = connection_file
        self._salt = os.urandom(32)

    def challenge(self, endpoint: str, identity: bytes) -> bytes:
        return hmac.digest(self._salt, os.fsencode(endpoint) + b"\0" + identity, hashlib.sha256)

    def passes(self, challenge: bytes, proof: bytes) -> bool:
        return hmac.compare_digest(proof, self._connection_file.proof(challenge))
