"""Decodes a request's message into a spec. validation.py then checks what its payload holds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from grpc import StatusCode

from fp4serve_kernels import PreparedLayer, runtime
from fp4serve_kernels.runtime import BLOCK, PACKED
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, codec
from fp4serve_proto.wire.versions import describe_mismatch
from fp4serve_server.engine.request import GemmOp, MoeOp, Op, RequestSpec, RowFormat, TensorRef
from fp4serve_server.frontend.payloads import LONG_COPY_BYTES, ComputeMessage, Payload
from fp4serve_server.frontend.validation import InlineTensors
from fp4serve_server.limits import MAX_PROBLEMS, Limits
from fp4serve_server.models.loader import LoadedWeights
from fp4serve_server.models.registry import Registry
from fp4serve_server.status import RequestError, field

FEW_PROBLEMS = 64  # A request with more would keep the event loop for milliseconds.

# These are about the sizes of the Python objects behind a call, an op and a group.
_CALL_BYTES, _OP_BYTES, _GROUP_BYTES = 4096, 2048, 64
_MAX_CACHED_BYTES = 32 << 20  # It holds about 5,000 small MoE calls.


@dataclass(slots=True)
class DecodedRequest:
    """Holds all that follows from a request without a look at its payload."""

    spec: RequestSpec
    inline_weights: dict[int, InlineTensors]  # by problem
    payload_bytes: int
    results_bytes: int
    host_bytes: int  # Admission counts the payload, the results and the call's Python objects.
    cached_bytes: int  # A cache entry keeps those objects, and its plan's routing and scales.
    validate_on_loop: bool  # It has few ops and rows, and no inline weights.
    response: bytes  # This ComputeResponse lacks only what is known once the request has run.
    # The response's signature names its kernels too. It is kept for the last ones that ran.
    kernels: tuple[str, ...] | None = None
    response_signature: bytes = b""


class SignatureCache(dict[Hashable, DecodedRequest]):
    """It belongs to the event loop, so no weights change between a decoding and its entry."""

    _nbytes = 0

    def get_or_decode(self, key: Hashable, decode: Callable[[], DecodedRequest]) -> DecodedRequest:
        if decoded := self.get(key):
            return decoded
        decoded = decode()
        if decoded.validate_on_loop:
            if self._nbytes >= _MAX_CACHED_BYTES:
                self.clear()
            self[key] = decoded
            self._nbytes += decoded.cached_bytes
        return decoded

    def clear(self) -> None:
        super().clear()
        self._nbytes = 0


class RequestDecoder:
    """Decodes one request. It changes nothing outside itself, so any thread may use one."""

    def __init__(self, registry: Registry, limits: Limits, payload: Payload) -> None:
        self._registry = registry
        self._limits = limits
        self._payload = payload
        self._response = pb.ComputeResponse()
        self._inline_weights: dict[int, InlineTensors] = {}
        self._groups = 0

    def decode(self, message: ComputeMessage) -> DecodedRequest:
        ops: list[Op] = []
        if isinstance(message, pb.MoeRequest):
            operation = "moe"
            ops.append(self._moe_op(message))
        else:
            operation = "grouped_gemm"
            if not 0 < len(message.problems) <= MAX_PROBLEMS:
                limit = f"a request takes 1 to {MAX_PROBLEMS}"
                raise RequestError(f"problems: there are {len(message.problems)}, and {limit}")
            for index, problem in enumerate(message.problems[:]):
                with field(f"problems[{index}]"):
                    ops.append(self._gemm_op(index, problem))
        has_few_ops = len(ops) <= FEW_PROBLEMS and not self._inline_weights
        has_few_rows = sum(op.rows for op in ops) <= self._limits.batch_rows
        metadata_bytes = sum(op.rows * op.metadata_row_bytes for op in ops)
        object_bytes = _CALL_BYTES + _OP_BYTES * len(ops) + _GROUP_BYTES * self._groups
        return DecodedRequest(
            RequestSpec(operation, ops, self._limits),
            self._inline_weights,
            payload_bytes=self._payload.size,
            results_bytes=self._response.results_bytes,
            host_bytes=self._payload.size + self._response.results_bytes + object_bytes,
            cached_bytes=object_bytes + metadata_bytes,
            validate_on_loop=has_few_ops and has_few_rows and metadata_bytes <= LONG_COPY_BYTES,
            response=self._response.SerializeToString(),
        )

    def _moe_op(self, message: pb.MoeRequest) -> MoeOp:
        with field("layer"):
            weights = self._registry.get(message.layer)
            layer = weights.weights
            if not isinstance(layer, PreparedLayer):
                raise ValueError(f"{message.layer!r} is a weight set, and not a layer")
        _check_version(message.layer, weights, message.version)
        hidden = layer.gate_up.spec.k
        with field():
            x, format, scale = self._activations("x", message.x, message.out_dtype, hidden, hidden)
            tokens = x.desc.shape[0]
            topk_ids = self._plain_tensor("topk_ids", message.topk_ids)
            topk_weights = self._plain_tensor("topk_weights", message.topk_weights)
            runtime.check_slots(tokens, topk_ids.desc, topk_weights.desc)
        top_k = topk_ids.desc.shape[1]
        workspace = top_k * runtime.moe_slot_bytes(layer)
        if workspace > self._limits.workspace_bytes:
            raise RequestError(
                f"topk_ids: one token with k = {top_k} needs a workspace of {workspace} bytes, "
                f"over the limit of {self._limits.workspace_bytes}: raise --workspace-bytes",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        self._response.moe.activations = layer.activations
        with field("x"):
            self._add_result(self._response.moe.result, tokens, format, weights.version)
        return MoeOp(
            weights=weights,
            batch_key=(weights, format, top_k),
            format=format,
            rows=tokens,
            global_scale=scale,
            values_offset=x.span.start,
            scales_offset=x.span.start + tokens * format.value_bytes,
            out_offset=0,
            name=message.layer,
            layer=layer,
            top_k=top_k,
            token_workspace_bytes=workspace,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
        )

    def _gemm_op(self, index: int, problem: pb.Problem) -> GemmOp:
        given = problem.WhichOneof("weights")
        if given is None:
            raise ValueError("neither weights_name nor inline_weights is set")
        with field(given):
            if given == "inline_weights":
                weights = None
                experts, n, k = self._locate_inline_weights(index, problem.inline_weights)
            else:
                weights = self._registry.get(name := problem.weights_name)
                if isinstance(weights.weights, PreparedLayer):
                    raise ValueError(f"{name!r} is a layer, which takes only Moe calls")
                experts, n, k = weights.weights.spec[:3]
        if weights:
            _check_version(problem.weights_name, weights, problem.version)
        elif problem.version:
            raise ValueError("version is set, but inline weights have none")
        a, format, scale = self._activations("a", problem.a, problem.out_dtype, n, k)
        rows = a.desc.shape[0]
        group_sizes = _group_sizes(problem, rows, experts)
        self._groups += len(group_sizes)
        result = self._response.grouped_gemm.results.add()
        return GemmOp(
            weights=weights,
            batch_key=(weights, format) if weights else None,
            format=format,
            rows=rows,
            global_scale=scale,
            values_offset=a.span.start,
            scales_offset=a.span.start + rows * format.value_bytes,
            out_offset=self._add_result(result, rows, format, weights.version if weights else ""),
            index=index,
            group_sizes=group_sizes,
            first_expert=problem.expert,
        )

    def _activations(
        self, name: str, header: pb.Tensor, asked_dtype: pb.Dtype, n: int, k: int
    ) -> tuple[TensorRef, RowFormat, float]:
        """Return the activations' place, row format and global scale."""
        with field(name):
            tensor = self._payload.locate(header)
        runtime.check_activations(tensor.desc, k, name)
        dtype = tensor.desc.dtype
        with field(name):
            scale = runtime.as_number_scale(header.global_scales[0]) if dtype is PACKED else 1.0
        with field("out_dtype"):
            asked = codec.torch_dtype(asked_dtype) if asked_dtype else None
            out_dtype = runtime.result_dtype(tensor.desc, asked)
        sizes = 2 * k, 0, n * out_dtype.itemsize
        if not isinstance(dtype, torch.dtype):
            dtype = torch.uint8
            sizes = k // 2, k // BLOCK, n * out_dtype.itemsize
        return tensor, RowFormat(k, n, dtype, out_dtype, *sizes, sum(sizes)), scale

    def _plain_tensor(self, name: str, header: pb.Tensor) -> TensorRef:
        with field(name):
            if header.dtype == pb.DTYPE_NVFP4:
                raise ValueError("dtype is DTYPE_NVFP4, where plain values are needed")
            return self._payload.locate(header)

    def _locate_inline_weights(self, index: int, weights: pb.Weights) -> tuple[int, int, int]:
        """Record where the weights lie, and return their [E, N, K]."""
        tensors = self._inline_weights[index] = {}
        for name in ("matrices", "bias") if weights.HasField("bias") else ("matrices",):
            with field(name):
                header = getattr(weights, name)
                tensors[name] = header, self._payload.locate(header)
        dtype, shape = tensors["matrices"][1].desc
        if dtype is not PACKED:
            raise TypeError(f"weights must be NVFP4, not {dtype}: see quantize()")
        return runtime.check_weight_shape(tuple(shape))

    def _add_result(self, result: pb.Result, rows: int, format: RowFormat, version: str) -> int:
        """Describe a result in the response, and return its offset."""
        offset = self._response.results_bytes + -self._response.results_bytes % TENSOR_ALIGNMENT
        total = offset + rows * format.out_bytes
        if total > self._payload.max_results_bytes:
            raise RequestError(
                f"its result, {format.out_dtype} {[rows, format.n]}, brings the reply to {total} "
                f"bytes, over the limit of {self._payload.max_results_bytes}: send fewer rows, or "
                f"raise {self._payload.limit_flag}",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        self._response.results_bytes = total
        result.weights_version = version
        out = result.out
        out.dtype = codec.wire_dtype(format.out_dtype)
        out.shape.extend((rows, format.n))
        out.offset = offset
        return offset


def _check_version(name: str, weights: LoadedWeights, required: str) -> None:
    if required and required != weights.version:
        with field("version"):
            message = describe_mismatch(required, weights.info(name))
            raise RequestError(message, StatusCode.FAILED_PRECONDITION)


def _group_sizes(problem: pb.Problem, rows: int, experts: int) -> list[int]:
    if not problem.HasField("expert"):
        # The count is checked first, since there may be millions to copy.
        runtime.check_group_count(len(problem.group_sizes), experts)
        return runtime.check_group_sizes(problem.group_sizes[:], rows, experts)
    if problem.group_sizes:
        raise ValueError("expert and group_sizes are both set: choose one")
    runtime.check_expert(problem.expert, experts)
    return [rows]
