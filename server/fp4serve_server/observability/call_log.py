"""Names callers, and logs how their calls end."""

import itertools
import logging
import re
import secrets
import time
from typing import NamedTuple

from grpc import StatusCode

from fp4serve_server.observability.logs import fields
from fp4serve_server.status import Status

_LINES_A_SECOND = 20  # It is by status, so no caller can fill a disk or hide others' failures.
_VALID_ID = re.compile(r"[\w.:+=/-]{1,128}", re.ASCII)
_LEVELS = {
    StatusCode.OK: logging.DEBUG,
    StatusCode.INTERNAL: logging.ERROR,
    StatusCode.UNAUTHENTICATED: logging.WARNING,
    StatusCode.PERMISSION_DENIED: logging.WARNING,
    StatusCode.RESOURCE_EXHAUSTED: logging.WARNING,
}

_log = logging.getLogger(__name__)
_ids = map(f"{secrets.token_hex(4)}-{{:x}}".format, itertools.count(1))


class Caller(NamedTuple):
    """Identifies who made an RPC, which may be a stream, or a connection to the socket."""

    request_id: str
    peer: str
    token_digest: bytes = b""


def request_id(asked: object = None) -> str:
    return asked if isinstance(asked, str) and _VALID_ID.fullmatch(asked) else next(_ids)


def logs_successes() -> bool:
    return _log.isEnabledFor(logging.DEBUG)


class _RateLimit:
    second = lines = left_out = 0

    def allows_a_line(self) -> bool:
        second = int(time.monotonic())
        if second != self.second:
            self.second = second
            self.lines = 0
        self.lines += 1
        self.left_out += self.lines > _LINES_A_SECOND
        return self.lines <= _LINES_A_SECOND


_rate_limits = {code: _RateLimit() for code in StatusCode}


def log_call(caller: Caller, operation: str, status: Status, seconds: float) -> None:
    level = _LEVELS.get(status.code, logging.INFO)
    rate_limit = _rate_limits[status.code]
    if not _log.isEnabledFor(level) or not (logs_successes() or rate_limit.allows_a_line()):
        return
    event = fields(
        request_id=caller.request_id,
        peer=caller.peer,
        operation=operation,
        status=status.code.name,
        seconds=round(seconds, 6),
        # The caller is told which value was bad, and that may be a part of a tensor.
        error=None if status.code is StatusCode.INVALID_ARGUMENT else status.message,
        traceback=status.traceback,
        left_out=rate_limit.left_out or None,
    )
    rate_limit.left_out = 0
    _log.log(level, "call ended", extra=event)
