"""Deadlines, which are times on the monotonic clock, or infinity."""

import math
import time

from fp4serve_client._messages.errors import argument
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_SHORTEST_TIMEOUT = 1e-9  # on the wire, 0 means none
_LONGEST_TIMEOUT = 1e8  # far longer ones overflow in gRPC, and expire at once


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, float) and timeout < _LONGEST_TIMEOUT):
        with argument("timeout"):
            if math.isnan(timeout):
                raise ValueError("it is NaN")
            timeout = min(timeout, _LONGEST_TIMEOUT)
    return time.monotonic() + timeout


def seconds_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(_SHORTEST_TIMEOUT, deadline - time.monotonic())


def cancellation(id: int) -> bytes:
    """For a caller that has stopped waiting."""
    return pb.ComputeRequest(id=id, cancel={}).SerializeToString()
