"""The server's certificate, and the authority that its clients' must come from."""

import logging
import ssl
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc

from fp4serve_proto.secret_files import read_secret
from fp4serve_server.errors import StartupError, as_startup_error
from fp4serve_server.observability.logs import fields

_FLAGS = ("--tls-cert", "--tls-key", "--tls-client-ca")

_log = logging.getLogger(__name__)


class TlsFiles(NamedTuple):
    certificate: Path
    key: Path
    client_ca: Path | None

    def credentials(self) -> grpc.ServerCredentials:
        """Give each new connection what the files hold then, so a renewal needs no restart."""
        at_start = self._read()
        first = self._configuration(at_start)
        seen: list[bytes] | None = at_start

        def renewed() -> Any:
            """Return a new configuration, or None to keep the last one."""
            nonlocal seen
            before, seen = seen, None
            try:
                seen = contents = self._read()
                return None if contents == before else self._configuration(contents)
            except StartupError as error:
                if seen != before:
                    _log.error("the certificate stays as it was", extra=fields(error=str(error)))
                return None

        return grpc.dynamic_ssl_server_credentials(first, renewed, self.client_ca is not None)

    def _read(self) -> list[bytes]:
        files = zip(self, _FLAGS, strict=True)
        with as_startup_error():
            return [read_secret(path, flag) for path, flag in files if path]

    def _configuration(self, contents: list[bytes]) -> grpc.ServerCertificateConfiguration:
        """Check the files with Python's TLS first, since gRPC says only that it cannot bind."""

        def no_password() -> NoReturn:
            raise StartupError(f"{self.key} is encrypted: give a key with no passphrase")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        problem = f"{self.certificate} and {self.key} are not a PEM certificate and its key"
        try:
            context.load_cert_chain(self.certificate, self.key, no_password)
            if self.client_ca:
                problem = f"{self.client_ca} holds no PEM certificate"
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            raise StartupError(f"{problem}: {error}") from None
        certificate, key, *authority = contents
        return grpc.ssl_server_certificate_configuration([(key, certificate)], *authority)
