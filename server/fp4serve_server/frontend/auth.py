"""Decides who may do what, by bearer tokens from files and by keys to the shared-memory socket."""

import asyncio
import contextlib
import enum
import hashlib
import hmac
import logging
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path

from grpc import StatusCode

from fp4serve_proto.secret_files import read_tokens
from fp4serve_server.errors import StartupError, as_startup_error
from fp4serve_server.observability.logs import fields
from fp4serve_server.status import RequestError

_REREAD_SECONDS = 1

_log = logging.getLogger(__name__)


class Permission(enum.Enum):
    READ = "read"  # Every token has this one.
    COMPUTE = "compute"
    WEIGHTS = "change weights"


class Authenticator:
    """A permission that has no file is open to all, unless computing needs a token."""

    def __init__(self, files: Mapping[Permission, Path], *, has_certificates: bool = False) -> None:
        self._files = files
        self._secret = secrets.token_bytes()
        self.is_required = has_certificates or Permission.COMPUTE in files
        with as_startup_error():
            self._tokens = {permission: self._read(permission) for permission in files}
        for permission, path in files.items():
            if not self._tokens[permission]:
                raise StartupError(f"{path} holds no token")

    def check(self, authorization: object, permission: Permission) -> bytes:
        """Check the value of the metadata, if there was one, and return its token's digest."""
        scheme, _, token = str(authorization or "").partition(" ")
        digest = _digest(token.strip()) if scheme.lower() == "bearer" else b""
        if self.allows(digest, permission):
            return digest
        if any(digest in known for known in self._tokens.values()):
            message = f"this token may not {permission.value}"
            raise RequestError(message, StatusCode.PERMISSION_DENIED)
        problem = "the token is not known" if digest else "this call needs `Bearer TOKEN`"
        raise RequestError(f"authorization: {problem}", StatusCode.UNAUTHENTICATED)

    def allows(self, digest: bytes, permission: Permission) -> bool:
        if permission in self._tokens:
            return digest in self._tokens[permission]
        if Permission.COMPUTE not in self._tokens:
            return True
        return permission is Permission.READ and any(digest in it for it in self._tokens.values())

    def socket_key(self, digest: bytes) -> bytes:
        """Return proof that an RPC was let in, with whatever certificate and token that took."""
        if not self.is_required:
            return b""
        return digest + hmac.digest(self._secret, digest, "sha256")

    def check_socket_key(self, key: bytes) -> bytes:
        """Return the digest of the token that this key was given to."""
        digest = key[: -hashlib.sha256().digest_size]
        is_ours = hmac.compare_digest(key, self.socket_key(digest))
        if is_ours and self.allows(digest, Permission.COMPUTE):
            return digest
        raise RequestError("socket_key: it is not one from Info", StatusCode.UNAUTHENTICATED)

    async def watch_files(self, on_change: Callable[[], object]) -> None:
        await asyncio.gather(*(self._watch_file(each, on_change) for each in self._files))

    async def _watch_file(self, permission: Permission, on_change: Callable[[], object]) -> None:
        """Take a change once it has been read twice, since a file may be half written."""
        last: frozenset[bytes] | str = self._tokens[permission]
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            found: frozenset[bytes] | str
            try:
                found = await asyncio.to_thread(self._reread, permission)
            except ValueError as error:
                found = str(error)
                if found != last:
                    _log.error("the tokens stay as they were", extra=fields(error=found))
            if found == last and not isinstance(found, str) and found != self._tokens[permission]:
                self._tokens[permission] = found
                event = fields(file=str(self._files[permission]))
                _log.info("the tokens have changed", extra=event)
                on_change()
            last = found

    def _reread(self, permission: Permission) -> frozenset[bytes]:
        """Whoever deletes a file means to revoke its tokens."""
        with contextlib.suppress(OSError):  # Reading it will say what is wrong.
            if not self._files[permission].exists():
                return frozenset()
        return self._read(permission)

    def _read(self, permission: Permission) -> frozenset[bytes]:
        """Read tokens as digests, so that the time of a lookup tells nothing about a token."""
        tokens = read_tokens(self._files[permission], f"--{permission.name.lower()}-tokens")
        return frozenset(map(_digest, tokens))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
