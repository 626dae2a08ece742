"""From a compute request to checked tasks. Nothing after this refuses a request."""

import math
from dataclasses import dataclass

import torch
from grpc import StatusCode
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor, PreparedLayer, PreparedWeights
from fp4serve_kernels.checks import check_group_count, check_group_sizes
from fp4serve_kernels.layers.call import check_ids, check_routing
from fp4serve_kernels.layers.run import slot_bytes
from fp4serve_kernels.problem import check_activations, check_expert, result_dtype
from fp4serve_kernels.resident import WeightSet, check_weights
from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.errors import RequestError, field, refusing
from fp4serve_server.limits import MAX_PROBLEMS, Limits
from fp4serve_server.registry import Registry


@dataclass(frozen=True, slots=True)
class Task:
    """One problem, still in host memory."""

    a: Tensor | NVFP4Tensor
    weights: PreparedWeights | WeightSet
    version: str
    group_sizes: list[int]
    first_expert: int
    out_dtype: torch.dtype

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.a.shape[0], self.weights.shape[1]


@dataclass(frozen=True, slots=True)
class LayerTask:
    """One call of a layer, still in host memory."""

    name: str
    layer: PreparedLayer
    version: str
    x: Tensor | NVFP4Tensor
    ids: Tensor
    weights: Tensor
    out_dtype: torch.dtype

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]


def decode(request: pb.GroupedGemmRequest, registry: Registry, limits: Limits) -> list[Task]:
    if not 0 < len(request.problems) <= MAX_PROBLEMS:
        raise RequestError(
            f"problems: there are {len(request.problems)}, and a request takes 1 to {MAX_PROBLEMS}"
        )
    tasks, total = [], 0
    for index, problem in enumerate(request.problems):
        with field(f"problems[{index}]"):
            tasks.append(task := _task(problem, registry))
            total = _add_to_reply(total, task, limits)
    return tasks


def decode_moe(request: pb.MoeRequest, registry: Registry, limits: Limits) -> LayerTask:
    with field("layer"):
        resident = registry.get(request.layer)
        if not isinstance(layer := resident.weights, PreparedLayer):
            raise ValueError(f"{request.layer!r} is a weight set, and not a layer")
    with field("x"):
        x = codec.read(request.x)
    with field("topk_ids"):
        ids = codec.read_plain(request.topk_ids)
    with field("topk_weights"):
        weights = codec.read_plain(request.topk_weights)
    with refusing():
        check_routing(layer, x, ids, weights)
        check_ids(ids, layer.experts)
    dtype = _out_dtype(x, request.out_dtype)
    task = LayerTask(request.layer, layer, resident.version, x, ids, weights, dtype)
    with field("x"):
        _add_to_reply(0, task, limits)
    if (needed := ids.shape[1] * slot_bytes(layer)) > limits.workspace_bytes:
        raise RequestError(
            f"topk_ids: one token with k = {ids.shape[1]} needs a workspace of {needed} bytes, "
            f"over the limit of {limits.workspace_bytes}: raise --workspace-bytes",
            StatusCode.RESOURCE_EXHAUSTED,
        )
    return task


def _out_dtype(a: Tensor | NVFP4Tensor, asked: pb.Dtype) -> torch.dtype:
    with field("out_dtype"):
        return result_dtype(a, codec.torch_dtype(asked) if asked else None)


def _add_to_reply(total: int, task: Task | LayerTask, limits: Limits) -> int:
    total += math.prod(task.out_shape) * task.out_dtype.itemsize
    if total > limits.max_message_bytes:
        raise RequestError(
            f"its result, {task.out_dtype} {list(task.out_shape)}, brings the reply to {total} "
            f"bytes, over the limit of {limits.max_message_bytes}: send fewer rows, or raise "
            "--max-message-bytes",
            StatusCode.RESOURCE_EXHAUSTED,
        )
    return total


def _task(problem: pb.Problem, registry: Registry) -> Task:
    weights, version = _weights(problem, registry)
    experts, _, k = weights.shape
    with field("a"):
        a = codec.read(problem.a)
    check_activations(a, k)
    dtype = _out_dtype(a, problem.out_dtype)

    if not problem.HasField("expert"):
        check_group_count(len(problem.group_sizes), experts)  # before millions are copied
        sizes = check_group_sizes(problem.group_sizes, a.shape[0], experts)
        return Task(a, weights, version, sizes, 0, dtype)
    if problem.group_sizes:
        raise ValueError("expert and group_sizes are both set: choose one")
    check_expert(problem.expert, experts)
    return Task(a, weights, version, [a.shape[0]], problem.expert, dtype)


def _weights(problem: pb.Problem, registry: Registry) -> tuple[PreparedWeights | WeightSet, str]:
    if problem.HasField("weights_name"):
        with field("weights_name"):
            resident = registry.get(problem.weights_name)
            if isinstance(resident.weights, PreparedLayer):
                raise ValueError(f"{problem.weights_name!r} is a layer, which takes only Moe calls")
        return resident.weights, resident.version
    if not problem.HasField("inline_weights"):
        raise ValueError("neither weights_name nor inline_weights is set")
    inline = problem.inline_weights
    with field("inline_weights"):
        with field("matrices"):
            matrices = codec.read(inline.matrices)
        with field("bias"):
            bias = codec.read(inline.bias) if inline.HasField("bias") else None
        return check_weights(matrices, bias), ""
