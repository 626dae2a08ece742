"""Decodes the response to a compute request, whichever transport carried it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import codec, framing

ResultSpec = tuple[torch.dtype, tuple[int, ...], int]  # dtype, shape, offset


class ResponseSpec(NamedTuple):
    """This part of a response repeats from call to call."""

    results: Sequence[ResultSpec]
    kernels: tuple[str, ...]
    versions: tuple[str, ...]
    activations: str | None
    results_bytes: int = 0
    failure: pb.Failure | None = None


@dataclass(slots=True)
class Response:
    spec: ResponseSpec
    stage_seconds: Sequence[float]
    batch_requests: int
    tensors: list[Tensor]
    transport: str = ""
    address: str = ""


def from_unary(message: pb.GroupedGemmResponse | pb.MoeResponse) -> Response:
    results = codec.results(message)
    outs = [result.out for result in results]
    spec = ResponseSpec(
        [(codec.torch_dtype(out.dtype), tuple(out.shape), out.offset) for out in outs],
        tuple(message.kernels),
        tuple(result.weights_version for result in results),
        message.activations if isinstance(message, pb.MoeResponse) else None,
    )
    stage_seconds = [getattr(message.timings, stage) for stage in framing.STAGES]
    return Response(spec, stage_seconds, message.batch_requests, [])


def parse(data: bytes) -> tuple[int, Response]:
    message = pb.ComputeResponse.FromString(data)
    response = from_unary(message.moe if message.HasField("moe") else message.grouped_gemm)
    failure = message.failure if message.HasField("failure") else None
    response.spec = response.spec._replace(results_bytes=message.results_bytes, failure=failure)
    return message.id, response


@functools.lru_cache(maxsize=1024)
def spec_of(signature: bytes) -> ResponseSpec:
    return parse(signature)[1].spec
