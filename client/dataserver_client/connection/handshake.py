"""Connects over TCP, and tells a daemon that refuses us from one that is going down."""

import socket
import sys
import time

import zmq

from dataserver_client.connection import keys
from dataserver_client.connection.endpoints import Tcp
from dataserver_client.errors import AccessError

FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_SIGNATURE, _MAJOR_VERSION = b"\xff" + bytes(8) + b"\x7f", b"\x03"  # how a ZMTP greeting starts
_GREETING_BYTES = 64
_TIMEOUT_S = 2.0
_TRIES = 3


def next_event(monitor: "zmq.Socket[bytes]") -> int:
    return int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder)


class Handshake:
    def __init__(self, tcp: Tcp) -> None:
        self._tcp = tcp
        self._own = keys.load(keys.key_file()) if tcp.key else None

    def connect(self, dealer: "zmq.Socket[bytes]") -> None:
        dealer.ipv6 = self._tcp.family == socket.AF_INET6
        if self._own and self._tcp.key:
            dealer.curve_serverkey = self._tcp.key
            dealer.curve_publickey, dealer.curve_secretkey = self._own.public, self._own.secret
        dealer.connect(self._tcp.address)

    def refusal(self, context: "zmq.Context[zmq.Socket[bytes]]", event: int) -> AccessError | None:
        """Why a handshake failed, unless the daemon may just have been going down."""
        daemon = f"the daemon at {self._tcp.address}"
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and self._own:
            return AccessError(
                f"{daemon} does not allow your key. Ask its owner to add it to the config's "
                f'[allow] table: NAME = "{keys.key_text(self._own.public)}"'
            )
        mechanism = self._mechanism_if_refused(context)
        way_out = "Use the endpoint that `dataserver serve` logs"
        if mechanism == b"CURVE" and self._own:
            return AccessError(
                f"{daemon} has a different key from the one in the endpoint. {way_out}"
            )
        if mechanism == b"CURVE":
            return AccessError(
                f"{daemon} needs keys. {way_out}, tcp://KEY@HOST:PORT, and give its owner what "
                "`dataserver keys` prints"
            )
        if mechanism == b"NULL" and self._own:
            return AccessError(
                f"{daemon} uses no keys, so it cannot prove who it is. Start it with --allow, or "
                "leave KEY@ out of the endpoint"
            )
        return None

    def _mechanism_if_refused(self, context: "zmq.Context[zmq.Socket[bytes]]") -> bytes | None:
        """A daemon that refuses a handshake only disconnects, just as a dying daemon does.

        So begin a greeting on a second connection, try again, and then finish that greeting.
        If that works, one daemon was alive throughout, and the greeting names its mechanism.
        """
        try:
            with socket.socket(self._tcp.family) as probe, probe.makefile("rb") as reader:
                probe.settimeout(_TIMEOUT_S)
                probe.connect((self._tcp.host, self._tcp.port))
                probe.sendall(_SIGNATURE)
                greeting = reader.read(len(_SIGNATURE))
                if greeting[:1] != _SIGNATURE[:1]:
                    return None
                if not all(self._fails(context) for _ in range(_TRIES)):
                    return None
                probe.sendall(_MAJOR_VERSION)
                greeting += reader.read(_GREETING_BYTES - len(greeting))
        except OSError:
            return None
        return greeting[12:32].rstrip(b"\0")

    def _fails(self, context: "zmq.Context[zmq.Socket[bytes]]") -> bool:
        with context.socket(zmq.DEALER) as dealer:
            dealer.linger = 0
            others = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECT_RETRIED
            monitor = dealer.get_monitor_socket(FAILURES | others)
            try:
                self.connect(dealer)
                event = next_event(monitor) if monitor.poll(int(_TIMEOUT_S * 1000)) else 0
            finally:
                dealer.disable_monitor()
                monitor.close(linger=0)
        time.sleep(0.02)  # a daemon's sockets do not all close in the same instant
        return bool(event & FAILURES) and event != zmq.EVENT_HANDSHAKE_FAILED_AUTH
