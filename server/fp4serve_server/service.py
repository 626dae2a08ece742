"""The operations that manage weights and describe the server, on serialised messages."""

import asyncio
import dataclasses
import logging
import secrets
from collections.abc import AsyncIterator

import torch
from google.protobuf.message import Message

from fp4serve_kernels import PreparedLayer
from fp4serve_kernels.checks import MAX_GROUPS
from fp4serve_kernels.devices import device_name
from fp4serve_kernels.lineup import lineup
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import __version__, heap
from fp4serve_server.errors import field, parse
from fp4serve_server.limits import MAX_NAME_LENGTH, MAX_PROBLEMS, Limits
from fp4serve_server.placement import Placement, Resident
from fp4serve_server.registry import Registry
from fp4serve_server.upload import Upload

_log = logging.getLogger(__name__)


class Service:
    def __init__(
        self, registry: Registry, placement: Placement, limits: Limits, socket_path: str
    ) -> None:
        self._registry, self._placement, self._limits = registry, placement, limits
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
            socket_path=socket_path,
            instance=secrets.token_hex(16),
        )

    async def put_weights(self, stream: AsyncIterator[bytes]) -> bytes:
        name, resident = await self._receive(stream)
        self._registry.put(name, resident)
        _log.info("%r is now %s, version %s", name, resident.weights, resident.version)
        await _return_memory()
        return _serialised(pb.PutWeightsResponse(weights=_weights_info(name, resident)))

    async def delete_weights(self, data: bytes) -> bytes:
        name = parse(pb.DeleteWeightsRequest, data).name
        with field("name"):
            self._registry.delete(name)
        _log.info("%r is deleted", name)
        await _return_memory()
        return _serialised(pb.DeleteWeightsResponse())

    async def list_weights(self, data: bytes) -> bytes:
        parse(pb.ListWeightsRequest, data)
        weights = [_weights_info(*item) for item in self._registry.items()]
        return _serialised(pb.ListWeightsResponse(weights=weights))

    async def info(self, data: bytes) -> bytes:
        parse(pb.InfoRequest, data)
        return _serialised(self.description)

    async def _receive(self, stream: AsyncIterator[bytes]) -> tuple[str, Resident]:
        """The upload's buffer is freed when this returns."""
        first = parse(pb.PutWeightsRequest, await anext(stream, b""))
        upload = Upload(first, self._registry, self._limits)
        async for data in stream:
            await asyncio.to_thread(upload.add, data)  # its pages take a while to fault in
        return upload.name, await asyncio.to_thread(
            lambda: self._placement.load(upload.finish(self._placement.activations))
        )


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
