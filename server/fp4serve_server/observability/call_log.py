"""Callers, and what the log says of their calls."""

import itertools
import logging
import re
import secrets
import time
from typing import NamedTuple

from grpc import StatusCode

from fp4serve_server.observability.logs import fields
from fp4serve_server.status import Status

_LINES_A_SECOND = 20  # for each status, so that no caller can fill a disk or hide others' failures
_GOOD_ID = re.compile(r"[\w.:+=/-]{1,128}", re.ASCII)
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
    """Of one gRPC call, which may be a stream, or on one connection to the socket."""

    request_id: str
    peer: str
    token: bytes = b""  # its digest


def request_id(asked: object = None) -> str:
    return asked if isinstance(asked, str) and _GOOD_ID.fullmatch(asked) else next(_ids)


def logs_successes() -> bool:
    return _log.isEnabledFor(logging.DEBUG)


class _Allowance:
    second = lines = left_out = 0

    def allows_a_line(self) -> bool:
        if (second := int(time.monotonic())) != self.second:
            self.second, self.lines = second, 0
        self.lines += 1
        self.left_out += self.lines > _LINES_A_SECOND
        return self.lines <= _LINES_A_SECOND


_allowances = {code: _Allowance() for code in StatusCode}


def log_call(caller: Caller, operation: str, status: Status, seconds: float) -> None:
    level, allowance = _LEVELS.get(status.code, logging.INFO), _allowances[status.code]
    if not _log.isEnabledFor(level) or not (logs_successes() or allowance.allows_a_line()):
        return
    left_out, allowance.left_out = allowance.left_out, 0
    event = fields(
        request_id=caller.request_id,
        peer=caller.peer,
        operation=operation,
        status=status.code.name,
        seconds=round(seconds, 6),
        # The caller is told which value was bad, and that may be a part of a tensor.
        error=None if status.code is StatusCode.INVALID_ARGUMENT else status.message,
        traceback=status.trace,
        left_out=left_out or None,
    )
    _log.log(level, "call ended", extra=event)
