"""Whether a call that has failed is sent again, and when."""

import random
import time

import grpc

from fp4serve_client.errors import Error

RETRY_SECONDS = 60.0

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5
_JITTER = 1.5  # so that those who were refused together do not come back together

_random = random.SystemRandom()  # the module's own is the caller's to seed


class Backoff:
    """Made at a call's first failure."""

    def __init__(self, deadline: float, retry_seconds: float) -> None:
        self._until, self._pause = min(deadline, time.monotonic() + retry_seconds), _FIRST_PAUSE

    def pause_after(self, error: Error, has_met_server: bool) -> float | None:
        """None if the error stands. An address that has never answered is probably a wrong one."""
        is_away = has_met_server and error.code is grpc.StatusCode.UNAVAILABLE
        if error.retry_after is None and not is_away:
            return None
        pause = max(self._pause, error.retry_after or 0) * _random.uniform(1, _JITTER)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return pause if time.monotonic() + pause < self._until else None
