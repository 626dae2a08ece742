"""The gRPC channel to one server, its credentials, and what becomes of it at a fork."""

import difflib
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import grpc

from fp4serve_client._messages.errors import Error, argument, precondition
from fp4serve_proto.secret_files import check_token, read_secret, read_tokens
from fp4serve_proto.wire import AUTHORIZATION

Transport = Literal["auto", "shared", "stream", "unary"]
TlsFiles = tuple[bytes | None, ...]  # authorities, key, certificate

# gRPC aborts in a forked child if another thread was inside it at the fork. So whatever is using it
# has an entry here. A stream's entry is a function that ends it if it is idle, and says if it did.
grpc_users: dict[object, Callable[[], bool] | None] = {}
process_id = os.getpid()  # Asking the system would cost each call microseconds.
_is_grpc_broken = False

_File = str | os.PathLike[str] | None
_PREFIX = "FP4SERVE_CLIENT_"
_SIMILARITY = 0.7
_NO = ("0", "false", "no", "off")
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

    `token_file` is read for each RPC, and its first token is sent. Any of the TLS options implies
    `tls`, which alone trusts the public authorities. `cert_file` and `key_file` are for mutual TLS.
    `server_name` replaces the address as the name that the server's certificate must show. The PEM
    files are read again whenever the server is unreachable.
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
        _check_variables()
        given = {name: os.environ.get(_PREFIX + name.upper()) for name in _SETTINGS}
        tls = os.environ.get("FP4SERVE_CLIENT_TLS", "no").lower() not in _NO
        return cls(tls=tls, **given)


def _check_variables() -> None:
    """Refuse an empty or misspelt variable, which could leave a token or weights unencrypted."""
    known = [name.upper() for name in ("tls", *_SETTINGS)]
    for variable in [each for each in os.environ if each.startswith(_PREFIX)]:
        name = variable.removeprefix(_PREFIX)
        if name in known:
            if not os.environ[variable]:
                raise ValueError(f"{variable} is empty: set it, or unset it")
        # Only near misses count, because the environment is that of someone else's program.
        elif similar := difflib.get_close_matches(name.upper(), known, 1, _SIMILARITY):
            raise ValueError(f"{variable} is not a setting: did you mean {_PREFIX}{similar[0]}?")


class Settings(NamedTuple):
    transport: Transport
    credentials: Credentials
    may_block: bool  # `submit` may wait for the server, since its caller would only wait anyway.


class Channel:
    failure: Error | None = None  # It says why it was closed.

    def __init__(
        self, address: str, settings: Settings, authority: str | None, tls_files: TlsFiles
    ) -> None:
        """`authority` is the name that led to the address, which a certificate has to show."""
        self.address = address
        self.settings = settings
        self.tls_files = tls_files
        server_name = settings.credentials.server_name
        options = list(_CHANNEL_OPTIONS.items())
        if server_name:
            options.append(("grpc.ssl_target_name_override", server_name))
        elif authority:
            options.append(("grpc.default_authority", authority))
        if settings.credentials.tls or server_name or tls_files:
            tls = grpc.ssl_channel_credentials(*tls_files)
            self.grpc = grpc.secure_channel(address, tls, options)
        else:
            self.grpc = grpc.insecure_channel(address, options)

    def metadata(self) -> tuple[tuple[str, str], ...] | None:
        token = self.settings.credentials.token
        if file := self.settings.credentials.token_file:
            with argument("credentials"):
                tokens = read_tokens(file, "token_file")
                if not tokens:
                    raise ValueError(f"{file} holds no token")
            token = tokens[0]
        return ((AUTHORIZATION, f"Bearer {token}"),) if token else None

    def close(self) -> None:
        grpc_users[self] = None
        self.grpc.close()
        grpc_users.pop(self, None)


def read_tls_files(settings: Settings) -> TlsFiles:
    """Read and check the files, since gRPC would say only that it cannot connect."""
    files = {it: getattr(settings.credentials, it) for it in ("ca_file", "key_file", "cert_file")}
    if not any(files.values()):
        return ()
    contents = tuple(read_secret(file, name) if file else None for name, file in files.items())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    name = "ca_file"
    try:
        if files["ca_file"]:
            context.load_verify_locations(files["ca_file"])
        if files["cert_file"]:
            name = "cert_file and key_file"
            context.load_cert_chain(files["cert_file"], files["key_file"], password="")
    except OSError as error:
        message = f"{name}: expected PEM that matches, with no passphrase: {error}"
        raise ValueError(message) from None
    return contents


def check_grpc_is_usable() -> None:
    if _is_grpc_broken:
        raise precondition("gRPC cannot survive a fork during a call: fork between calls, or spawn")


def _end_idle_streams() -> None:
    leaving = {user for user, end in grpc_users.copy().items() if end and end()}
    deadline = time.monotonic() + 1
    while leaving & grpc_users.keys() and time.monotonic() < deadline:
        time.sleep(0.001)


def _after_fork_in_child() -> None:
    global _is_grpc_broken, process_id
    process_id = os.getpid()
    _is_grpc_broken |= bool(grpc_users)
    grpc_users.clear()


os.register_at_fork(before=_end_idle_streams, after_in_child=_after_fork_in_child)
