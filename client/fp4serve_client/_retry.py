"""Decides whether, and when, a failed call is tried again."""

import random
import time

from grpc import StatusCode

from fp4serve_client._messages.errors import Error

_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.5
_JITTER = 1.5  # Clients that were refused together must not come back together.

_random = random.SystemRandom()  # The global generator belongs to the caller, who may seed it.


class RetryPolicy:
    """Backs off exponentially, from a call's first failure on."""

    def __init__(self, deadline: float, retry_seconds: float) -> None:
        self._until = min(deadline, time.monotonic() + retry_seconds)
        self._pause = _FIRST_PAUSE_SECONDS

    def next_attempt(self, error: Error, may_recover: bool) -> float | None:
        """Return the time of the next attempt, or None if the error stands."""
        is_unreachable = error.code is StatusCode.UNAVAILABLE
        if error.retry_after is None and not (is_unreachable and may_recover):
            return None
        pause = max(self._pause, error.retry_after or 0) * _random.uniform(1, _JITTER)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        when = time.monotonic() + pause
        return when if when < self._until else None
