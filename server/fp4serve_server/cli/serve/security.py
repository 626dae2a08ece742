"""The flags of `serve` that say who is let in. They keep it from being open by accident."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import grpc

from fp4serve_server.address import Address
from fp4serve_server.cli.options import flag, nonempty_path
from fp4serve_server.errors import StartupError
from fp4serve_server.frontend.auth import Authenticator, Permission
from fp4serve_server.frontend.grpc.tls import TlsFiles


@dataclass(frozen=True)
class SecurityArgs:
    title: ClassVar = "Security"

    tls_cert: Annotated[Path | None, nonempty_path("Serve TLS with this PEM chain.")] = None
    tls_key: Annotated[Path | None, nonempty_path("Use this PEM key with --tls-cert.")] = None
    tls_client_ca: Annotated[
        Path | None, nonempty_path("Require client certificates from this CA.")
    ] = None
    compute_tokens: Annotated[Path | None, nonempty_path("Let this file's tokens compute.")] = None
    weights_tokens: Annotated[
        Path | None, nonempty_path("Let this file's tokens change weights.")
    ] = None
    allow_unauthenticated: Annotated[bool, flag("Let anyone in, even beyond loopback.")] = False
    allow_plaintext: Annotated[
        bool, flag("Take tokens without TLS beyond loopback, because something else encrypts.")
    ] = False
    allow_public_metrics: Annotated[bool, flag("Allow --metrics beyond loopback.")] = False

    def tls(self) -> grpc.ServerCredentials | None:
        if self.tls_cert and self.tls_key:
            return TlsFiles(self.tls_cert, self.tls_key, self.tls_client_ca).credentials()
        if self.tls_cert or self.tls_key or self.tls_client_ca:
            raise StartupError("TLS needs both --tls-cert and --tls-key")
        return None

    def authenticator(self, address: Address, metrics: Address) -> Authenticator:
        given = {Permission.COMPUTE: self.compute_tokens, Permission.WEIGHTS: self.weights_tokens}
        files = {permission: path for permission, path in given.items() if path}
        auth = Authenticator(files, has_certificates=self.tls_client_ca is not None)
        if not (metrics.is_loopback() or self.allow_public_metrics):
            raise StartupError(
                f"--metrics {metrics} would show layers' names and load to whoever can reach it: "
                "add --allow-public-metrics, or listen on 127.0.0.1"
            )
        if address.is_loopback():
            return auth
        if not (auth.is_required or self.allow_unauthenticated):
            raise StartupError(
                f"--listen {address} would let in whoever can reach it: give --compute-tokens or "
                "--tls-client-ca, or add --allow-unauthenticated"
            )
        if files and not (self.tls_cert or self.allow_plaintext):
            raise StartupError(
                f"--listen {address} would have tokens cross the network as plain text: give "
                "--tls-cert and --tls-key, or add --allow-plaintext if something else encrypts"
            )
        return auth
