"""The calls that describe the server and manage its weights. Their messages come serialised."""

import asyncio
import copy
import dataclasses
import secrets
from collections.abc import AsyncIterator

from fp4serve_kernels.runtime import MAX_GROUPS, activations_on, available_kernels, device_name
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import MAX_NAME_LENGTH
from fp4serve_server import __version__
from fp4serve_server.frontend.admission import Quota
from fp4serve_server.frontend.auth import Authenticator, Permission
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.upload import Upload
from fp4serve_server.limits import MAX_NAMES, MAX_PROBLEMS, Limits
from fp4serve_server.models.loader import LoadedWeights, WeightLoader
from fp4serve_server.models.manager import WeightManager
from fp4serve_server.observability.call_log import Caller
from fp4serve_server.observability.metrics import Metrics

_UPLOAD_RETRY_SECONDS = 0.25


def describe_server(
    loader: WeightLoader, limits: Limits, socket_path: str, model: pb.Model | None
) -> pb.InfoResponse:
    kernels = available_kernels(loader.device, loader.kernel)
    return pb.InfoResponse(
        version=__version__,
        device=str(loader.device),
        device_name=device_name(loader.device),
        kernels=kernels.names,
        excluded_kernels=[
            pb.ExcludedKernel(name=name, verdict=result.outcome, detail=result.detail)
            for name, result in kernels.excluded.items()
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
        batch_invariant=loader.batch_invariant,
    )


@dataclasses.dataclass
class ControlCalls:
    description: pb.InfoResponse
    weights: WeightManager
    auth: Authenticator
    limits: Limits
    metrics: Metrics

    def __post_init__(self) -> None:
        limits, metrics, retry_after = self.limits, self.metrics, _UPLOAD_RETRY_SECONDS
        self._uploads = Quota("uploads", limits.max_uploads, metrics, retry_after)
        self._upload_bytes = Quota("upload_bytes", limits.max_upload_bytes, metrics, retry_after)

    async def put_weights(self, data: bytes, caller: Caller, rest: AsyncIterator[bytes]) -> bytes:
        first = parse(pb.PutWeightsRequest, data)
        upload = Upload(first, self.weights.registry, self.limits)
        if first.header.dry_run:
            return await self._dry_run(upload)
        await self.weights.check_store()
        with self._uploads.holding(), self._upload_bytes.holding(upload.nbytes), upload:
            async for message in rest:
                await asyncio.to_thread(upload.add, message)  # Its pages take a while to fault in.
            loaded = await self.weights.put(upload.name, upload.finish, upload.path, caller)
        return pb.PutWeightsResponse(weights=loaded.info(upload.name)).SerializeToString()

    async def _dry_run(self, upload: Upload) -> bytes:
        await self.weights.check_store(upload.nbytes)
        loader = self.weights.loader
        response = pb.PutWeightsResponse()
        if activations := upload.activations(activations_on(loader.device, loader.activations)):
            response.weights.layer.activations = activations
        return response.SerializeToString()

    async def delete_weights(self, data: bytes, caller: Caller) -> bytes:
        await self.weights.delete(parse(pb.DeleteWeightsRequest, data).name, caller)
        return pb.DeleteWeightsResponse().SerializeToString()

    async def list_weights(self, data: bytes, caller: Caller) -> bytes:
        parse(pb.ListWeightsRequest, data)
        return await asyncio.to_thread(_list, self.weights.registry.items())

    async def info(self, data: bytes, caller: Caller) -> bytes:
        parse(pb.InfoRequest, data)
        info = copy.deepcopy(self.description)
        if not self.auth.allows(caller.token_digest, Permission.COMPUTE):
            info.socket_path = info.mailbox_path = ""
        if info.socket_path:
            info.socket_key = self.auth.socket_key(caller.token_digest)
        return info.SerializeToString()


def _list(items: list[tuple[str, LoadedWeights]]) -> bytes:
    described = [loaded.info(name) for name, loaded in items]
    return pb.ListWeightsResponse(weights=described).SerializeToString()
