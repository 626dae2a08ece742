"""The operations, from serialised requests to serialised replies, whatever carried them."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator
from typing import TypeVar

import torch
from google.protobuf.message import DecodeError, Message

from fp4serve_kernels.checks import MAX_GROUPS
from fp4serve_kernels.devices import device_name
from fp4serve_kernels.lineup import lineup
from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import __version__
from fp4serve_server.decode import decode
from fp4serve_server.errors import RequestError, field
from fp4serve_server.limits import MAX_NAME_LENGTH, MAX_PROBLEMS, Limits
from fp4serve_server.metrics import Metrics
from fp4serve_server.registry import Registry, Resident, load
from fp4serve_server.upload import Upload
from fp4serve_server.worker import Worker

_Request = TypeVar("_Request", bound=Message)

_log = logging.getLogger(__name__)


class Service:
    def __init__(self, worker: Worker, limits: Limits, metrics: Metrics) -> None:
        self._worker, self._limits, self._metrics = worker, limits, metrics
        self._registry = Registry(on_change=metrics.set_resident)
        kernels = lineup(worker.device, worker.kernel)
        self.description = pb.InfoResponse(
            version=__version__,
            device=str(worker.device),
            device_name=device_name(worker.device),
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
        decoded = time.perf_counter()
        outcome = await self._worker.run(tasks)
        computed = time.perf_counter()

        seconds = {"decode": decoded - began, **outcome.seconds}
        reply = pb.GroupedGemmResponse(timings=seconds, kernels=outcome.kernels)
        for task, result in zip(tasks, outcome.results, strict=True):
            out = reply.results.add(weights_version=task.version).out
            codec.write_floats(result, task.out_dtype, task.out_shape, out)
        encoded: bytes = reply.SerializeToString()
        seconds["encode"] = time.perf_counter() - computed
        self._metrics.time_stages("grouped_gemm", seconds)
        return encoded

    async def put_weights(self, stream: AsyncIterator[bytes]) -> bytes:
        upload = Upload(_parse(pb.PutWeightsRequest, await anext(stream, b"")), self._limits)
        async for data in stream:
            upload.add(_parse(pb.PutWeightsRequest, data))
        resident = await asyncio.to_thread(
            lambda: load(upload.finish(), self._worker.device, self._worker.kernel)
        )
        self._registry.put(upload.name, resident)
        _log.info("%r is now %s, version %s", upload.name, resident.weights, resident.version)
        await _return_memory()
        return _serialised(pb.PutWeightsResponse(weights=_weights_info(upload.name, resident)))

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


def _parse(kind: type[_Request], data: bytes) -> _Request:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise RequestError(f"these {len(data)} bytes are not a valid {kind.__name__}") from None


def _serialised(reply: Message) -> bytes:
    return reply.SerializeToString()


async def _return_memory() -> None:
    """Other processes on the GPU cannot use what torch keeps cached."""
    await asyncio.to_thread(torch.cuda.empty_cache)


def _weights_info(name: str, resident: Resident) -> pb.WeightsInfo:
    return pb.WeightsInfo(
        name=name,
        version=resident.version,
        shape=list(resident.weights.shape),
        has_bias=bool(resident.weights.spec.has_bias),
        resident_bytes=resident.weights.nbytes,
    )
