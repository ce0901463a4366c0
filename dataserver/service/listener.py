"""The sockets that a daemon listens on."""

import ipaddress
import os
import socket

import zmq

from dataserver.service.access import Access, Keyring
from dataserver.service.local_sockets import LocalSockets
from dataserver_client.connection import endpoints
from dataserver_client.errors import UnavailableError, UsageError
from dataserver_client.protocol.messages import MAX_REQUEST_BYTES, MAX_SLOTS


class Listener:
    """One endpoint's ZeroMQ socket. A local endpoint also has a lock and a descriptor socket."""

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        endpoint: str,
        access: Access,
        lock: int | None = None,
        keyring: Keyring | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.path = endpoints.socket_path(endpoint)
        self.keyring = None if self.path else keyring
        self.local_sockets: LocalSockets | None = None
        self.monitor: zmq.Socket[bytes] | None = None
        self.router = router = context.socket(zmq.ROUTER)
        router.linger = 0
        router.router_mandatory = True
        router.maxmsgsize = MAX_REQUEST_BYTES
        router.sndhwm, router.rcvhwm = 4 * MAX_SLOTS, 16
        try:
            if tcp := endpoints.tcp_parts(endpoint):
                self._bind_tcp(tcp, access)
            elif self.path:
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                self.local_sockets = LocalSockets(router, self.path, access.group, lock)
                self.local_sockets.bind()
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise UnavailableError(
                f"cannot listen on {endpoint}: {error.strerror}. If another daemon is there, stop "
                "it; or choose another endpoint with --listen"
            ) from None
        except BaseException:
            self.close()
            raise

    def _bind_tcp(self, tcp: endpoints.Tcp, access: Access) -> None:
        if tcp.host == "*":  # clients are told this host's name, so use its address family
            ipv6 = endpoints.family_of(socket.gethostname()) == socket.AF_INET6
            tcp = tcp._replace(host="::" if ipv6 else "0.0.0.0")
        address = ipaddress.ip_address(socket.getaddrinfo(tcp.host, None, tcp.family)[0][4][0])
        if not address.is_loopback and not self.keyring and not access.insecure:
            raise UsageError(
                f"{self.endpoint} would let anyone on the network read the data. Name the allowed "
                "clients with --allow NAME=KEY (see `dataserver keys`), pass --insecure, or "
                "listen on 127.0.0.1"
            )
        router = self.router
        router.ipv6 = address.version == 6
        # Keep-alives drop a client whose host has vanished within about two minutes.
        router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 30, 10
        # Keep-alives do not run while a batch is in flight. The kernel may check this limit only
        # when it retransmits, which on a fast network is after about 52, 105 and 160 s.
        router.tcp_maxrt = 90_000
        self.monitor = router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        if self.keyring:
            router.curve_server, router.curve_secretkey = True, self.keyring.own.secret
        router.bind(endpoints.Tcp(str(address), tcp.port).address)
        port = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        key = self.keyring.own.public if self.keyring else None
        self.endpoint = endpoints.Tcp(str(address), port, key).endpoint

    def advertised(self) -> str:
        """The endpoint for clients, who cannot connect to "every address"."""
        tcp = endpoints.tcp_parts(self.endpoint)
        if tcp and tcp.host in ("0.0.0.0", "::"):
            return tcp._replace(host=socket.gethostname()).endpoint
        return self.endpoint

    def close(self) -> None:
        if self.monitor is not None:
            self.router.disable_monitor()
            self.monitor.close(linger=0)
        self.router.close(linger=200)  # for the answer to `stop`
        if self.local_sockets is not None:
            self.local_sockets.close()
