"""Who may do what: bearer tokens from files, and the keys that open the same-host socket."""

import asyncio
import enum
import hashlib
import hmac
import logging
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path

from grpc import StatusCode

from fp4serve_proto.secret_files import read_tokens
from fp4serve_server.errors import RequestError, StartupError, as_startup_error
from fp4serve_server.observability.logs import fields

_REREAD_SECONDS = 1

_log = logging.getLogger(__name__)


class Permission(enum.Enum):
    READ = "read"  # any token has it
    COMPUTE = "compute"
    WEIGHTS = "change weights"


class Access:
    """A right without a file is everyone's, but weights never are while computing is not."""

    def __init__(self, files: Mapping[Permission, Path], *, has_certificates: bool = False) -> None:
        self._files, self._secret = files, secrets.token_bytes()
        self.authenticates = has_certificates or Permission.COMPUTE in files
        with as_startup_error():
            self._tokens = {right: self._read(right) for right in files}
        for right, path in files.items():
            if not self._tokens[right]:
                raise StartupError(f"{path} holds no token")

    def check(self, authorization: object, right: Permission) -> bytes:
        """Takes the metadata's value, if there was one. Returns its token's digest."""
        scheme, _, token = str(authorization or "").partition(" ")
        digest = _digest(token.strip()) if scheme.lower() == "bearer" else b""
        if self.allows(digest, right):
            return digest
        if any(digest in known for known in self._tokens.values()):
            raise RequestError(f"this token may not {right.value}", StatusCode.PERMISSION_DENIED)
        problem = "the token is not known" if digest else "this call needs `Bearer TOKEN`"
        raise RequestError(f"authorization: {problem}", StatusCode.UNAUTHENTICATED)

    def allows(self, digest: bytes, right: Permission) -> bool:
        if right in self._tokens:
            return digest in self._tokens[right]
        if Permission.COMPUTE not in self._tokens:
            return True
        return right is Permission.READ and any(digest in known for known in self._tokens.values())

    def socket_key(self, digest: bytes) -> bytes:
        """It proves that a gRPC call was let in, with whatever certificate and token that took."""
        if not self.authenticates:
            return b""
        return digest + hmac.digest(self._secret, digest, "sha256")

    def check_socket_key(self, key: bytes) -> bytes:
        """Returns the digest of the token that it was given to."""
        digest = key[: -hashlib.sha256().digest_size]
        if hmac.compare_digest(key, self.socket_key(digest)) and self.allows(
            digest, Permission.COMPUTE
        ):
            return digest
        raise RequestError("socket_key: it is not one from Info", StatusCode.UNAUTHENTICATED)

    async def follow_files(self, on_change: Callable[[], object]) -> None:
        await asyncio.gather(*(self._follow(right, on_change) for right in self._files))

    async def _follow(self, right: Permission, on_change: Callable[[], object]) -> None:
        """A change counts once it has been seen twice, since a file may be half written."""
        last: frozenset[bytes] | str = self._tokens[right]
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            found: frozenset[bytes] | str
            try:
                found = await asyncio.to_thread(self._read, right)
            except ValueError as error:
                if (found := str(error)) != last:
                    _log.error("the tokens stay as they were", extra=fields(error=found))
            if found == last and not isinstance(found, str) and found != self._tokens[right]:
                self._tokens[right] = found
                _log.info("the tokens have changed", extra=fields(file=str(self._files[right])))
                on_change()
            last = found

    def _read(self, right: Permission) -> frozenset[bytes]:
        """As digests, so that the time of a lookup tells nothing of a token."""
        tokens = read_tokens(self._files[right], f"--{right.name.lower()}-tokens")
        return frozenset(map(_digest, tokens))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
