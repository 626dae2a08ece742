"""The variables that an engine's user sets."""

import math
import os

LOCAL = "local"  # This address runs the experts in the engine's own process.

_DEFAULT_WAIT_SECONDS = 600


def address() -> str:
    """Return FP4SERVE_ADDRESS, which is empty if the plugins are to do nothing."""
    return os.environ.get("FP4SERVE_ADDRESS", "").strip()


def wait_seconds() -> float:
    """Return how long an engine waits for its servers, at its start and for each call."""
    text = os.environ.get("FP4SERVE_WAIT_SECONDS", str(_DEFAULT_WAIT_SECONDS))
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"FP4SERVE_WAIT_SECONDS is {text!r}: give a number of seconds above 0")
    return seconds
