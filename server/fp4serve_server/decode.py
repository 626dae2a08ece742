"""From a compute request to checked tasks. Nothing after this refuses a request.

Making a torch tensor costs microseconds, so none is made but to describe a fault that was found.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from grpc import StatusCode
from numpy.typing import NDArray

from fp4serve_kernels import PreparedLayer, PreparedWeights
from fp4serve_kernels.checks import check_group_count, check_group_sizes
from fp4serve_kernels.formats import NAN_SCALE
from fp4serve_kernels.layers.call import PADDING, check_ids, check_slots
from fp4serve_kernels.layers.run import slot_bytes
from fp4serve_kernels.problem import PACKED, Form, check_expert, check_rows, result_dtype
from fp4serve_kernels.resident import WeightSet, check_weights
from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.errors import RequestError, field
from fp4serve_server.limits import MAX_PROBLEMS, Limits
from fp4serve_server.payloads import Payload
from fp4serve_server.registry import Registry
from fp4serve_server.tasks import GemmTask, LayerTask, Rows, Task

_FEW_SCALES = 1 << 16  # up to here, copying them costs less than calling numpy


def decode_gemm(request: pb.GroupedGemmRequest, payload: Payload, held: Registry) -> list[Task]:
    if not 0 < (count := len(problems := request.problems)) <= MAX_PROBLEMS:
        raise RequestError(f"problems: there are {count}, and a request takes 1 to {MAX_PROBLEMS}")
    tasks: list[Task] = []
    total = 0
    for index in range(count):
        with field(f"problems[{index}]"):
            tasks.append(task := _gemm_task(problems[index], payload, held))
            total = _add_to_reply(total, task, payload)
    return tasks


def decode_moe(
    request: pb.MoeRequest, payload: Payload, held: Registry, limits: Limits
) -> list[Task]:
    with field("layer"):
        resident = held.get(name := request.layer)
        if not isinstance(layer := resident.weights, PreparedLayer):
            raise ValueError(f"{name!r} is a weight set, and not a layer")
    with field():
        form, rows = _rows(request.x, payload, layer.gate_up.spec.k, "x")
        ids_form, id_bytes = _routing(request.topk_ids, payload, "topk_ids")
        weights_form, weight_bytes = _routing(request.topk_weights, payload, "topk_weights")
        check_slots(rows.count, ids_form, weights_form)
        ids = _ids(id_bytes, ids_form, layer.experts)
    weights = _floats(weight_bytes, weights_form)
    dtype, top_k = _out_dtype(form, request.out_dtype), ids.shape[1]
    key = (layer, rows.dtype, dtype, top_k)
    task = LayerTask(rows, rows.k, dtype, 0, resident.version, key, name, layer, ids, weights)
    with field("x"):
        _add_to_reply(0, task, payload)
    if (needed := top_k * slot_bytes(layer)) > limits.workspace_bytes:
        raise RequestError(
            f"topk_ids: one token with k = {top_k} needs a workspace of {needed} bytes, "
            f"over the limit of {limits.workspace_bytes}: raise --workspace-bytes",
            StatusCode.RESOURCE_EXHAUSTED,
        )
    return [task]


def _rows(message: pb.Tensor, payload: Payload, k: int, name: str) -> tuple[Form, Rows]:
    """A client that changes scales after they are checked spoils only its own rows."""
    with field(name):
        form, data_bytes, scale_bytes = codec.measure(message)
        memory, address, _ = payload.find(message, data_bytes, scale_bytes)
        scale = 1.0
        if form.dtype is PACKED and len(form.shape) == 2:
            scale = message.global_scales[0]
            if not 0 <= scale < math.inf or _has_sign(memory[data_bytes:]):
                codec.read(message, memory)
    check_rows(form, k, name)
    dtype = torch.uint8 if isinstance(form.dtype, str) else form.dtype
    return form, Rows(form.shape[0], k, dtype, address, address + data_bytes, scale)


def _has_sign(scales: memoryview) -> bool:
    if len(scales) <= _FEW_SCALES:
        return not scales.tobytes().isascii()
    return bool(np.frombuffer(scales, np.uint8).max() > NAN_SCALE)


def _routing(message: pb.Tensor, payload: Payload, name: str) -> tuple[Form, bytes]:
    """A copy, which the client cannot change once it has been checked."""
    with field(name):
        form, data_bytes, scale_bytes = codec.measure(message)
        if form.dtype is PACKED:
            raise ValueError("dtype is DTYPE_NVFP4, where plain values are needed")
        return form, payload.find(message, data_bytes, scale_bytes).memory.tobytes()


def _ids(data: bytes, form: Form, held: range) -> NDArray[np.int32]:
    ids = np.frombuffer(data, np.int64 if form.dtype is torch.int64 else np.int32)
    routed = ids[ids != PADDING] if held.start else ids
    if len(routed) and not (held.start or PADDING) <= routed.min() <= routed.max() < held.stop:
        check_ids(torch.tensor(ids).view(*form.shape), held)
    return ids.astype(np.int32, copy=False).reshape(form.shape)


def _floats(data: bytes, form: Form) -> NDArray[np.float32]:
    if form.dtype is torch.bfloat16:  # which numpy lacks: it is the upper half of a float32
        wide = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        given = np.frombuffer(data, np.float32 if form.dtype is torch.float32 else np.float16)
        wide = given.astype(np.float32, copy=False)
    return wide.reshape(form.shape)


def _out_dtype(a: Form, asked: pb.Dtype) -> torch.dtype:
    if not asked:
        return result_dtype(a, None)
    with field("out_dtype"):
        return result_dtype(a, codec.torch_dtype(asked))


def _add_to_reply(total: int, task: Task, payload: Payload) -> int:
    total += task.out_bytes
    if total > payload.limit:
        raise RequestError(
            f"its result, {task.out_dtype} {[task.rows.count, task.n]}, brings the reply to "
            f"{total} bytes, over the limit of {payload.limit}: send fewer rows, or raise "
            f"{payload.flag}",
            StatusCode.RESOURCE_EXHAUSTED,
        )
    return total


def _gemm_task(problem: pb.Problem, payload: Payload, held: Registry) -> GemmTask:
    weights, version, (experts, n, k) = _weights(problem, payload, held)
    form, rows = _rows(problem.a, payload, k, "a")
    dtype, given = _out_dtype(form, problem.out_dtype), problem.group_sizes
    if not problem.HasField("expert"):
        check_group_count(len(given), experts)  # before millions are copied
        sizes = check_group_sizes(given[:], rows.count, experts)
    elif given:
        raise ValueError("expert and group_sizes are both set: choose one")
    else:
        check_expert(problem.expert, experts)
        sizes = [rows.count]
    key = (weights, rows.dtype, dtype) if version else None
    return GemmTask(rows, n, dtype, 0, version, key, weights, sizes, problem.expert)


def _weights(
    problem: pb.Problem, payload: Payload, held: Registry
) -> tuple[PreparedWeights | WeightSet, str, Sequence[int]]:
    """With their version, and their shape."""
    if (given := problem.WhichOneof("weights")) is None:
        raise ValueError("neither weights_name nor inline_weights is set")
    with field(given):
        if given == "inline_weights":
            weights = _inline(problem.inline_weights, payload)
            return weights, "", weights.shape
        resident = held.get(problem.weights_name)
        if isinstance(resident.weights, PreparedLayer):
            raise ValueError(f"{problem.weights_name!r} is a layer, which takes only Moe calls")
        return resident.weights, resident.version, resident.weights.spec[:3]


def _inline(message: pb.Weights, payload: Payload) -> WeightSet:
    def read(name: str) -> object:
        with field(name):
            tensor = getattr(message, name)
            return codec.read(tensor, payload.find(tensor, *codec.measure(tensor)[1:]).memory)

    return check_weights(read("matrices"), read("bias") if message.HasField("bias") else None)
