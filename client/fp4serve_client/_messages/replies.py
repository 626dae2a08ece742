"""What comes back on any link."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import codec, framing
from fp4serve_proto.wire.memory import tensor_from_buffer


class Result(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int


class Reply(NamedTuple):
    """All of a ComputeResponse that is not in its head. Calls of one form share it."""

    results: Sequence[Result]
    results_bytes: int
    kernels: tuple[str, ...]
    versions: tuple[str, ...]
    activations: str | None
    failure: pb.Failure | None

    def tensors(self, memory: memoryview) -> list[Tensor]:
        return [tensor_from_buffer(memory, *result) for result in self.results]


Heard = tuple[Reply, Sequence[float], int]  # with the seconds of each stage, and the batch's calls
Answer = tuple[str, Heard, list[Tensor]]  # the transport that it came by, and the results
Meanwhile = Callable[[], object] | None  # called each time that a call is sent, before it waits


def read(data: bytes) -> tuple[int, Heard]:
    """Of a message that only continues an answer, just the id means anything."""
    if head := framing.unpack_response_header(data):
        id, stages, batch_requests, form = head
        return id, (_reply_of_form(form), stages, batch_requests)
    response = pb.ComputeResponse.FromString(data)
    return response.id, _heard_of(response)


def heard_of(answer: pb.GroupedGemmResponse | pb.MoeResponse) -> Heard:
    results = codec.results(answer)
    reply = Reply(
        [Result(codec.torch_dtype(r.out.dtype), tuple(r.out.shape), r.out.offset) for r in results],
        0,
        tuple(answer.kernels),
        tuple(result.weights_version for result in results),
        answer.activations if isinstance(answer, pb.MoeResponse) else None,
        None,
    )
    return (
        reply,
        [getattr(answer.timings, stage) for stage in framing.STAGES],
        answer.batch_requests,
    )


def _heard_of(response: pb.ComputeResponse) -> Heard:
    reply, stages, batch = heard_of(
        response.moe if response.HasField("moe") else response.grouped_gemm
    )
    failure = response.failure if response.HasField("failure") else None
    return reply._replace(results_bytes=response.results_bytes, failure=failure), stages, batch


@functools.lru_cache(maxsize=1024)
def _reply_of_form(form: bytes) -> Reply:
    return _heard_of(pb.ComputeResponse.FromString(form))[0]
