"""The opt-in HTTP port: /health and /metrics."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler
from typing import Any

from dataserver.engine.loop import Loop
from dataserver_client.connection.endpoints import family_of
from dataserver_client.errors import UnavailableError

_ANSWER_S = 2.0
_MAX_CONNECTIONS = 16  # so that idle connections cannot use up threads and descriptors
_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


class HttpServer(socketserver.ThreadingTCPServer):
    """Binds its port when it is made, and answers requests inside `serving`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, loop: Loop) -> None:
        self.address_family = family_of(host)
        self._loop = loop
        self._status: Callable[[], dict[str, Any]] = dict
        self._requests: list[Any] = []
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise UnavailableError(
                f"cannot answer HTTP on {host}:{port}: {error.strerror}. Choose another --http"
            ) from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"

    @contextlib.contextmanager
    def serving(self, status: Callable[[], dict[str, Any]]) -> Iterator[None]:
        self._status = status
        threading.Thread(target=self.serve_forever, args=[0.1], name="http", daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()

    def status(self) -> dict[str, Any]:
        """Fetch the status from the event loop. Raises TimeoutError if the loop is stuck."""
        answer: Future[dict[str, Any]] = Future()

        def collect() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(self._status())
                except Exception as error:
                    answer.set_exception(error)

        self._loop.post(collect)
        try:
            return answer.result(_ANSWER_S)
        finally:
            answer.cancel()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._requests = [each for each in self._requests if each.fileno() >= 0] + [request]
        if len(self._requests) > _MAX_CONNECTIONS:
            with contextlib.suppress(OSError):
                self._requests.pop(0).shutdown(socket.SHUT_RDWR)
        return True


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 5.0

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the other end has gone
            super().handle()

    def do_GET(self) -> None:
        code, kind, body = self._page(self.path.partition("?")[0])
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _page(self, path: str) -> tuple[int, str, bytes]:
        if path not in ("/health", "/metrics"):
            return 404, _TEXT, b"try /health or /metrics\n"
        try:
            status = self.server.status()
        except TimeoutError:
            return 503, _TEXT, b"the event loop does not answer\n"
        if path == "/metrics":
            from dataserver.service.metrics import exposition

            return 200, _METRICS, exposition(status)
        if status["workers"]["failure"]:
            return 503, _TEXT, b"no worker can be started\n"
        if any(row["state"] == "ready" for row in status["datasets"].values()):
            return 200, _TEXT, b"ok\n"
        return 503, _TEXT, b"no dataset is open yet\n"

    def log_message(self, *_: Any) -> None:
        """Log nothing, because a line for each scrape would flood the log."""
