"""The public records that describe a server, its weights and its calls."""

from dataclasses import dataclass
from typing import TypeVar

from fp4serve_client._messages.responses import Response
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_Record = TypeVar("_Record")


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_message_bytes: int
    max_call_bytes: int
    max_upload_bytes: int
    max_problems: int
    max_groups: int
    max_name_length: int
    workspace_bytes: int
    batch_rows: int
    batch_bytes: int
    max_inflight_bytes: int
    max_resident_bytes: int
    max_names: int
    max_streams: int
    max_uploads: int
    stall_seconds: float


@dataclass(frozen=True, kw_only=True)
class ExcludedKernel:
    """A kernel that failed its self-test on the server's GPU."""

    name: str
    verdict: str  # "wrong", "crashed", "hung", "unloadable" or "untested"
    detail: str


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    revision: str  # It is the commit on the Hugging Face hub, or "" if that is not known.
    digest: str


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    version: str
    device: str
    device_name: str
    kernels: tuple[str, ...]
    excluded_kernels: tuple[ExcludedKernel, ...]
    limits: Limits
    socket_path: str
    batch_invariant: bool
    model: ModelInfo | None


@dataclass(frozen=True, kw_only=True)
class LayerInfo:
    activation: str
    limit: float | None
    alpha: float | None
    activations: str  # "fp4" or "16bit"
    input_scale: float | None
    router_weight_on_input: bool
    first_expert: int


@dataclass(frozen=True, kw_only=True)
class WeightsInfo:
    name: str
    version: str
    shape: tuple[int, ...]  # (E, N, K), or (E, I, H) for a layer
    has_bias: bool
    resident_bytes: int
    read_only: bool
    layer: LayerInfo | None
    revision: str  # It is the uploader's label.
    digest: str  # It is a hash of the whole layer, if that may have been split.
    model: ModelInfo | None


@dataclass  # Freezing it, or passing its fields by keyword, would cost each call microseconds.
class Timings:
    """The seconds that a call spent in each of the server's stages."""

    decode: float
    queue: float
    copy_in: float
    kernel: float
    copy_out: float


@dataclass
class Report:
    timings: Timings
    kernels: tuple[str, ...]
    versions: tuple[str, ...]  # Each result has its weights' version, or "" if they were inline.
    address: str
    transport: str  # "shared", "stream" or "unary"
    batch_requests: int  # It counts this call too.
    activations: str | None = None  # "fp4" or "16bit"


def server_info(message: pb.InfoResponse) -> ServerInfo:
    return _record(
        ServerInfo,
        message,
        kernels=tuple(message.kernels),
        excluded_kernels=tuple(_record(ExcludedKernel, each) for each in message.excluded_kernels),
        limits=_record(Limits, message.limits),
        model=_model_info(message),
    )


def weights_info(message: pb.WeightsInfo) -> WeightsInfo:
    numbers = {it: getattr(message.layer, it) or None for it in ("limit", "alpha", "input_scale")}
    layer = _record(LayerInfo, message.layer, **numbers) if message.HasField("layer") else None
    model = _model_info(message)
    return _record(WeightsInfo, message, shape=tuple(message.shape), layer=layer, model=model)


def report(response: Response) -> Report:
    spec = response.spec
    return Report(
        Timings(*response.stage_seconds),
        spec.kernels,
        spec.versions,
        response.address,
        response.transport,
        response.batch_requests,
        spec.activations,
    )


def _model_info(message: pb.InfoResponse | pb.WeightsInfo) -> ModelInfo | None:
    return _record(ModelInfo, message.model) if message.HasField("model") else None


def _record(kind: type[_Record], message: object, **converted: object) -> _Record:
    return kind(**{name: getattr(message, name) for name in kind.__annotations__} | converted)
