"""What a server says of itself, its weights and its calls."""

from dataclasses import dataclass
from typing import TypeVar

from fp4serve_client._messages.replies import Heard
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_Record = TypeVar("_Record")


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_message_bytes: int  # of a unary request, and of its results
    max_call_bytes: int  # the same, for any other call
    max_upload_bytes: int
    max_problems: int
    max_groups: int
    max_name_length: int
    workspace_bytes: int
    batch_rows: int
    batch_bytes: int
    max_inflight_bytes: int  # of all unanswered calls
    max_resident_bytes: int
    max_names: int
    max_streams: int
    max_uploads: int
    stall_seconds: float


@dataclass(frozen=True, kw_only=True)
class ExcludedKernel:
    """One that did not pass its trials on the server's GPU."""

    name: str
    verdict: str  # "wrong", "crashed", "hung", "unloadable" or "untested"
    detail: str


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    version: str
    device: str
    device_name: str
    kernels: tuple[str, ...]
    excluded_kernels: tuple[ExcludedKernel, ...]
    limits: Limits
    socket_path: str  # "" if the server has no same-host path
    batch_invariant: bool  # a row's bits do not depend on what it is batched with


@dataclass(frozen=True, kw_only=True)
class LayerInfo:
    activation: str
    activations: str  # "fp4" or "16bit"
    router_weight_on_input: bool
    first_expert: int


@dataclass(frozen=True, kw_only=True)
class WeightsInfo:
    name: str
    version: str  # a hash of the content
    shape: tuple[int, ...]  # (E, N, K), or of a layer (E, I, H)
    has_bias: bool
    resident_bytes: int
    read_only: bool
    layer: LayerInfo | None  # None for a weight set


@dataclass(kw_only=True)  # each call makes its own, and frozen ones take microseconds to make
class Timings:
    """Seconds in each of the server's stages."""

    decode: float
    queue: float
    copy_in: float
    kernel: float
    copy_out: float


@dataclass(kw_only=True)
class Report:
    """How one call was computed."""

    timings: Timings
    kernels: tuple[str, ...]  # one for each launch
    versions: tuple[str, ...]  # of the weights behind each result; "" for inline ones
    address: str  # of the server
    transport: str  # "shared", "stream" or "unary"
    batch_requests: int  # the calls that shared its batch, counting this one
    activations: str | None = None  # of a layer: "fp4" or "16bit"


def server_info(message: pb.InfoResponse) -> ServerInfo:
    return _record(
        ServerInfo,
        message,
        kernels=tuple(message.kernels),
        excluded_kernels=tuple(_record(ExcludedKernel, each) for each in message.excluded_kernels),
        limits=_record(Limits, message.limits),
    )


def weights_info(message: pb.WeightsInfo) -> WeightsInfo:
    layer = _record(LayerInfo, message.layer) if message.HasField("layer") else None
    return _record(WeightsInfo, message, shape=tuple(message.shape), layer=layer)


def report(heard: Heard, transport: str, address: str) -> Report:
    reply, (decode, queue, copy_in, kernel, copy_out), batch_requests = heard
    return Report(
        timings=Timings(
            decode=decode, queue=queue, copy_in=copy_in, kernel=kernel, copy_out=copy_out
        ),
        kernels=reply.kernels,
        versions=reply.versions,
        address=address,
        transport=transport,
        batch_requests=batch_requests,
        activations=reply.activations,
    )


def _record(kind: type[_Record], message: object, **converted: object) -> _Record:
    """Fields that are not given are the message's of the same name."""
    return kind(**{name: getattr(message, name) for name in kind.__annotations__} | converted)
