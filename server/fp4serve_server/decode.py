"""From a compute request to checked tasks. Nothing after this refuses a request."""

from dataclasses import dataclass

import torch
from grpc import StatusCode
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor, PreparedWeights
from fp4serve_kernels.checks import check_group_count, check_group_sizes
from fp4serve_kernels.problem import check_activations, check_expert, result_dtype
from fp4serve_kernels.resident import WeightSet, check_weights
from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.errors import RequestError, field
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

    @property
    def out_bytes(self) -> int:
        rows, n = self.out_shape
        return rows * n * self.out_dtype.itemsize


def decode(request: pb.GroupedGemmRequest, registry: Registry, limits: Limits) -> list[Task]:
    if not 0 < len(request.problems) <= MAX_PROBLEMS:
        raise RequestError(
            f"problems: there are {len(request.problems)}, and a request takes 1 to {MAX_PROBLEMS}"
        )
    tasks, total = [], 0
    for index, problem in enumerate(request.problems):
        with field(f"problems[{index}]"):
            tasks.append(task := _task(problem, registry))
            if (total := total + task.out_bytes) > limits.max_message_bytes:
                raise RequestError(
                    f"its result, {task.out_dtype} {list(task.out_shape)}, brings the reply to "
                    f"{total} bytes, over the limit of {limits.max_message_bytes}: send fewer "
                    "rows, or raise --max-message-bytes",
                    StatusCode.RESOURCE_EXHAUSTED,
                )
    return tasks


def _task(problem: pb.Problem, registry: Registry) -> Task:
    weights, version = _weights(problem, registry)
    experts, _, k = weights.shape
    with field("a"):
        a = codec.read(problem.a)
    check_activations(a, k)
    with field("out_dtype"):
        dtype = result_dtype(a, codec.torch_dtype(problem.out_dtype) if problem.out_dtype else None)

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
