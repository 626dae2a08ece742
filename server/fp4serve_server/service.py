"""The operations, from serialised requests to serialised replies, whatever carried them."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TypeVar

import torch
from google.protobuf.message import DecodeError, Message

from fp4serve_kernels import PreparedLayer
from fp4serve_kernels.checks import MAX_GROUPS
from fp4serve_kernels.devices import device_name
from fp4serve_kernels.lineup import lineup
from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import __version__, heap
from fp4serve_server.decode import LayerTask, Task, decode, decode_moe
from fp4serve_server.errors import RequestError, field
from fp4serve_server.limits import MAX_NAME_LENGTH, MAX_PROBLEMS, Limits
from fp4serve_server.metrics import Metrics
from fp4serve_server.placement import Placement, Resident
from fp4serve_server.registry import Registry
from fp4serve_server.upload import Upload
from fp4serve_server.worker import Outcome, Worker

_Request = TypeVar("_Request", bound=Message)

_log = logging.getLogger(__name__)


class Service:
    def __init__(
        self,
        worker: Worker,
        placement: Placement,
        residents: Mapping[str, Resident],
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        self._worker, self._placement = worker, placement
        self._limits, self._metrics = limits, metrics
        self._registry = Registry(residents, on_change=metrics.set_resident)
        kernels = lineup(placement.device, placement.kernel)
        self.description = pb.InfoResponse(
            version=__version__,
            device=str(placement.device),
            device_name=device_name(placement.device),
            kernels=kernels.names,
            excluded_kernels=[
                pb.ExcludedKernel(name=name, verdict=verdict.outcome, detail=verdict.detail)
                for name, verdict in kernels.excluded.items()
            ],
            limits=pb.Limits(
                **dataclasses.asdict(limits),
                max_problems=MAX_PROBLEMS,
                max_groups=MAX_GROUPS,
                max_name_length=MAX_NAME_LENGTH,
            ),
        )

    async def grouped_gemm(self, data: bytes) -> bytes:
        began = time.perf_counter()
        tasks = decode(_parse(pb.GroupedGemmRequest, data), self._registry, self._limits)
        decode_seconds = time.perf_counter() - began
        outcome = await self._worker.grouped_gemm(tasks)
        reply = pb.GroupedGemmResponse()
        results = [(task, reply.results.add()) for task in tasks]
        return self._encode("grouped_gemm", reply, results, outcome, decode_seconds)

    async def moe(self, data: bytes) -> bytes:
        began = time.perf_counter()
        task = decode_moe(_parse(pb.MoeRequest, data), self._registry, self._limits)
        decode_seconds = time.perf_counter() - began
        outcome = await self._worker.moe(task)
        reply = pb.MoeResponse(activations=task.layer.activations)
        return self._encode("moe", reply, [(task, reply.result)], outcome, decode_seconds)

    async def put_weights(self, stream: AsyncIterator[bytes]) -> bytes:
        name, resident = await self._receive(stream)
        self._registry.put(name, resident)
        _log.info("%r is now %s, version %s", name, resident.weights, resident.version)
        await _return_memory()
        return _serialised(pb.PutWeightsResponse(weights=_weights_info(name, resident)))

    async def delete_weights(self, data: bytes) -> bytes:
        name = _parse(pb.DeleteWeightsRequest, data).name
        with field("name"):
            self._registry.delete(name)
        _log.info("%r is deleted", name)
        await _return_memory()
        return _serialised(pb.DeleteWeightsResponse())

    async def list_weights(self, data: bytes) -> bytes:
        _parse(pb.ListWeightsRequest, data)
        weights = [_weights_info(*item) for item in self._registry.items()]
        return _serialised(pb.ListWeightsResponse(weights=weights))

    async def info(self, data: bytes) -> bytes:
        _parse(pb.InfoRequest, data)
        return _serialised(self.description)

    async def _receive(self, stream: AsyncIterator[bytes]) -> tuple[str, Resident]:
        """The upload's buffer is freed when this returns."""
        first = _parse(pb.PutWeightsRequest, await anext(stream, b""))
        upload = Upload(first, self._registry, self._limits)
        async for data in stream:
            upload.add(_parse(pb.PutWeightsRequest, data))
        return upload.name, await asyncio.to_thread(
            lambda: self._placement.load(upload.finish(self._placement.activations))
        )

    def _encode(
        self,
        operation: str,
        reply: pb.GroupedGemmResponse | pb.MoeResponse,
        results: Sequence[tuple[Task | LayerTask, pb.Result]],
        outcome: Outcome,
        decode_seconds: float,
    ) -> bytes:
        began = time.perf_counter()
        seconds = {"decode": decode_seconds, **outcome.seconds}
        reply.timings.CopyFrom(pb.Timings(**seconds))
        reply.kernels.extend(outcome.kernels)
        for (task, result), data in zip(results, outcome.results, strict=True):
            result.weights_version = task.version
            codec.write_floats(data, task.out_dtype, task.out_shape, result.out)
        encoded = _serialised(reply)
        self._metrics.time_stages(operation, seconds | {"encode": time.perf_counter() - began})
        return encoded


def _parse(kind: type[_Request], data: bytes) -> _Request:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise RequestError(f"these {len(data)} bytes are not a valid {kind.__name__}") from None


def _serialised(reply: Message) -> bytes:
    return reply.SerializeToString()


async def _return_memory() -> None:
    """Other processes cannot use what torch and the C library keep cached."""
    await asyncio.to_thread(torch.cuda.empty_cache)
    await asyncio.to_thread(heap.trim)


def _weights_info(name: str, resident: Resident) -> pb.WeightsInfo:
    held = resident.weights
    info = pb.WeightsInfo(
        name=name,
        version=resident.version,
        shape=list(held.shape),
        resident_bytes=held.nbytes,
        read_only=resident.read_only,
    )
    if isinstance(held, PreparedLayer):
        info.has_bias = bool(held.gate_up.spec.has_bias or held.down.spec.has_bias)
        info.layer.activation, info.layer.activations = held.rules.activation.name, held.activations
        info.layer.router_weight_on_input = held.rules.router_weight_on_input
        info.layer.first_expert = held.rules.first_expert
    else:
        info.has_bias = bool(held.spec.has_bias)
    return info
