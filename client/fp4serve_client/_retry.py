"""Decides whether a failed call is tried again, and backs off exponentially."""

import random

from grpc import StatusCode

from fp4serve_client._messages import Error

_PAUSES = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.5)  # seconds
_JITTER = 1.5  # Clients that were refused together must not come back together.
_MAX_HEADROOM = 0.1  # seconds

_random = random.SystemRandom()  # The global generator belongs to the caller, who may seed it.


def pause_after(error: Error, retries: int, may_recover: bool, seconds_left: float) -> float | None:
    """Return the seconds until the next attempt, or None if the error stands."""
    if error.retry_after is None and not (may_recover and error.code is StatusCode.UNAVAILABLE):
        return None
    pause = _PAUSES[min(retries, len(_PAUSES) - 1)]
    pause = max(pause, error.retry_after or 0) * _random.uniform(1, _JITTER)
    # An attempt that began just before the deadline would expire, and hide this error's cause.
    return pause if pause + min(pause, _MAX_HEADROOM) < seconds_left else None
