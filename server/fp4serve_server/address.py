"""The addresses that the server listens on."""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from fp4serve_proto.wire.addresses import HOST_AND_PORT, LARGEST_PORT
from fp4serve_server.errors import StartupError

DEFAULT_METRICS = "127.0.0.1:8451"


class Address(NamedTuple):
    host: str
    port: int  # 0 takes any free port.

    @classmethod
    def parse(cls, text: str) -> Self:
        found = HOST_AND_PORT.fullmatch(text.strip())
        if not found or int(found[3]) > LARGEST_PORT:
            raise StartupError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:50051 or [::]:50051")
        return cls(found[1] or found[2], int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def is_loopback(self) -> bool:
        """A host name counts only if all of its IP addresses are loopback."""
        return all(ip.is_loopback for ip in self._ips())

    def canonical_host(self) -> str:
        """Give all spellings of an IP one form. Other names stay, since their IPs can change."""
        is_name = ":" not in self.host and any(map(str.isalpha, self.host))
        if is_name and not self.is_loopback():
            return self.host.lower().removesuffix(".")
        ip = min(self._ips(), key=lambda each: (each.version, int(each)))
        return "0.0.0.0" if ip.is_unspecified else str(ip)  # gRPC takes either for both families.

    def check_free(self) -> None:
        with self._bound():
            pass

    @contextlib.contextmanager
    def with_port(self) -> Iterator[Self]:
        """Replace port 0 with a free one, which the system gives nobody else during the block.

        gRPC can still bind it, because our sockets allow reuse and never listen.
        """
        if self.port:
            yield self
        else:
            with self._bound() as port:
                yield self._replace(port=port)

    @contextlib.contextmanager
    def _bound(self) -> Iterator[int]:
        """Try binding, since gRPC explains no failure and is content with half of a host's IPs."""
        found = self._resolve()
        port = self.port
        failures = []
        with contextlib.ExitStack() as sockets:
            for family, kind, _, _, (ip, _, *scope) in found:
                try:
                    probe = sockets.enter_context(socket.socket(family, kind))
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind((ip, port, *scope))
                    port = probe.getsockname()[1]
                except OSError as error:
                    failures.append(error)
                    if error.errno == errno.EADDRINUSE or len(failures) == len(found):
                        raise self.listen_error(error) from None
            yield port

    def listen_error(self, cause: Exception) -> StartupError:
        return StartupError(f"cannot listen on {self}: {getattr(cause, 'strerror', cause)}")

    def _ips(self) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
        return [ipaddress.ip_address(ip) for *_, (ip, *_) in self._resolve()]

    def _resolve(self) -> list[Any]:
        try:
            return socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise self.listen_error(error) from None
