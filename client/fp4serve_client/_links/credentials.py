"""How a client proves who it is, and checks who the server is."""

import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import grpc

from fp4serve_client._messages.errors import argument
from fp4serve_proto.secret_files import check_token, read_secret, read_tokens
from fp4serve_proto.wire import AUTHORIZATION

_File = str | os.PathLike[str] | None
_NO = ("", "0", "false", "no", "off")
_SETTINGS = ("token_file", "ca_file", "cert_file", "key_file", "server_name")


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """A bearer token, TLS, or both.

    Args:
        token: sent with every call.
        token_file: in its place, a file whose first token is sent. It is read whenever one is
            needed, so it may be replaced.
        tls: use TLS, and trust the usual public authorities. Each of the rest implies it.
        ca_file: trust only these PEM certificates.
        cert_file, key_file: the client's own PEM certificate and key, for mutual TLS.
        server_name: the name in the server's certificate, if it is not the address's.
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
        """From FP4SERVE_CLIENT_TOKEN_FILE, FP4SERVE_CLIENT_TLS and so on."""
        given = {name: os.environ.get(f"FP4SERVE_CLIENT_{name.upper()}") for name in _SETTINGS}
        if empty := [name for name, value in given.items() if value == ""]:
            raise ValueError(f"FP4SERVE_CLIENT_{empty[0].upper()} is empty: set it, or unset it")
        tls = os.environ.get("FP4SERVE_CLIENT_TLS", "").lower() not in _NO
        return cls(tls=tls, **given)


def open_channel(
    address: str,
    credentials: Credentials,
    options: Sequence[tuple[str, object]],
    authority: str | None = None,
) -> grpc.Channel:
    if authority and not credentials.server_name:
        options = [*options, ("grpc.default_authority", authority)]
    files = {name: getattr(credentials, name) for name in ("ca_file", "key_file", "cert_file")}
    if not (credentials.tls or credentials.server_name or any(files.values())):
        return grpc.insecure_channel(address, options)
    contents = [read_secret(file, name) if file else None for name, file in files.items()]
    _check_pem(credentials)
    if credentials.server_name:
        options = [*options, ("grpc.ssl_target_name_override", credentials.server_name)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*contents), options)


def metadata(credentials: Credentials) -> tuple[tuple[str, str], ...] | None:
    token = credentials.token
    if credentials.token_file:
        with argument("credentials"):
            if not (tokens := read_tokens(credentials.token_file, "token_file")):
                raise ValueError(f"{credentials.token_file} holds no token")
        token = tokens[0]
    return ((AUTHORIZATION, f"Bearer {token}"),) if token else None


def _check_pem(credentials: Credentials) -> None:
    """gRPC would say only that it cannot connect."""
    context, name = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "ca_file"
    try:
        if credentials.ca_file:
            context.load_verify_locations(credentials.ca_file)
        if credentials.cert_file:
            name = "cert_file and key_file"
            context.load_cert_chain(credentials.cert_file, credentials.key_file, password="")
    except ssl.SSLError as error:
        raise ValueError(
            f"{name}: expected PEM that matches, with no passphrase: {error}"
        ) from None
