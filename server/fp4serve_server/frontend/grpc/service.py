"""The operations that manage weights and describe the server, on serialised messages."""

import dataclasses
import secrets
from collections.abc import AsyncIterator

from fp4serve_kernels import PreparedLayer
from fp4serve_kernels.runtime import MAX_GROUPS, available_kernels, device_name
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import __version__
from fp4serve_server.frontend.auth import Access, Permission
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.limits import MAX_NAME_LENGTH, MAX_NAMES, MAX_PROBLEMS, Limits
from fp4serve_server.models.loader import LoadedWeights, WeightLoader
from fp4serve_server.models.manager import Changes
from fp4serve_server.models.registry import Registry
from fp4serve_server.observability.call_log import Caller


def describe(
    placement: WeightLoader, limits: Limits, socket_path: str, model: pb.Model | None
) -> pb.InfoResponse:
    kernels = available_kernels(placement.device, placement.kernel)
    return pb.InfoResponse(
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
            max_names=MAX_NAMES,
        ),
        socket_path=socket_path,
        instance=secrets.token_hex(16),
        model=model,
        batch_invariant=placement.batch_invariant,
    )


class Service:
    def __init__(
        self, description: pb.InfoResponse, registry: Registry, changes: Changes, access: Access
    ) -> None:
        self._description, self._registry = description, registry
        self._changes, self._access = changes, access

    async def put_weights(self, data: bytes, caller: Caller, rest: AsyncIterator[bytes]) -> bytes:
        first = parse(pb.PutWeightsRequest, data)
        resident = await self._changes.put(first, rest, caller)
        info = _weights_info(first.header.name, resident)
        return pb.PutWeightsResponse(weights=info).SerializeToString()

    async def delete_weights(self, data: bytes, caller: Caller) -> bytes:
        await self._changes.delete(parse(pb.DeleteWeightsRequest, data).name, caller)
        return pb.DeleteWeightsResponse().SerializeToString()

    async def list_weights(self, data: bytes, caller: Caller) -> bytes:
        parse(pb.ListWeightsRequest, data)
        weights = [_weights_info(*item) for item in self._registry.items()]
        return pb.ListWeightsResponse(weights=weights).SerializeToString()

    async def info(self, data: bytes, caller: Caller) -> bytes:
        parse(pb.InfoRequest, data)
        (info := pb.InfoResponse()).CopyFrom(self._description)
        if not self._access.allows(caller.token, Permission.COMPUTE):
            info.socket_path = ""
        if info.socket_path:
            info.socket_key = self._access.socket_key(caller.token)
        return info.SerializeToString()


def _weights_info(name: str, resident: LoadedWeights) -> pb.WeightsInfo:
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
        info.layer.activation, info.layer.activations = (
            held.config.activation.name,
            held.activations,
        )
        info.layer.router_weight_on_input = held.config.router_weight_on_input
        info.layer.first_expert = held.config.first_expert
    else:
        info.has_bias = bool(held.spec.has_bias)
    return info
