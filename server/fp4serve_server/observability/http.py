"""The HTTP endpoints /metrics, /metrics/experts, /livez and /readyz."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import urlsplit

import prometheus_client
from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from fp4serve_server.address import Address

_STOP_POLL_SECONDS = 0.1
_MAX_CLIENTS = 64
_PATHS = "Not found. Ask for /metrics, /metrics/experts, /livez or /readyz.\n"


class MetricsServer(socketserver.ThreadingTCPServer):
    """Answers, on threads of its own, while its `with` block lasts."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CLIENTS

    def __init__(self, address: Address) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.alive = True
        self.ready = False
        self._clients: list[socket.socket] = []  # oldest first
        self.before_scrape: Callable[[], object] = tuple
        self.expert_counts: Callable[[], Iterable[str]] = tuple
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        prometheus_client.disable_created_metrics()
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise address.listen_error(error) from None
        self.address = address._replace(port=self.socket.getsockname()[1])

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[_STOP_POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def process_request(self, request: Any, address: Any) -> None:
        """Give a client a thread. The oldest makes way, so idle ones cannot keep a probe out."""
        self._clients = [*(each for each in self._clients if each.fileno() >= 0), request]
        if len(self._clients) > _MAX_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, address)


class _Handler(MetricsHandler):
    server: MetricsServer
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, ValueError):  # It hung up, or sent no URL.
            super().handle()

    def do_GET(self) -> None:
        match urlsplit(self.path).path:
            case "/metrics":
                self.server.before_scrape()
                self.registry = self.server.registry
                super().do_GET()
            case "/metrics/experts":
                self.server.before_scrape()
                self._respond(HTTPStatus.OK, self.server.expert_counts())
            case "/livez" | "/readyz" as probe:
                is_healthy = self.server.alive and (self.server.ready or probe == "/livez")
                status = HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE
                self._respond(status, [f"{status.phrase}\n"])
            case _:
                self._respond(HTTPStatus.NOT_FOUND, [_PATHS])

    def _respond(self, status: HTTPStatus, body: Iterable[str]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.end_headers()
        for text in body:
            self.wfile.write(text.encode())
