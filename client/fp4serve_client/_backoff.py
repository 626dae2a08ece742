"""Sending a call again while its server is busy or away."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from fp4serve_client._messages.errors import Error

RETRY_SECONDS = 60.0

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5
_JITTER = 1.5  # so that those who were refused together do not come back together

_Subject = TypeVar("_Subject")
_Reply = TypeVar("_Reply")

_random = random.SystemRandom()  # the module's own is the caller's to seed


def retrying(
    attempt: Callable[[_Subject, float], _Reply],
    subject: _Subject,
    deadline: float,
    retry_seconds: float,
    has_met_server: Callable[[], bool],
) -> _Reply:
    backoff = None
    while True:
        try:
            return attempt(subject, deadline)
        except Error as error:
            backoff = backoff or Backoff(deadline, retry_seconds)
            if not (pause := backoff.pause_after(error, has_met_server())):
                raise
        time.sleep(pause)


async def retrying_async(
    attempt: Callable[[_Subject, float], Awaitable[_Reply]],
    subject: _Subject,
    deadline: float,
    retry_seconds: float,
    has_met_server: Callable[[], bool],
) -> _Reply:
    backoff = None
    while True:
        try:
            return await attempt(subject, deadline)
        except Error as error:
            backoff = backoff or Backoff(deadline, retry_seconds)
            if not (pause := backoff.pause_after(error, has_met_server())):
                raise
        await asyncio.sleep(pause)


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
