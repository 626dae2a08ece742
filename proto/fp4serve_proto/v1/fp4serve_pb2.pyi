from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Dtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[Dtype]
    DTYPE_FLOAT16: _ClassVar[Dtype]
    DTYPE_BFLOAT16: _ClassVar[Dtype]
    DTYPE_FLOAT32: _ClassVar[Dtype]
    DTYPE_NVFP4: _ClassVar[Dtype]
    DTYPE_INT32: _ClassVar[Dtype]
    DTYPE_INT64: _ClassVar[Dtype]
DTYPE_UNSPECIFIED: Dtype
DTYPE_FLOAT16: Dtype
DTYPE_BFLOAT16: Dtype
DTYPE_FLOAT32: Dtype
DTYPE_NVFP4: Dtype
DTYPE_INT32: Dtype
DTYPE_INT64: Dtype

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "scales", "global_scales", "offset")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCALES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    dtype: Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    scales: bytes
    global_scales: _containers.RepeatedScalarFieldContainer[float]
    offset: int
    def __init__(self, dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., scales: _Optional[bytes] = ..., global_scales: _Optional[_Iterable[float]] = ..., offset: _Optional[int] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("matrices", "bias")
    MATRICES_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    matrices: Tensor
    bias: Tensor
    def __init__(self, matrices: _Optional[_Union[Tensor, _Mapping]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("gate", "up", "down", "activation", "limit", "alpha", "input_scales", "down_input_scales", "router_weight_on_input", "first_expert")
    GATE_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    DOWN_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    INPUT_SCALES_FIELD_NUMBER: _ClassVar[int]
    DOWN_INPUT_SCALES_FIELD_NUMBER: _ClassVar[int]
    ROUTER_WEIGHT_ON_INPUT_FIELD_NUMBER: _ClassVar[int]
    FIRST_EXPERT_FIELD_NUMBER: _ClassVar[int]
    gate: Weights
    up: Weights
    down: Weights
    activation: str
    limit: float
    alpha: float
    input_scales: _containers.RepeatedScalarFieldContainer[float]
    down_input_scales: _containers.RepeatedScalarFieldContainer[float]
    router_weight_on_input: bool
    first_expert: int
    def __init__(self, gate: _Optional[_Union[Weights, _Mapping]] = ..., up: _Optional[_Union[Weights, _Mapping]] = ..., down: _Optional[_Union[Weights, _Mapping]] = ..., activation: _Optional[str] = ..., limit: _Optional[float] = ..., alpha: _Optional[float] = ..., input_scales: _Optional[_Iterable[float]] = ..., down_input_scales: _Optional[_Iterable[float]] = ..., router_weight_on_input: bool = ..., first_expert: _Optional[int] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("a", "group_sizes", "expert", "weights_name", "inline_weights", "out_dtype", "version")
    A_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZES_FIELD_NUMBER: _ClassVar[int]
    EXPERT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_NAME_FIELD_NUMBER: _ClassVar[int]
    INLINE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    OUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    a: Tensor
    group_sizes: _containers.RepeatedScalarFieldContainer[int]
    expert: int
    weights_name: str
    inline_weights: Weights
    out_dtype: Dtype
    version: str
    def __init__(self, a: _Optional[_Union[Tensor, _Mapping]] = ..., group_sizes: _Optional[_Iterable[int]] = ..., expert: _Optional[int] = ..., weights_name: _Optional[str] = ..., inline_weights: _Optional[_Union[Weights, _Mapping]] = ..., out_dtype: _Optional[_Union[Dtype, str]] = ..., version: _Optional[str] = ...) -> None: ...

class GroupedGemmRequest(_message.Message):
    __slots__ = ("problems",)
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.RepeatedCompositeFieldContainer[Problem]
    def __init__(self, problems: _Optional[_Iterable[_Union[Problem, _Mapping]]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("out", "weights_version")
    OUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    out: Tensor
    weights_version: str
    def __init__(self, out: _Optional[_Union[Tensor, _Mapping]] = ..., weights_version: _Optional[str] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("decode", "queue", "copy_in", "kernel", "copy_out")
    DECODE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    COPY_IN_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    COPY_OUT_FIELD_NUMBER: _ClassVar[int]
    decode: float
    queue: float
    copy_in: float
    kernel: float
    copy_out: float
    def __init__(self, decode: _Optional[float] = ..., queue: _Optional[float] = ..., copy_in: _Optional[float] = ..., kernel: _Optional[float] = ..., copy_out: _Optional[float] = ...) -> None: ...

class GroupedGemmResponse(_message.Message):
    __slots__ = ("results", "timings", "kernels", "batch_requests")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    BATCH_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    timings: Timings
    kernels: _containers.RepeatedScalarFieldContainer[str]
    batch_requests: int
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., kernels: _Optional[_Iterable[str]] = ..., batch_requests: _Optional[int] = ...) -> None: ...

class MoeRequest(_message.Message):
    __slots__ = ("layer", "x", "topk_ids", "topk_weights", "out_dtype", "version")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    TOPK_IDS_FIELD_NUMBER: _ClassVar[int]
    TOPK_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    OUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    layer: str
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    out_dtype: Dtype
    version: str
    def __init__(self, layer: _Optional[str] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., topk_ids: _Optional[_Union[Tensor, _Mapping]] = ..., topk_weights: _Optional[_Union[Tensor, _Mapping]] = ..., out_dtype: _Optional[_Union[Dtype, str]] = ..., version: _Optional[str] = ...) -> None: ...

class MoeResponse(_message.Message):
    __slots__ = ("result", "timings", "kernels", "activations", "batch_requests")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    BATCH_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    result: Result
    timings: Timings
    kernels: _containers.RepeatedScalarFieldContainer[str]
    activations: str
    batch_requests: int
    def __init__(self, result: _Optional[_Union[Result, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., kernels: _Optional[_Iterable[str]] = ..., activations: _Optional[str] = ..., batch_requests: _Optional[int] = ...) -> None: ...

class ComputeRequest(_message.Message):
    __slots__ = ("chunk", "id", "grouped_gemm", "moe", "cancel", "timeout", "payload_bytes", "payload_offset", "results_offset", "results_room")
    class Cancel(_message.Message):
        __slots__ = ("expired",)
        EXPIRED_FIELD_NUMBER: _ClassVar[int]
        expired: bool
        def __init__(self, expired: bool = ...) -> None: ...
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    GROUPED_GEMM_FIELD_NUMBER: _ClassVar[int]
    MOE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_OFFSET_FIELD_NUMBER: _ClassVar[int]
    RESULTS_OFFSET_FIELD_NUMBER: _ClassVar[int]
    RESULTS_ROOM_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    id: int
    grouped_gemm: GroupedGemmRequest
    moe: MoeRequest
    cancel: ComputeRequest.Cancel
    timeout: float
    payload_bytes: int
    payload_offset: int
    results_offset: int
    results_room: int
    def __init__(self, chunk: _Optional[bytes] = ..., id: _Optional[int] = ..., grouped_gemm: _Optional[_Union[GroupedGemmRequest, _Mapping]] = ..., moe: _Optional[_Union[MoeRequest, _Mapping]] = ..., cancel: _Optional[_Union[ComputeRequest.Cancel, _Mapping]] = ..., timeout: _Optional[float] = ..., payload_bytes: _Optional[int] = ..., payload_offset: _Optional[int] = ..., results_offset: _Optional[int] = ..., results_room: _Optional[int] = ...) -> None: ...

class ComputeResponse(_message.Message):
    __slots__ = ("chunk", "id", "grouped_gemm", "moe", "failure", "results_bytes")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    GROUPED_GEMM_FIELD_NUMBER: _ClassVar[int]
    MOE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    RESULTS_BYTES_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    id: int
    grouped_gemm: GroupedGemmResponse
    moe: MoeResponse
    failure: Failure
    results_bytes: int
    def __init__(self, chunk: _Optional[bytes] = ..., id: _Optional[int] = ..., grouped_gemm: _Optional[_Union[GroupedGemmResponse, _Mapping]] = ..., moe: _Optional[_Union[MoeResponse, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., results_bytes: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "retry_after", "request_id")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    retry_after: float
    request_id: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., retry_after: _Optional[float] = ..., request_id: _Optional[str] = ...) -> None: ...

class Knock(_message.Message):
    __slots__ = ("socket_key",)
    SOCKET_KEY_FIELD_NUMBER: _ClassVar[int]
    socket_key: bytes
    def __init__(self, socket_key: _Optional[bytes] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("instance", "region_bytes", "busy_poll", "failure")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    REGION_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUSY_POLL_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    instance: str
    region_bytes: int
    busy_poll: float
    failure: Failure
    def __init__(self, instance: _Optional[str] = ..., region_bytes: _Optional[int] = ..., busy_poll: _Optional[float] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("layout", "request_bytes", "reply_bytes", "lanes", "lane", "memory_bytes", "device_proof", "client")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_PROOF_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    layout: int
    request_bytes: int
    reply_bytes: int
    lanes: int
    lane: int
    memory_bytes: int
    device_proof: bytes
    client: str
    def __init__(self, layout: _Optional[int] = ..., request_bytes: _Optional[int] = ..., reply_bytes: _Optional[int] = ..., lanes: _Optional[int] = ..., lane: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., device_proof: _Optional[bytes] = ..., client: _Optional[str] = ...) -> None: ...

class Bindings(_message.Message):
    __slots__ = ("bindings",)
    class Binding(_message.Message):
        __slots__ = ("id", "layer", "version", "hidden_size", "input_scale", "part", "parts")
        ID_FIELD_NUMBER: _ClassVar[int]
        LAYER_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
        INPUT_SCALE_FIELD_NUMBER: _ClassVar[int]
        PART_FIELD_NUMBER: _ClassVar[int]
        PARTS_FIELD_NUMBER: _ClassVar[int]
        id: int
        layer: str
        version: str
        hidden_size: int
        input_scale: float
        part: int
        parts: int
        def __init__(self, id: _Optional[int] = ..., layer: _Optional[str] = ..., version: _Optional[str] = ..., hidden_size: _Optional[int] = ..., input_scale: _Optional[float] = ..., part: _Optional[int] = ..., parts: _Optional[int] = ...) -> None: ...
    BINDINGS_FIELD_NUMBER: _ClassVar[int]
    bindings: _containers.RepeatedCompositeFieldContainer[Bindings.Binding]
    def __init__(self, bindings: _Optional[_Iterable[_Union[Bindings.Binding, _Mapping]]] = ...) -> None: ...

class PutWeightsRequest(_message.Message):
    __slots__ = ("header", "chunk", "commit")
    class Header(_message.Message):
        __slots__ = ("name", "weights", "layer", "revision", "digest", "dry_run", "total_experts", "servers")
        NAME_FIELD_NUMBER: _ClassVar[int]
        WEIGHTS_FIELD_NUMBER: _ClassVar[int]
        LAYER_FIELD_NUMBER: _ClassVar[int]
        REVISION_FIELD_NUMBER: _ClassVar[int]
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        DRY_RUN_FIELD_NUMBER: _ClassVar[int]
        TOTAL_EXPERTS_FIELD_NUMBER: _ClassVar[int]
        SERVERS_FIELD_NUMBER: _ClassVar[int]
        name: str
        weights: Weights
        layer: Layer
        revision: str
        digest: str
        dry_run: bool
        total_experts: int
        servers: int
        def __init__(self, name: _Optional[str] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., layer: _Optional[_Union[Layer, _Mapping]] = ..., revision: _Optional[str] = ..., digest: _Optional[str] = ..., dry_run: bool = ..., total_experts: _Optional[int] = ..., servers: _Optional[int] = ...) -> None: ...
    class Commit(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    header: PutWeightsRequest.Header
    chunk: bytes
    commit: PutWeightsRequest.Commit
    def __init__(self, header: _Optional[_Union[PutWeightsRequest.Header, _Mapping]] = ..., chunk: _Optional[bytes] = ..., commit: _Optional[_Union[PutWeightsRequest.Commit, _Mapping]] = ...) -> None: ...

class PutWeightsResponse(_message.Message):
    __slots__ = ("weights",)
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    weights: WeightsInfo
    def __init__(self, weights: _Optional[_Union[WeightsInfo, _Mapping]] = ...) -> None: ...

class WeightsInfo(_message.Message):
    __slots__ = ("name", "version", "shape", "has_bias", "resident_bytes", "read_only", "layer", "revision", "digest", "model", "total_experts", "servers", "restored")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    HAS_BIAS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOTAL_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    has_bias: bool
    resident_bytes: int
    read_only: bool
    layer: LayerInfo
    revision: str
    digest: str
    model: Model
    total_experts: int
    servers: int
    restored: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., has_bias: bool = ..., resident_bytes: _Optional[int] = ..., read_only: bool = ..., layer: _Optional[_Union[LayerInfo, _Mapping]] = ..., revision: _Optional[str] = ..., digest: _Optional[str] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., total_experts: _Optional[int] = ..., servers: _Optional[int] = ..., restored: bool = ...) -> None: ...

class LayerInfo(_message.Message):
    __slots__ = ("activation", "activations", "router_weight_on_input", "first_expert", "limit", "alpha", "input_scale")
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    ROUTER_WEIGHT_ON_INPUT_FIELD_NUMBER: _ClassVar[int]
    FIRST_EXPERT_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    INPUT_SCALE_FIELD_NUMBER: _ClassVar[int]
    activation: str
    activations: str
    router_weight_on_input: bool
    first_expert: int
    limit: float
    alpha: float
    input_scale: float
    def __init__(self, activation: _Optional[str] = ..., activations: _Optional[str] = ..., router_weight_on_input: bool = ..., first_expert: _Optional[int] = ..., limit: _Optional[float] = ..., alpha: _Optional[float] = ..., input_scale: _Optional[float] = ...) -> None: ...

class ListWeightsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListWeightsResponse(_message.Message):
    __slots__ = ("weights",)
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedCompositeFieldContainer[WeightsInfo]
    def __init__(self, weights: _Optional[_Iterable[_Union[WeightsInfo, _Mapping]]] = ...) -> None: ...

class DeleteWeightsRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteWeightsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_upload_bytes", "max_problems", "max_groups", "max_name_length", "workspace_bytes", "max_call_bytes", "batch_rows", "batch_bytes", "max_inflight_bytes", "max_resident_bytes", "max_names", "max_streams", "max_uploads", "stall_seconds")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_UPLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    MAX_GROUPS_FIELD_NUMBER: _ClassVar[int]
    MAX_NAME_LENGTH_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CALL_BYTES_FIELD_NUMBER: _ClassVar[int]
    BATCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    BATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_INFLIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_NAMES_FIELD_NUMBER: _ClassVar[int]
    MAX_STREAMS_FIELD_NUMBER: _ClassVar[int]
    MAX_UPLOADS_FIELD_NUMBER: _ClassVar[int]
    STALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_upload_bytes: int
    max_problems: int
    max_groups: int
    max_name_length: int
    workspace_bytes: int
    max_call_bytes: int
    batch_rows: int
    batch_bytes: int
    max_inflight_bytes: int
    max_resident_bytes: int
    max_names: int
    max_streams: int
    max_uploads: int
    stall_seconds: float
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_upload_bytes: _Optional[int] = ..., max_problems: _Optional[int] = ..., max_groups: _Optional[int] = ..., max_name_length: _Optional[int] = ..., workspace_bytes: _Optional[int] = ..., max_call_bytes: _Optional[int] = ..., batch_rows: _Optional[int] = ..., batch_bytes: _Optional[int] = ..., max_inflight_bytes: _Optional[int] = ..., max_resident_bytes: _Optional[int] = ..., max_names: _Optional[int] = ..., max_streams: _Optional[int] = ..., max_uploads: _Optional[int] = ..., stall_seconds: _Optional[float] = ...) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("version", "device", "device_name", "kernels", "limits", "excluded_kernels", "socket_path", "instance", "socket_key", "model", "batch_invariant", "mailbox_path")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_KERNELS_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PATH_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    SOCKET_KEY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BATCH_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    MAILBOX_PATH_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: str
    device_name: str
    kernels: _containers.RepeatedScalarFieldContainer[str]
    limits: Limits
    excluded_kernels: _containers.RepeatedCompositeFieldContainer[ExcludedKernel]
    socket_path: str
    instance: str
    socket_key: bytes
    model: Model
    batch_invariant: bool
    mailbox_path: str
    def __init__(self, version: _Optional[str] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., kernels: _Optional[_Iterable[str]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., excluded_kernels: _Optional[_Iterable[_Union[ExcludedKernel, _Mapping]]] = ..., socket_path: _Optional[str] = ..., instance: _Optional[str] = ..., socket_key: _Optional[bytes] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., batch_invariant: bool = ..., mailbox_path: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("layers", "layers_elsewhere", "fingerprints", "name", "revision", "digest")
    class FingerprintsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedCompositeFieldContainer[LayerShare]
    layers_elsewhere: _containers.RepeatedScalarFieldContainer[str]
    fingerprints: _containers.ScalarMap[str, str]
    name: str
    revision: str
    digest: str
    def __init__(self, layers: _Optional[_Iterable[_Union[LayerShare, _Mapping]]] = ..., layers_elsewhere: _Optional[_Iterable[str]] = ..., fingerprints: _Optional[_Mapping[str, str]] = ..., name: _Optional[str] = ..., revision: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class LayerShare(_message.Message):
    __slots__ = ("name", "first_expert", "experts", "total_experts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIRST_EXPERT_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    first_expert: int
    experts: int
    total_experts: int
    def __init__(self, name: _Optional[str] = ..., first_expert: _Optional[int] = ..., experts: _Optional[int] = ..., total_experts: _Optional[int] = ...) -> None: ...

class ExcludedKernel(_message.Message):
    __slots__ = ("name", "verdict", "detail")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    name: str
    verdict: str
    detail: str
    def __init__(self, name: _Optional[str] = ..., verdict: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...
