"""Tokens, TLS, and the gRPC channel that uses them."""

import os
import ssl
from dataclasses import dataclass, field
from typing import Self

import grpc

from fp4serve_client._messages.errors import argument
from fp4serve_client._transport import forks
from fp4serve_proto.secret_files import check_token, read_secret, read_tokens
from fp4serve_proto.wire import AUTHORIZATION

TlsFiles = tuple[bytes | None, ...]

_File = str | os.PathLike[str] | None
_NO = ("", "0", "false", "no", "off")
_SETTINGS = ("token_file", "ca_file", "cert_file", "key_file", "server_name")
_CHANNEL_OPTIONS: dict[str, object] = {
    "grpc.max_receive_message_length": -1,  # The server's limit is the one that counts.
    "grpc.enable_http_proxy": 0,  # $https_proxy would capture even loopback calls.
    "grpc.use_local_subchannel_pool": 1,  # Clients must not share one connection's limits.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.keepalive_time_ms": 15_000,  # A host that has vanished closes nothing.
    "grpc.keepalive_timeout_ms": 15_000,
    "grpc.http2.ping_timeout_ms": 15_000,
    "grpc.http2.max_pings_without_data": 0,
}


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """A bearer token, TLS, or both.

    The token file is read for each RPC, and the TLS files whenever the server is unreachable, so
    all of them may be replaced under a running client.

    Args:
        token: It is sent with every call.
        token_file: The first token in this file is sent instead.
        tls: Use TLS, and trust the usual public authorities. Each option below implies it.
        ca_file: Trust only these PEM certificates.
        cert_file, key_file: The client presents this PEM certificate and key, for mutual TLS.
        server_name: The server's certificate must show this name instead of the address's.
    """

    token: str | None = field(default=None, repr=False)
    token_file: _File = None
    tls: bool = False
    ca_file: _File = None
    cert_file: _File = None
    key_file: _File = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if self.token is not None:
            check_token(self.token, "token")
            if self.token_file:
                raise ValueError("token and token_file are both given: choose one")
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file go together")

    @classmethod
    def from_environment(cls) -> Self:
        """Read FP4SERVE_CLIENT_TOKEN_FILE, FP4SERVE_CLIENT_TLS and so on."""
        given = {name: os.environ.get(f"FP4SERVE_CLIENT_{name.upper()}") for name in _SETTINGS}
        if empty := [name for name, value in given.items() if value == ""]:
            raise ValueError(f"FP4SERVE_CLIENT_{empty[0].upper()} is empty: set it, or unset it")
        tls = os.environ.get("FP4SERVE_CLIENT_TLS", "").lower() not in _NO
        return cls(tls=tls, **given)


def read_tls_files(credentials: Credentials) -> TlsFiles:
    """Return the authorities, the key and the certificate, or () if none of them is named."""
    files = {name: getattr(credentials, name) for name in ("ca_file", "key_file", "cert_file")}
    if not any(files.values()):
        return ()
    contents = tuple(read_secret(file, name) if file else None for name, file in files.items())
    _check_pem(credentials)
    return contents


def open_channel(
    address: str, credentials: Credentials, files: TlsFiles, authority: str | None
) -> grpc.Channel:
    forks.check_grpc_is_usable()
    options = list(_CHANNEL_OPTIONS.items())
    if credentials.server_name:
        options.append(("grpc.ssl_target_name_override", credentials.server_name))
    elif authority:
        options.append(("grpc.default_authority", authority))
    with forks.using_grpc():
        if credentials.tls or credentials.server_name or files:
            return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)
        return grpc.insecure_channel(address, options)


def metadata(credentials: Credentials) -> tuple[tuple[str, str], ...] | None:
    token = credentials.token
    if credentials.token_file:
        with argument("credentials"):
            if not (tokens := read_tokens(credentials.token_file, "token_file")):
                raise ValueError(f"{credentials.token_file} holds no token")
        token = tokens[0]
    return ((AUTHORIZATION, f"Bearer {token}"),) if token else None


def _check_pem(credentials: Credentials) -> None:
    """Name a bad file, since gRPC would say only that it cannot connect."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    name = "ca_file"
    try:
        if credentials.ca_file:
            context.load_verify_locations(credentials.ca_file)
        if credentials.cert_file:
            name = "cert_file and key_file"
            context.load_cert_chain(credentials.cert_file, credentials.key_file, password="")
    except OSError as error:
        raise ValueError(
            f"{name}: expected PEM that matches, with no passphrase: {error}"
        ) from None
