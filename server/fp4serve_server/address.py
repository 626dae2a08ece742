"""The addresses that the server listens on."""

import errno
import ipaddress
import socket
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
        return all(ipaddress.ip_address(ip).is_loopback for *_, (ip, *_) in self._resolve())

    def check_free(self) -> None:
        """Try binding, since gRPC explains no failure and is content with half of a host's IPs."""
        found = self._resolve()
        failures = []
        for family, kind, _, _, address in found:
            try:
                with socket.socket(family, kind) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(address)
            except OSError as error:
                failures.append(error)
                if error.errno == errno.EADDRINUSE or len(failures) == len(found):
                    raise self.listen_error(error) from None

    def listen_error(self, cause: Exception) -> StartupError:
        return StartupError(f"cannot listen on {self}: {getattr(cause, 'strerror', cause)}")

    def _resolve(self) -> list[Any]:
        try:
            return socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise self.listen_error(error) from None
