"""What the links share."""

import math
import time
from collections.abc import Sequence

from fp4serve_proto.v1 import fp4serve_pb2 as pb

Reply = pb.GroupedGemmResponse | pb.MoeResponse
# The transport's name, the reply, and the memory that its results lie in: one for each, or for all.
Answer = tuple[str, Reply, Sequence[memoryview]]

_SHORTEST_TIMEOUT = 1e-9  # on the wire, 0 means none


def seconds_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(_SHORTEST_TIMEOUT, deadline - time.monotonic())


def reply_of(response: pb.ComputeResponse) -> Reply:
    return response.moe if response.HasField("moe") else response.grouped_gemm


def cancellation(id: int) -> bytes:
    return pb.ComputeRequest(id=id, cancel={}).SerializeToString()
